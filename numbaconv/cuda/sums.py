"""Long sums that stay accurate in float32, and always add in the same order."""

import math
from typing import Any

import numpy as np

from numbaconv.core.window import ceil_div
from numbaconv.cuda.intrinsics import like, read, write, zero_for
from numbaconv.cuda.launch import Launch, Runtime
from numbaconv.cuda.toolchain import cuda, device_function, kernel

FAN_IN = 64  # the most slices that one thread adds up


@device_function
def add(running: tuple[Any, Any], term: Any) -> tuple[Any, Any]:
    """Add to a pair of a total and the rounding errors that it has lost (Knuth's two-sum)."""
    before, lost = running
    total = before + term
    arrived = total - before
    return total, lost + ((before - (total - arrived)) + (term - arrived))


@device_function
def value_of(running: tuple[Any, Any]) -> Any:
    total, lost = running
    return total + lost if math.isfinite(lost) else total


@kernel
def add_slices(slices: Any, sums: Any, count: int, total: int) -> None:
    """`sums[i] = slices[i] + slices[i + count] + ...`, up to `total`."""
    index = cuda.grid(1)
    if index < count:
        zero = zero_for(sums)
        running = zero, zero
        for position in range(index, total, count):
            running = add(running, like(zero, read(slices, position)))
        write(sums, index, value_of(running))


class SliceSum:
    """Adds up `slices` arrays of `size` values that lie end to end, in a tree of launches."""

    def __init__(self, slices: int, size: int, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.launches: list[Launch] = []
        while not self.launches or slices > 1:
            slices, total = ceil_div(slices, FAN_IN), slices * size
            self.launches.append(Launch.for_each(slices * size, add_slices, total))
        self.workspace_bytes = (
            sum(each.constants[0] for each in self.launches[:-1]) * dtype.itemsize
        )

    def run(self, runtime: Runtime, slices: Any, result: Any) -> None:
        for launch in self.launches[:-1]:
            fewer = runtime.empty(launch.constants[0], self.dtype)
            runtime.launch(launch, slices, fewer)
            slices = fewer
        runtime.launch(self.launches[-1], slices, result)
