"""Global pools, and adaptive ones with large windows: a segmented reduction.

for each output:                            # a team of threads each
    each member reduces every so many pixels of the window
    the members combine their results in a tree, in shared memory
"""

from functools import cache
from math import inf
from typing import NamedTuple

import numpy as np

from numbaconv.core.task import Pass
from numbaconv.core.window import ceil_div
from numbaconv.cuda.common import limits
from numbaconv.cuda.common.coalescing import SECTOR
from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod
from numbaconv.cuda.common.intrinsics import (
    advance,
    like,
    read,
    read_if_below,
    write,
)
from numbaconv.cuda.common.reduction import start_sum, value_of
from numbaconv.cuda.pooling.adaptive.sheets import Box, Sheets, locate_output, store_maximum
from numbaconv.cuda.pooling.windows import PoolArrays, beats
from numbaconv.cuda.runtime.aliases import KernelFunction, Pointer, Scalar
from numbaconv.cuda.runtime.compiler import THREADS, cuda, device_function, int32, named_kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, as_int32

PREFIXES = {False: "adaptive", True: "adaptive_global"}  # of the kernels' names
# For each level of the tree, a member needs so many pixels to outweigh its other work.
PIXELS_FOR_LEVEL, GLOBAL_PIXELS_FOR_LEVEL = 8, 2


class Teams(NamedTuple):
    """A block's threads are `[team, member]`, or `[member, team]` if there are lanes."""

    size: int  # a power of two
    in_block: int
    member_step: int  # between the numbers of two members' threads
    fastest: FastDivmod  # how many there are of whichever comes last
    widest: FastDivmod  # at least the columns of any window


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
    start, window = locate_output(sheets, min(output, int32(count - 1)), is_global)
    return output, member, start, window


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
            store_maximum(given, output, best, winner)

    return maximum


def _teams(sheets: Sheets, outputs: int, multiprocessors: int) -> Teams:
    rows, columns = sheets.largest_window
    most, lanes = THREADS, sheets.lanes.value
    if lanes > 1:  # the teams' loads coalesce with each other, so members serve only to fill a GPU
        enough = ceil_div(2 * multiprocessors * limits.RESIDENT_THREADS, outputs)
        most = min(enough, THREADS // min(lanes, SECTOR))
    for_level = GLOBAL_PIXELS_FOR_LEVEL if sheets.is_global else PIXELS_FOR_LEVEL
    levels = range(most.bit_length())
    size = max(2**level for level in levels if 2**level * level * for_level <= rows * columns)
    in_block = THREADS // size
    member_step, fastest = (in_block, in_block) if lanes > 1 else (1, size)
    return Teams(size, in_block, member_step, FastDivmod.of(fastest), FastDivmod.of(columns))


def launch_for(sheets: Sheets, dtype: np.dtype, pass_: Pass, multiprocessors: int) -> GpuLaunch:
    outputs = sheets.number * sheets.y_step
    teams = _teams(sheets, outputs, multiprocessors)
    kernel = (maximum_kernel if pass_ is Pass.MAX else average_kernel)(dtype, sheets.is_global)
    blocks = ceil_div(outputs, teams.in_block)
    return GpuLaunch(kernel, blocks, THREADS, as_int32((outputs, sheets, teams)))
