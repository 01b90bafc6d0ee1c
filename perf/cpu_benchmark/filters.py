"""Image filtering beside OpenCV's `filter2D`, which filters each channel alone."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import cv2
import numpy as np
from common.cases import Conv
from common.timing import best_times
from common.trials import ORDERS, arranged, checked_error, facts, function_of, operands

import numbaconv as nc


def measure(case: Conv) -> Iterator[dict[str, Any]]:
    """OpenCV always gets its own order, with the channels innermost."""
    case = case._replace(groups=case.out_channels)
    dy, x, weight, _ = operands(case, np.random.default_rng(0))
    weight[:] = weight[0]
    answer, kernel = function_of(case, nc.reference)(x, weight), np.atleast_2d(weight[0, 0])
    image = np.ascontiguousarray(np.moveaxis(x[0], 0, -1)).reshape(-1, x.shape[-1], x.shape[1])
    peer = partial(cv2.filter2D, image, -1, kernel, borderType=cv2.BORDER_CONSTANT)
    checked_error(peer().ravel(), np.moveaxis(answer[0], 0, -1).ravel(), f"OpenCV, {case}")
    for order in ORDERS:
        ours = partial(function_of(case), *arranged([x, weight], order))
        error = checked_error(ours(), answer, f"{case}, {order}")
        seconds, peer_seconds = best_times(ours, peer)
        yield facts(case, [dy, x, weight]) | {
            "pass": "forward",
            "peer": "OpenCV",
            "flops": 2 * x.size * kernel.size,
            "order": order,
            "error": error,
            "seconds": round(seconds, 8),
            "peer_seconds": round(peer_seconds, 8),
        }
