"""Sweep one size at a time, and list the places where a call is much slower than its neighbour.

Between two neighbours, the time may grow as the work does: the multiply-adds or the bytes,
whichever grows more. It may also stay as it is when the work shrinks. A cliff is any excess.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np
from common.cases import Conv, Pool
from common.report import table
from common.timing import seconds
from common.trials import ORDERS, arranged, function_of, operands

import numbaconv as nc

STEEP = 2  # a cliff of less is not listed
CHANNELS = 1, 2, 3, 4, 5, 8, 9, 12, 16, 17, 24, 32, 33, 48, 64, 65
SIDES = 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 64
WINDOWS = 3, 5, 7, 9, 11, 13, 17, 23, 31, 45, 63, 65, 91, 127
TAPS = 9, 17, 33, 65, 127, 129, 159, 161, 257, 513, 1025, 2049, 4097, 8191, 8193, 16385, 32769


def pool(kind: str, channels: int, size: int) -> Pool:
    options = {"kernel_size": size, "stride": 1, "padding": size // 2}
    return Pool("", (1, channels, 256, 256), f"{kind}_pool2d", options)


SWEEPS: dict[str, tuple[Iterable[int], Callable[[int], Conv | Pool]]] = {
    "An image's kernel": (WINDOWS, lambda n: Conv("", (1, 1, 600, 600), 1, n)),
    "A colour image's kernel": (WINDOWS, lambda n: Conv("", (1, 3, 300, 300), 3, n)),
    "A signal's kernel": (TAPS, lambda n: Conv("", (1, 1, 300_000), 1, n)),
    "A depthwise signal's kernel": (TAPS[:11], lambda n: Conv("", (2, 64, 4000), 64, n, groups=64)),
    "Input channels": (CHANNELS, lambda n: Conv("", (4, n, 64, 64), 32)),
    "Output channels": (CHANNELS, lambda n: Conv("", (4, 32, 64, 64), n)),
    "Both channels": (CHANNELS, lambda n: Conv("", (4, n, 64, 64), n)),
    "Both, at a stride of 2": (CHANNELS, lambda n: Conv("", (4, n, 128, 128), n, 3, 2)),
    "Depthwise channels": (CHANNELS, lambda n: Conv("", (4, n, 128, 128), n, groups=n)),
    "A group's channels": (CHANNELS[:12], lambda n: Conv("", (4, 8 * n, 32, 32), 8 * n, groups=8)),
    "An image's side": (SIDES, lambda n: Conv("", (8, 64, n, n), 64)),
    "A gray image's side": (SIDES, lambda n: Conv("", (256, 1, n, n), 1, 5)),
    "A linear layer's batch": (CHANNELS, lambda n: Conv("", (n, 1000, 1, 1), 500, 1)),
    "A maximum's window": (WINDOWS[:9], partial(pool, "max", 16)),
    "An average's window": (WINDOWS[:9], partial(pool, "avg", 16)),
    "A maximum's channels": (CHANNELS, lambda n: pool("max", n, 3)),
    "An average's channels": (CHANNELS, lambda n: pool("avg", n, 3)),
}


class Point(NamedTuple):
    size: int
    algorithm: str
    seconds: float
    work: tuple[int, int]


def measure(size: int, case: Conv | Pool) -> Iterator[tuple[tuple[str, str], Point]]:
    for order in ORDERS:
        dy, *inputs = arranged(operands(case, np.random.default_rng(0)), order)
        backward = partial(function_of(case, nc, "_backward"), dy, *inputs[:2])
        calls = {"forward": partial(function_of(case), *inputs), "gradient": backward}
        if isinstance(case, Conv):
            calls |= {
                f"{each} gradient": partial(backward, needs=[each]) for each in ("input", "weight")
            }
            del calls["gradient"]
        taps = prod(case.weight_shape[1:]) if isinstance(case, Conv) else 1
        for name, call in calls.items():
            algorithm = nc.explain(call.func, *call.args, **call.keywords).algorithm
            best = min(seconds(call) for _ in range(6))
            yield (
                (order, name),
                Point(size, algorithm, best, (dy.size * taps, dy.size + inputs[0].size)),
            )


def excess(slow: Point, fast: Point) -> float:
    growth = max(1, *(own / other for own, other in zip(slow.work, fast.work, strict=True)))
    return slow.seconds / fast.seconds / growth


def main() -> None:
    rows = []
    for sweep, (sizes, case_of) in SWEEPS.items():
        points = [dict(measure(size, case_of(size))) for size in sizes]
        for smaller, larger in pairwise(points):
            for key in smaller:
                fast, slow = sorted((smaller[key], larger[key]), key=lambda each: each.seconds)
                if excess(slow, fast) >= STEEP:
                    sides = (
                        f"{each.size}: {each.algorithm}, {each.seconds * 1e3:.2f} ms"
                        for each in (slow, fast)
                    )
                    rows.append([sweep, *key, *sides, f"{excess(slow, fast):.1f}"])
    print(table(["Sweep", "Order", "Pass", "Slow", "Its neighbour", "Cliff"], rows))


if __name__ == "__main__":
    main()
