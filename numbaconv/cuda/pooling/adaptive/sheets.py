"""The arrays of an adaptive pool, and the windows in them.

An array of either memory order is `[sheet, pixel, lane]`. In channels-last, a sheet is an image and
a lane is a channel. Otherwise a sheet is one channel of an image, and there is one lane.

A global pool's window is one row with every pixel. That is compiled in, and saves the divisions.
"""

from math import prod
from typing import NamedTuple

from numbaconv.core.indexing import PoolAxis, pool_axes
from numbaconv.core.problem import PoolProblem
from numbaconv.core.task import Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod
from numbaconv.cuda.common.intrinsics import (
    is_given,
    write,
)
from numbaconv.cuda.pooling.windows import PoolArrays
from numbaconv.cuda.runtime.aliases import Scalar
from numbaconv.cuda.runtime.compiler import device_function, int32


class Axis(NamedTuple):
    length: FastDivmod
    outputs: FastDivmod

    @classmethod
    def of(cls, axis: PoolAxis) -> "Axis":
        return cls(FastDivmod.of(axis.length), FastDivmod.of(axis.outputs))

    @property
    def longest_window(self) -> int:
        length, outputs = self.length.value, self.outputs.value
        return ceil_div(length, outputs) + (length % outputs > 1)


class Sheets(NamedTuple):
    height: Axis
    width: Axis
    lanes: FastDivmod
    number: int
    x_step: int  # from one sheet to the next
    y_step: int

    @classmethod
    def of(cls, task: Task) -> "Sheets":
        problem: PoolProblem = task.problem
        _, height, width = pool_axes(problem)
        lanes = problem.channels if task.results[0].channels_last else 1
        steps = (prod(shape[2:]) * lanes for shape in (problem.input_shape, problem.output_shape))
        count = problem.batch * problem.channels // lanes
        return cls(Axis.of(height), Axis.of(width), FastDivmod.of(lanes), count, *steps)

    @property
    def is_global(self) -> bool:
        return self.height.length.value == self.width.outputs.value == 1

    @property
    def largest_window(self) -> tuple[int, int]:
        return self.height.longest_window, self.width.longest_window


@device_function
def overlapping(part: int, count: FastDivmod, other: FastDivmod) -> tuple[int, int]:
    """Cut an axis into `count` parts, and again into `other`. The first of the latter that
    overlaps a `part` of the former, and how many do.

    From an output that gives its window, and from a pixel the outputs that cover it.
    """
    start = int32(part * other.value)
    first, last = fast_divmod(start, count)[0], fast_divmod(start + other.value - 1, count)[0]
    return first, int32(last - first + 1)


class Box(NamedTuple):
    top: int
    rows: int
    left: int
    columns: int


@device_function
def locate_output(sheets: Sheets, output: int, is_global: bool) -> tuple[int, Box]:
    """From an offset in `y`: that of its sheet and lane in `x`, and its window."""
    height, width = sheets.height, sheets.width
    rest, lane = fast_divmod(output, sheets.lanes)
    if is_global:
        window = Box(int32(0), int32(1), int32(0), width.length.value)
        return int32(rest * sheets.x_step + lane), window
    rest, column = fast_divmod(rest, width.outputs)
    sheet, row = fast_divmod(rest, height.outputs)
    top, rows = overlapping(row, height.outputs, height.length)
    left, columns = overlapping(column, width.outputs, width.length)
    return int32(sheet * sheets.x_step + lane), Box(top, rows, left, columns)


@device_function
def store_maximum(given: PoolArrays, output: int, best: Scalar, winner: int) -> None:
    if is_given(given.result):
        write(given.result, output, best)
    if is_given(given.indices):
        write(given.indices, output, winner)
