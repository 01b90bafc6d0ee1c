"""Adaptive and global pools, whose windows are known only at run time: a segmented reduction.

    for each output:                            # a team of threads each
        each member reduces every so many pixels of the window
        the members combine their results in a tree, in shared memory

    for pixel, lane, eight sheets:              # the gradients gather: a thread each
        for each output whose window covers the pixel:
            for sheet:                          # all eight share the index arithmetic
                dx[sheet, pixel, lane] += its share of dy[sheet, output, lane]

An array of either memory order is `[sheet, pixel, lane]`. In channels-last, a sheet is an image and
a lane is a channel. Otherwise a sheet is one channel of an image, and there is one lane.

A global pool's window is one row with every pixel. That is compiled in, and saves the divisions.
"""

from functools import cache
from math import inf, nan, prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.indexing import PoolAxis, pool_axes
from numbaconv.core.problem import PoolProblem
from numbaconv.core.task import Pass, Task
from numbaconv.core.window import AdaptiveWindow, ceil_div
from numbaconv.cuda.common import limits
from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod, is_below
from numbaconv.cuda.common.intrinsics import (
    advance,
    advance_by_steps,
    is_given,
    like,
    read,
    read_if_below,
    write,
)
from numbaconv.cuda.common.reduction import start_sum, value_of
from numbaconv.cuda.pooling.windows import PoolArrays, beats, is_pixel
from numbaconv.cuda.runtime.aliases import KernelFunction, Pointer, Scalar
from numbaconv.cuda.runtime.compiler import THREADS, cuda, device_function, int32, named_kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, as_int32

PREFIXES = {False: "adaptive", True: "adaptive_global"}  # of the kernels' names
SHEETS = 8  # of a thread, in a gradient
# For each level of the tree, a member needs so many pixels to outweigh its other work.
PIXELS_FOR_LEVEL, GLOBAL_PIXELS_FOR_LEVEL = 8, 2
SECTOR_LANES = 8  # so many float32 values fill the 32 bytes that memory moves at once


class Axis(NamedTuple):
    length: FastDivmod
    outputs: FastDivmod

    @classmethod
    def of(cls, axis: PoolAxis) -> "Axis":
        return cls(FastDivmod.of(axis.length), FastDivmod.of(axis.outputs))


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


class Teams(NamedTuple):
    """A block's threads are `[team, member]`, or `[member, team]` if there are lanes."""

    size: int  # a power of two
    in_block: int
    member_step: int  # between the numbers of two members' threads
    fastest: FastDivmod  # how many there are of whichever comes last
    widest: FastDivmod  # at least the columns of any window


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
def window_of(sheets: Sheets, row: int, column: int, is_global: bool) -> Box:
    height, width = sheets.height, sheets.width
    if is_global:
        return Box(int32(0), int32(1), int32(0), width.length.value)
    top, rows = overlapping(row, height.outputs, height.length)
    left, columns = overlapping(column, width.outputs, width.length)
    return Box(top, rows, left, columns)


@device_function
def outputs_over(sheets: Sheets, h: int, w: int, is_global: bool) -> Box:
    height, width = sheets.height, sheets.width
    if is_global:
        return Box(int32(0), int32(1), int32(0), int32(1))
    top, rows = overlapping(h, height.length, height.outputs)
    left, columns = overlapping(w, width.length, width.outputs)
    return Box(top, rows, left, columns)


@device_function
def own_work(
    sheets: Sheets, teams: Teams, count: int, is_global: bool
) -> tuple[int, int, int, Box]:
    """A thread's output, its place in the team, the offset of its lane in `x`, and the window.

    A team beyond the last output repeats that one, since it must still reach the barriers.
    """
    slow, fast = fast_divmod(cuda.threadIdx.x, teams.fastest)
    team, member = (slow, fast) if teams.member_step == 1 else (fast, slow)
    output = int32(cuda.blockIdx.x * teams.in_block + team)
    rest, lane = fast_divmod(min(output, int32(count - 1)), sheets.lanes)
    line, column = fast_divmod(rest, sheets.width.outputs)
    sheet, row = (rest, int32(0)) if is_global else fast_divmod(line, sheets.height.outputs)
    window = window_of(sheets, row, column, is_global)
    return output, member, int32(sheet * sheets.x_step + lane), window


