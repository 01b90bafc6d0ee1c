"""How time and memory grow with the input; with `--huge`, check more than 2**31 elements."""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Annotated

import numpy as np
import typer
from common.report import table
from common.timing import best_times, seconds

import numbaconv as nc

FACTORS = 1, 3, 10
# The shapes of x and of the weight, and the axis of x that grows.
CASES = {
    "3x3, batch": ((8, 64, 56, 56), (64, 64, 3, 3), 0),
    "3x3, height": ((4, 64, 224, 224), (64, 64, 3, 3), 2),
    "3x3, width": ((4, 256, 56, 56), (256, 256, 3, 3), 3),
    "first layer, height": ((8, 3, 224, 224), (64, 3, 7, 7), 2),
    "1-D, length": ((8, 64, 4096), (64, 64, 3), 2),
    "3-D, depth": ((2, 32, 32, 32, 32), (32, 32, 3, 3, 3), 2),
}


def all_passes(x: np.ndarray, weight: np.ndarray) -> None:
    rank = x.ndim - 2
    y = getattr(nc, f"conv{rank}d")(x, weight, padding="same")
    pooled = getattr(nc, f"max_pool{rank}d")(y, 2)
    dy = getattr(nc, f"max_pool{rank}d_backward")(pooled, y, 2)
    getattr(nc, f"conv{rank}d_backward")(dy, x, weight, padding="same")


def peak_bytes(run: Callable[[], object]) -> int:
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def growth() -> Iterator[list[str]]:
    random = np.random.default_rng(0)
    for name, (shape, weight_shape, axis) in CASES.items():
        weight, runs = random.standard_normal(weight_shape, np.float32), []
        for factor in FACTORS:
            grown = (*shape[:axis], shape[axis] * factor, *shape[axis + 1 :])
            x = nc.channels_last(random.standard_normal(grown, np.float32))
            runs.append(partial(all_passes, x, weight))
        columns = best_times(*runs), [*map(peak_bytes, runs)]
        yield [name, *(f"{value / column[0]:.1f}x" for column in columns for value in column[1:])]


def check_huge() -> None:
    """A batch of two images that repeat, so that a small reference knows every result."""
    random, copies = np.random.default_rng(0), 4100
    pair = nc.channels_last(random.integers(-2, 3, (2, 16, 128, 128)).astype(np.float16))
    weight = random.integers(-1, 2, (16, 16, 3, 3)).astype(np.float16)
    x = np.tile(np.moveaxis(pair, 1, -1), (copies, 1, 1, 1)).transpose(0, 3, 1, 2)
    print(f"{x.size:,} elements")

    def check(name: str, select: Callable[[ModuleType, np.ndarray], np.ndarray]) -> None:
        results = []
        time = seconds(lambda: results.append(select(nc, x)))
        expected = select(nc.reference, pair)
        if len(results[0]) == len(x):
            parts = np.split(results[0], copies)
            right = all(abs(part - expected).max() < 0.01 for part in parts)
        else:
            right = np.allclose(results[0], expected * copies, rtol=1e-5, atol=0)
        print(f"{name}: {'right' if right else 'WRONG'} ({time:.0f} s)")
        if not right:
            raise SystemExit(1)

    def gradient(needed: str, kind: type) -> Callable[[ModuleType, np.ndarray], np.ndarray]:
        options = {"weight": weight.astype(kind), "padding": 1, "needs": (needed,)}
        return lambda lib, x: getattr(lib.conv2d_backward(x, x, **options), needed)

    check("conv2d", lambda lib, x: lib.conv2d(x, weight, padding=1))
    check("input gradient", gradient("input", np.float16))
    check("weight gradient", gradient("weight", np.float64))
    check("bias gradient", gradient("bias", np.float64))
    check("max_pool2d", lambda lib, x: lib.max_pool2d(x, 2))
    check("its gradient", lambda lib, x: lib.max_pool2d_backward(x[..., ::2, ::2], x, 2))
    check("avg_pool2d", lambda lib, x: lib.avg_pool2d(x, 2))
    check("its gradient", lambda lib, x: lib.avg_pool2d_backward(x[..., ::2, ::2], x, 2))

    signal, taps = x.ravel("K"), np.float16([1, -2, 1])
    x_end, y = signal[-1000:], nc.conv1d(signal, taps)
    peak = np.zeros(x.size, np.uint8)
    peak[-2] = 1
    _, where = nc.adaptive_max_pool1d(peak, 1, return_indices=True)
    if (y[-998:] != nc.reference.conv1d(x_end, taps)).any() or where != x.size - 2:
        raise SystemExit("one axis of that length: WRONG")
    print("one axis of that length: right")


def main(huge: Annotated[bool, typer.Option("--huge", help="Needs 12 GB.")] = False) -> None:
    if huge:
        check_huge()
    else:
        columns = [f"{what} at {factor}x" for what in ("Time", "Memory") for factor in FACTORS[1:]]
        print(table(["Layer, and what grows", *columns], growth()))


if __name__ == "__main__":
    typer.run(main)
