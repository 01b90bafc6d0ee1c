"""Long sums that stay accurate in float32, and always add in the same order.

One thread's sum is compensated, as in Kahan summation: beside the total, it keeps the rounding
errors of its additions. Partial sums of many threads are added in a tree of launches, with no
atomics, since those would arrive in another order in every run.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numbaconv.core.window import ceil_div
from numbaconv.cuda.common.coalescing import WHOLE_WARP
from numbaconv.cuda.common.intrinsics import like, read, write, zero_for
from numbaconv.cuda.runtime.aliases import DeviceArray, NumbaType, Pointer, Scalar
from numbaconv.cuda.runtime.compiler import INLINED, cuda, device_function, extending, kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, Runtime

FAN_IN = 64  # the most partial sums that one thread adds up


class CompensatedSum(NamedTuple):
    """In a kernel: `total = start_sum(first)`, then `total += term`, then `value_of(total)`."""

    rounded: Scalar  # what a plain sum would give
    lost: Scalar  # the sum of its rounding errors


@device_function
def start_sum(first: Scalar) -> CompensatedSum:
    return CompensatedSum(first, like(first, 0))


def _add(total: CompensatedSum, term: Scalar) -> CompensatedSum:
    """Knuth's two-sum finds the error of an addition exactly."""
    rounded = total.rounded + term
    arrived = rounded - total.rounded
    error = (total.rounded - (rounded - arrived)) + (term - arrived)
    return CompensatedSum(rounded, total.lost + error)


@extending.overload(operator.add, jit_options=INLINED, strict=False)
@extending.overload(operator.iadd, jit_options=INLINED, strict=False)
def _add_in_kernels(total: NumbaType, term: NumbaType) -> Callable | None:
    return _add if getattr(total, "instance_class", None) is CompensatedSum else None


@device_function
def value_of(total: CompensatedSum) -> Scalar:
    return total.rounded + total.lost if math.isfinite(total.lost) else total.rounded


@device_function
def add_across_warp(value: Scalar) -> Scalar:
    """The sum of a warp's values, by a butterfly of shuffles. All its threads must call this."""
    for distance in (16, 8, 4, 2, 1):
        value += cuda.shfl_xor_sync(WHOLE_WARP, value, distance)
    return value


@device_function
def sum_over_warp(total: CompensatedSum) -> Scalar:
    """The sum of a warp's totals, by a butterfly of shuffles. All its threads must call this."""
    for distance in (16, 8, 4, 2, 1):
        rounded = cuda.shfl_xor_sync(WHOLE_WARP, total.rounded, distance)
        lost = cuda.shfl_xor_sync(WHOLE_WARP, total.lost, distance)
        total = CompensatedSum(total.rounded, total.lost + lost) + rounded
    return value_of(total)


@kernel
def add_partial_sums(partial_sums: Pointer, sums: Pointer, count: int, partial_size: int) -> None:
    """`sums[i] = partial_sums[i] + partial_sums[i + count] + ...`"""
    index, zero = cuda.grid(1), zero_for(sums)
    if index < count:
        total = start_sum(zero)
        for position in range(index, partial_size, count):
            total += like(zero, read(partial_sums, position))
        write(sums, index, value_of(total))


class SumTree:
    """Adds partial sums `[part, size]` into a result `[size]`."""

    def __init__(self, parts: int, size: int, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.sizes = [parts * size]  # of what each launch reads
        while parts > FAN_IN:
            parts = ceil_div(parts, FAN_IN)
            self.sizes.append(parts * size)
        levels = zip([*self.sizes[1:], size], self.sizes, strict=True)
        self.launches = [
            GpuLaunch.for_each(fewer, add_partial_sums, more) for fewer, more in levels
        ]
        self.workspace_bytes = sum(self.sizes) * dtype.itemsize  # the partial sums included

    def empty_parts(self, runtime: Runtime) -> DeviceArray:
        return runtime.empty(self.sizes[0], self.dtype)

    def run(self, runtime: Runtime, partial_sums: DeviceArray, result: DeviceArray) -> None:
        for launch, size in zip(self.launches[:-1], self.sizes[1:], strict=True):
            fewer = runtime.empty(size, self.dtype)
            runtime.launch(launch, partial_sums, fewer)
            partial_sums = fewer
        runtime.launch(self.launches[-1], partial_sums, result)