@device_function
def read_tap(
    x: Pointer,
    sheets: Sheets,
    teams: Teams,
    window: Box,
    tap: int,
    outside: Scalar,
    is_global: bool,
) -> tuple[Scalar, int]:
    """A value and its pixel. Taps count through rows of the widest window, so some lie outside."""
    if is_global:
        return like(outside, read(x, int32(tap * sheets.lanes.value))), tap
    row, column = fast_divmod(tap, teams.widest)
    pixel = int32((window.top + row) * sheets.width.length.value + window.left + column)
    pointer = advance(x, int32(pixel * sheets.lanes.value))
    return read_if_below(column, window.columns, pointer, outside), pixel


@cache
def average_kernel(dtype: np.dtype, is_global: bool) -> KernelFunction:
    sum_type = dtype.type

    @named_kernel(f"{PREFIXES[is_global]}_average_{dtype}")
    def average(given: PoolArrays, count: int, sheets: Sheets, teams: Teams) -> None:
        totals, thread, zero = cuda.shared.array(THREADS, sum_type), cuda.threadIdx.x, sum_type(0)
        output, member, start, window = own_work(sheets, teams, count, is_global)
        x, total, tap = advance(given.source, start), start_sum(zero), member
        while tap < int32(window.rows * teams.widest.value):
            total += read_tap(x, sheets, teams, window, tap, zero, is_global)[0]
            tap = int32(tap + teams.size)
        own, half = value_of(total), int32(teams.size >> 1)
        while half:
            if member < int32(2 * half):
                write(totals, thread, own)
            cuda.syncthreads()
            if member < half:
                own += read(totals, int32(thread + half * teams.member_step))
            half = int32(half >> 1)
        if member == 0 and output < count:
            write(given.result, output, own / like(zero, int32(window.rows * window.columns)))

    return average


@cache
def maximum_kernel(dtype: np.dtype, is_global: bool) -> KernelFunction:
    value_type = dtype.type

    @named_kernel(f"{PREFIXES[is_global]}_maximum_{dtype}")
    def maximum(given: PoolArrays, count: int, sheets: Sheets, teams: Teams) -> None:
        values, pixels = cuda.shared.array(THREADS, value_type), cuda.shared.array(THREADS, int32)
        thread, lowest = cuda.threadIdx.x, value_type(-inf)
        output, member, start, window = own_work(sheets, teams, count, is_global)
        x, best, tap = advance(given.source, start), lowest, member
        winner = int32(window.top * sheets.width.length.value + window.left)
        while tap < int32(window.rows * teams.widest.value):
            value, pixel = read_tap(x, sheets, teams, window, tap, lowest, is_global)
            if beats(value, best):
                best, winner = value, pixel
            tap = int32(tap + teams.size)
        half = int32(teams.size >> 1)
        while half:
            if member < int32(2 * half):
                write(values, thread, best)
                write(pixels, thread, winner)
            cuda.syncthreads()
            if member < half:  # keep the one that a search from the window's start would
                partner = int32(thread + half * teams.member_step)
                value, pixel = read(values, partner), read(pixels, partner)
                if beats(value, best) if pixel > winner else not beats(best, value):
                    best, winner = value, pixel
            half = int32(half >> 1)
        if member == 0 and output < count:
            if is_given(given.result):
                write(given.result, output, best)
            if is_given(given.indices):
                write(given.indices, output, winner)

    return maximum


@device_function
def is_in_window(sheets: Sheets, window: Box, index: int, is_global: bool) -> bool:
    """Whether a caller's index, which may be any number, is a pixel of the window."""
    if is_global:
        return is_pixel(index, window.columns)
    h, w = fast_divmod(index, sheets.width.length)
    is_inside = is_below(h - window.top, window.rows) & is_below(w - window.left, window.columns)
    return is_inside & is_pixel(index, 2**31)


