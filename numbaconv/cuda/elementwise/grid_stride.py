"""A grid-stride loop whose stride is a multiple of the channels, so that a thread keeps its own.

A thread divides once, to find its channel. From there it only adds to its offset, which has 64
bits and so suits an array of any size.
"""

from math import lcm, prod
from typing import NamedTuple

from numbaconv.core.problem import ElementwiseProblem
from numbaconv.core.task import Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda.common.coalescing import SECTOR
from numbaconv.cuda.common.vectors import round_up
from numbaconv.cuda.elementwise.lanes import Access
from numbaconv.cuda.runtime.aliases import DeviceArray, Pointer
from numbaconv.cuda.runtime.compiler import THREADS, cuda, device_function, types


class FormulaArrays(NamedTuple):
    operands: tuple[Pointer, ...]  # all of one shape and memory order
    coefficients: tuple[Pointer, ...]  # each repeats along the operands
    results: tuple[Pointer, ...]  # laid out as the operands are, or for sums `[part, channel]`

    @classmethod
    def of(cls, task: Task, given: tuple[DeviceArray, ...]) -> "FormulaArrays":
        operands, inputs = task.problem.operands, len(task.operands)
        return cls(given[:operands], given[operands:inputs], given[inputs:])


class GridStride(NamedTuple):
    """All three count elements."""

    size: int  # of an operand
    channels: int  # after so many, the coefficients repeat
    stride: int  # what the whole grid covers at once

    @classmethod
    def of(cls, problem: ElementwiseProblem, channels: int, least_stride: int) -> "GridStride":
        size = prod(problem.shape)
        return cls(size, channels, min(round_up(least_stride, lcm(channels, SECTOR)), size))

    def count_blocks(self, access: Access) -> int:
        return ceil_div(self.stride, THREADS * access.width)


@device_function
def divide(number: int, divisor: int) -> tuple[int, int]:
    """`divmod` in 64 bits, without Python's corrections for negative numbers."""
    quotient = types.int64(types.uint64(number) // types.uint64(divisor))
    return quotient, number - quotient * divisor


@device_function
def first_element(loop: GridStride, width: int) -> tuple[int, int]:
    """The offset at which this thread starts, and its channel. A spare thread starts at the end."""
    offset = cuda.grid(1) * width
    _, channel = divide(offset, loop.channels)
    return offset if offset < loop.stride else loop.size, channel
