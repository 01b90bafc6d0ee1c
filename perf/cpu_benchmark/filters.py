"""Images and signals beside OpenCV, SciPy and NumPy. Whichever of those is fastest is the peer.

They filter each channel alone, so ours does too. They get their own order, with channels innermost.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import cv2
import numba
import numpy as np
from common.cases import Conv, Pool
from common.timing import best_times, seconds
from common.trials import ORDERS, arranged, checked_error, facts, function_of, operands
from scipy import fft, ndimage, signal

import numbaconv as nc

Peers = dict[str, Callable[[], np.ndarray]]
HOPELESS = 3  # a peer that takes so many times the best one's time is not timed again


def measure(case: Conv | Pool) -> Iterator[dict[str, Any]]:
    case = case._replace(groups=case.out_channels) if isinstance(case, Conv) else case
    dy, x, *weight = operands(case, np.random.default_rng(0))[:3]
    image = np.ascontiguousarray(np.moveaxis(x[0], 0, -1)).reshape(-1, x.shape[-1], x.shape[1])
    if weight:
        weight[0][:] = weight[0][0]
        kernel = np.atleast_2d(weight[0][0, 0])
        peers = _filters(image, kernel)
        answer = _filters(np.float64(image), np.float64(kernel))["SciPy's fftconvolve"]()
    else:
        peers, answer = _pools(image, case), _as_image(function_of(case, nc.reference)(x))
    for name, peer in peers.items():
        checked_error(peer().ravel(), answer.ravel(), f"{name}, {case}")
    first_times = {name: seconds(peer) for name, peer in peers.items()}
    rivals = [name for name in peers if first_times[name] < HOPELESS * min(first_times.values())]

    for order in list(ORDERS)[: 1 if x.shape[1] == 1 else 2]:
        ours = partial(function_of(case), *arranged([x, *weight], order))
        error = checked_error(_as_image(ours()).ravel(), answer.ravel(), f"{case}, {order}")
        own_seconds, *others = best_times(ours, *(peers[name] for name in rivals))
        yield facts(case, [dy, x, *weight]) | {
            "pass": "forward",
            "peer": "OpenCV and SciPy",
            "fastest": rivals[np.argmin(others)],
            "flops": 2 * (ours.func.prepare(*ours.args, **ours.keywords).steps[0].macs)
            if weight
            else 0,
            "order": order,
            "error": error,
            "seconds": round(own_seconds, 8),
            "peer_seconds": round(min(others), 8),
        }


def _as_image(batch: np.ndarray) -> np.ndarray:
    return np.moveaxis(batch[0], 0, -1)


def _filters(image: np.ndarray, kernel: np.ndarray) -> Peers:
    def by_scipy(convolve: Callable[..., np.ndarray]) -> np.ndarray:
        with fft.set_workers(numba.get_num_threads()):
            return convolve(image, kernel[::-1, ::-1, None], "same", axes=(0, 1))

    return {
        "OpenCV's filter2D": partial(
            cv2.filter2D, image, -1, kernel, borderType=cv2.BORDER_CONSTANT
        ),
        "SciPy's fftconvolve": partial(by_scipy, signal.fftconvolve),
        "SciPy's oaconvolve": partial(by_scipy, signal.oaconvolve),
    }


def _pools(image: np.ndarray, case: Pool) -> Peers:
    """A window either moves by one pixel and keeps the size, or tiles the image."""
    size, (height, width, channels) = case.options["kernel_size"], image.shape
    box, sizes = np.ones((size, size), np.uint8), (size, size, 1)
    dtype = np.result_type(image, 1.0)  # of an average
    depth, zeros = cv2.CV_32F if dtype == np.float32 else cv2.CV_64F, cv2.BORDER_CONSTANT
    if case.options.get("stride") == 1:
        if case.function == "max_pool2d":
            return {
                "OpenCV's dilate": partial(cv2.dilate, image, box),
                "SciPy's maximum_filter": partial(ndimage.maximum_filter, image, sizes),
            }
        return {
            "OpenCV's boxFilter": partial(cv2.boxFilter, image, depth, box.shape, borderType=zeros),
            "SciPy's uniform_filter": partial(
                ndimage.uniform_filter, image, sizes, dtype, "constant"
            ),
        }
    tiles = image.reshape(height // size, size, width // size, size, channels)
    if case.function == "max_pool2d":
        return {
            "OpenCV's dilate": lambda: cv2.dilate(image, box, anchor=(0, 0))[::size, ::size].copy(),
            "NumPy's max": lambda: tiles.max(axis=1).max(axis=2),
        }
    smaller = width // size, height // size
    return {
        "OpenCV's resize": lambda: cv2.resize(
            np.asarray(image, dtype), smaller, interpolation=cv2.INTER_AREA
        ),
        "NumPy's mean": lambda: tiles.mean(axis=(1, 3), dtype=dtype),
    }