@cache
def gradient_kernel(dtype: np.dtype, is_global: bool, is_maximum: bool) -> KernelFunction:
    sum_type = dtype.type

    @named_kernel(
        f"{PREFIXES[is_global]}_{'maximum' if is_maximum else 'average'}_gradient_{dtype}"
    )
    def gradient(given: PoolArrays, count: int, sheets: Sheets) -> None:
        """An index outside its window gives NaN to all the window, since a kernel cannot raise."""
        thread, zero = cuda.grid(1), sum_type(0)
        if thread >= count:
            return
        height, width, step = sheets.height, sheets.width, sheets.y_step
        rest, lane = fast_divmod(thread, sheets.lanes)
        rest, w = fast_divmod(rest, width.length)
        rest, h = fast_divmod(rest, height.length)
        first, pixel = int32(rest * SHEETS), int32(h * width.length.value + w)
        own_sheets, sums = int32(sheets.number - first), cuda.local.array(SHEETS, sum_type)
        for sheet in range(SHEETS):
            sums[sheet] = 0
        top, rows, left, columns = outputs_over(sheets, h, w, is_global)
        row, column = top, left
        while row < int32(top + rows):
            window = window_of(sheets, row, column, is_global)
            output = row * width.outputs.value + column
            offset = int32(first * step + output * sheets.lanes.value + lane)
            dy, indices = advance(given.source, offset), advance(given.indices, offset)
            for sheet in range(SHEETS):
                share = read_if_below(sheet, own_sheets, advance_by_steps(dy, sheet, step), zero)
                if is_maximum:
                    pointer = advance_by_steps(indices, sheet, step)
                    index = read_if_below(sheet, own_sheets, pointer, np.int64(0))
                    is_valid = is_in_window(sheets, window, index, is_global)
                    others = zero if is_valid else sum_type(nan)
                    sums[sheet] += cuda.selp(index == pixel, share, others)
                else:
                    sums[sheet] += share / like(zero, int32(window.rows * window.columns))
            column = int32(column + 1)
            if column == int32(left + columns):
                row, column = int32(row + 1), left
        offset = int32(first * sheets.x_step + pixel * sheets.lanes.value + lane)
        dx = advance(given.result, offset)
        for sheet in range(SHEETS):
            if int32(sheet) < own_sheets:
                write(advance_by_steps(dx, sheet, sheets.x_step), 0, sums[sheet])

    return gradient


def _teams(sheets: Sheets, outputs: int, multiprocessors: int) -> Teams:
    rows, columns = (
        ceil_div(axis.length.value, axis.outputs.value)
        + (axis.length.value % axis.outputs.value > 1)
        for axis in (sheets.height, sheets.width)
    )
    most, lanes = THREADS, sheets.lanes.value
    if lanes > 1:  # the teams' loads coalesce with each other, so members serve only to fill a GPU
        enough = ceil_div(2 * multiprocessors * limits.RESIDENT_THREADS, outputs)
        most = min(enough, THREADS // min(lanes, SECTOR_LANES))
    for_level = GLOBAL_PIXELS_FOR_LEVEL if sheets.is_global else PIXELS_FOR_LEVEL
    levels = range(most.bit_length())
    size = max(2**level for level in levels if 2**level * level * for_level <= rows * columns)
    in_block = THREADS // size
    member_step, fastest = (in_block, in_block) if lanes > 1 else (1, size)
    return Teams(size, in_block, member_step, FastDivmod.of(fastest), FastDivmod.of(columns))


def launch_for(task: Task, multiprocessors: int) -> GpuLaunch:
    sheets, dtype = Sheets.of(task), arrays.sum_dtype(task.results[0].dtype)
    if task.pass_ in (Pass.MAX_ROUTE, Pass.AVERAGE_INPUT):
        kernel = gradient_kernel(dtype, sheets.is_global, task.pass_ is Pass.MAX_ROUTE)
        count = ceil_div(sheets.number, SHEETS) * sheets.x_step
        return GpuLaunch.for_each(count, kernel, as_int32(sheets))
    outputs = prod(task.problem.output_shape)
    teams = _teams(sheets, outputs, multiprocessors)
    kernel = (maximum_kernel if task.pass_ is Pass.MAX else average_kernel)(dtype, sheets.is_global)
    blocks = ceil_div(outputs, teams.in_block)
    return GpuLaunch(kernel, blocks, THREADS, as_int32((outputs, sheets, teams)))


def rejection(problem: PoolProblem) -> str | None:
    depth, *axes = pool_axes(problem)
    if not all(isinstance(each, AdaptiveWindow) for each in problem.windows):
        return "it needs an adaptive or global pool"
    if depth.length > 1 or depth.outputs > 1:
        return "it needs one or two axes, unless the pool is global"
    if any(axis.outputs > axis.length for axis in axes):
        return "it needs no more outputs than pixels along each axis"
    if any(axis.outputs * axis.length > limits.MOST_ELEMENTS for axis in axes):
        return "an axis is too long for 32-bit indices"
    return None
