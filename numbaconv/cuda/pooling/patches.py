"""Pools with small windows, by register tiling. `common/patches.py` has the loops' geometry.

for image, channel, patch of y:             # a thread each
    for each pixel of x under the patch:
        for each entry whose window covers the pixel:
            y[entry] = max or sum of y[entry] and x[pixel]

for image, channel, patch of dx:            # the gradients gather: a thread each
    for each output whose window overlaps the patch:
        for each entry in that window:
            dx[entry] += its share of dy[output]
"""

from functools import cache
from math import inf, nan, prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.indexing import pool_axes
from numbaconv.core.problem import PoolProblem
from numbaconv.core.task import Pass, Task
from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod, is_below
from numbaconv.cuda.common.intrinsics import is_given, like
from numbaconv.cuda.common.patches import (
    SMALL_BLOCK,
    PatchGrid,
    PatchShape,
    Region,
    in_small_blocks,
    is_inside,
    locate_patch,
    read_pixel,
    store_entry,
    window_rejection,
)
from numbaconv.cuda.pooling.windows import PoolArrays, beats, is_pixel
from numbaconv.cuda.runtime.aliases import KernelFunction, Pointer, Scalar
from numbaconv.cuda.runtime.compiler import cuda, device_function, int32, named_kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, as_int32

SIZES = 2, 3


class WindowAxis(NamedTuple):
    before: int
    counted_start: int  # positions in this range count toward an average
    counted_stop: int


class Windows(NamedTuple):
    """What is not compiled in."""

    height: WindowAxis
    width: WindowAxis
    line: FastDivmod  # the pixels in a row of x
    pixels: int  # those in a channel of one image
    divisor: Scalar  # of every average; if zero, each window has its own count

    @classmethod
    def of(cls, task: Task) -> "Windows":
        _, *axes = pool_axes(task.problem)
        height, width = (WindowAxis(a.before, a.counted_start, a.counted_stop) for a in axes)
        divisor = arrays.sum_dtype(task.results[0].dtype).type(task.problem.divisor or 0)
        line, pixels = FastDivmod.of(axes[1].length), prod(task.problem.lengths)
        return cls._make((*as_int32((height, width, line, pixels)), divisor))


@device_function
def window_start(axis: WindowAxis, output: int, stride: int) -> int:
    return int32(output * stride - axis.before)


@device_function
def counted_taps(axis: WindowAxis, output: int, size: int, stride: int) -> int:
    """At least one, so that an output beyond the edge is no division by zero."""
    start = window_start(axis, output, stride)
    taps = int32(min(int32(start + size), axis.counted_stop) - max(start, axis.counted_start))
    return max(taps, int32(1))


@device_function
def divisor_of(
    row: int, column: int, outputs: Region, windows: Windows, size: int, stride: int
) -> Scalar:
    rows = counted_taps(windows.height, outputs.top + row, size, stride)
    columns = counted_taps(windows.width, outputs.left + column, size, stride)
    count = like(windows.divisor, int32(rows * columns))
    return windows.divisor if windows.divisor else count


@device_function
def add(entry: int, tap: int, value: Scalar, sums: Pointer) -> None:
    sums[entry] += value


@cache
def average_kernel(shape: PatchShape, dtype: np.dtype) -> KernelFunction:
    size, stride, entries, sum_type = shape.size, shape.stride, shape.entries, dtype.type

    @device_function
    def divide(
        entry: int, row: int, column: int, sums: Pointer, patch: Region, windows: Windows
    ) -> None:
        sums[entry] /= divisor_of(row, column, patch, windows, size, stride)

    add_halo = shape.over_halo(read_pixel, add)
    divide_patch, store_patch = shape.over_entries(divide), shape.over_entries(store_entry)

    @named_kernel(f"patch_average_{shape}_{dtype}", SMALL_BLOCK)
    def average(given: PoolArrays, count: int, grid: PatchGrid, windows: Windows) -> None:
        thread = cuda.grid(1)
        if thread >= count:
            return
        _, patch, halo = locate_patch(grid, thread)
        sums = cuda.local.array(entries, sum_type)
        for entry in range(entries):
            sums[entry] = 0
        add_halo((given.source, halo, sum_type(0)), (sums,))
        divide_patch(sums, patch, windows)
        store_patch(given.result, patch, sums)

    return average


@cache
def average_gradient_kernel(shape: PatchShape, dtype: np.dtype) -> KernelFunction:
    size, stride, entries, sum_type = shape.size, shape.stride, shape.entries, dtype.type

    @device_function
    def read_share(row: int, column: int, dy: Pointer, halo: Region, windows: Windows) -> Scalar:
        divisor = divisor_of(row, column, halo, windows, size, stride)
        return read_pixel(row, column, dy, halo, sum_type(0)) / divisor

    add_halo, store_patch = shape.over_halo(read_share, add), shape.over_entries(store_entry)

    @named_kernel(f"patch_average_{shape}_{dtype}", SMALL_BLOCK)
    def gradient(given: PoolArrays, count: int, grid: PatchGrid, windows: Windows) -> None:
        thread = cuda.grid(1)
        if thread >= count:
            return
        _, patch, halo = locate_patch(grid, thread)
        sums = cuda.local.array(entries, sum_type)
        for entry in range(entries):
            sums[entry] = 0
        add_halo((given.source, halo, windows), (sums,))
        store_patch(given.result, patch, sums)

    return gradient


Candidate = tuple[Scalar, int]  # a value, and the flat number of its pixel


@device_function
def later_if_larger(best: Candidate, later: Candidate) -> Candidate:
    wins = beats(later[0], best[0])  # a conditional would become a branch
    return cuda.selp(wins, later[0], best[0]), int32(cuda.selp(wins, later[1], best[1]))


@device_function
def search_row(row: int, x: Pointer, halo: Region, lowest: Scalar, size: int) -> Candidate:
    """The best in one row of a halo. All the windows that have this row share it."""
    first = int32((halo.top + row) * halo.images.width + halo.left)
    best = read_pixel(row, 0, x, halo, lowest), first
    best = later_if_larger(best, (read_pixel(row, 1, x, halo, lowest), int32(first + 1)))
    if size == 3:
        best = later_if_larger(best, (read_pixel(row, 2, x, halo, lowest), int32(first + 2)))
    return best


@device_function
def keep_larger(entry: int, candidate: Candidate, best: Pointer, winners: Pointer) -> None:
    best[entry], winners[entry] = later_if_larger((best[entry], winners[entry]), candidate)


@cache
def maximum_kernel(shape: PatchShape, dtype: np.dtype, finds_indices: bool) -> KernelFunction:
    size, stride, entries, value_type = shape.size, shape.stride, shape.entries, dtype.type
    search_halo = shape.over_halo_rows(search_row, keep_larger)
    store_patch = shape.over_entries(store_entry)

    @named_kernel(f"patch_{'argmax' if finds_indices else 'maximum'}_{shape}_{dtype}", SMALL_BLOCK)
    def maximum(given: PoolArrays, count: int, grid: PatchGrid, windows: Windows) -> None:
        thread, lowest = cuda.grid(1), value_type(-inf)
        if thread >= count:
            return
        _, patch, halo = locate_patch(grid, thread)
        best, winners = cuda.local.array(entries, value_type), cuda.local.array(entries, int32)
        for row in range(entries):  # if nothing is larger, the first pixel inside the image wins
            top, left = max(int32(halo.top + row * stride), int32(0)), max(halo.left, int32(0))
            best[row], winners[row] = lowest, top * halo.images.width + left
        search_halo((given.source, halo, lowest, size), (best, winners))
        if is_given(given.result):
            store_patch(given.result, patch, best)
        if finds_indices:
            store_patch(given.indices, patch, winners)

    return maximum


class Shares(NamedTuple):
    """What an output adds to the pixels of its window."""

    tap: int  # of the pixel that won
    winner: Scalar
    others: Scalar


@device_function
def add_share(entry: int, tap: int, shares: Shares, sums: Pointer) -> None:
    sums[entry] += cuda.selp(shares.tap == int32(tap), shares.winner, shares.others)


@device_function
def add_if_winner(
    entry: int, tap: int, output: tuple[int, Scalar], sums: Pointer, patch: Region, columns: int
) -> None:
    winner, gradient = output
    row, column = divmod(entry, columns)
    pixel = int32((patch.top + row) * patch.images.width + patch.left + column)
    sums[entry] = cuda.selp(winner == pixel, sums[entry] + gradient, sums[entry])


@cache
def maximum_gradient_kernel(shape: PatchShape, dtype: np.dtype, must_check: bool) -> KernelFunction:
    """The indices need no check if a search has just found them."""
    size, stride, entries, sum_type = shape.size, shape.stride, shape.entries, dtype.type
    columns = shape.columns

    @device_function
    def read_output(row: int, column: int, given: PoolArrays, halo: Region) -> tuple[int, Scalar]:
        winner = read_pixel(row, column, given.indices, halo, int32(-1))
        return winner, read_pixel(row, column, given.source, halo, sum_type(0))

    @device_function
    def read_shares(
        row: int, column: int, given: PoolArrays, halo: Region, windows: Windows
    ) -> Shares:
        """An index outside its window gives NaN to all the window, since a kernel cannot raise."""
        index = read_pixel(row, column, given.indices, halo, np.int64(0))
        h, w = fast_divmod(index, windows.line)
        r = int32(h - window_start(windows.height, halo.top + row, stride))
        s = int32(w - window_start(windows.width, halo.left + column, stride))
        is_valid = is_pixel(index, windows.pixels) & is_below(r, size) & is_below(s, size)
        is_stray, zero = is_inside(row, column, halo) & (not is_valid), sum_type(0)
        tap = int32(r * size + s) if is_valid else int32(-1)
        gradient = read_pixel(row, column, given.source, halo, zero)
        return Shares(tap, gradient, sum_type(nan) if is_stray else zero)

    add_checked = shape.over_halo(read_shares, add_share)
    add_found, store_patch = (
        shape.over_halo(read_output, add_if_winner),
        shape.over_entries(store_entry),
    )

    @named_kernel(f"patch_maximum_{shape}_{dtype}{'_checked' * must_check}", SMALL_BLOCK)
    def gradient(given: PoolArrays, count: int, grid: PatchGrid, windows: Windows) -> None:
        thread = cuda.grid(1)
        if thread >= count:
            return
        _, patch, halo = locate_patch(grid, thread)
        sums = cuda.local.array(entries, sum_type)
        for entry in range(entries):
            sums[entry] = 0
        if must_check:
            add_checked((given, halo, windows), (sums,))
        else:
            add_found((given, halo), (sums, patch, columns))
        store_patch(given.result, patch, sums)

    return gradient


def launch_for(task: Task, multiprocessors: int) -> GpuLaunch:
    window, form = task.problem.windows[0], task.results[0]
    is_gradient = task.pass_ not in (Pass.MAX, Pass.AVERAGE)
    shape, dtype = PatchShape(window.size, window.stride, is_gradient), arrays.sum_dtype(form.dtype)
    if task.pass_ is Pass.MAX:
        kernel = maximum_kernel(shape, dtype, len(task.results) == 2)
    elif task.pass_ in (Pass.MAX_ROUTE, Pass.MAX_INPUT):
        if (window.size, window.stride) == (3, 1):
            # Each output costs much, and nine pixels need it.
            shape = shape._replace(widening=2)
        kernel = maximum_gradient_kernel(shape, dtype, task.pass_ is Pass.MAX_ROUTE)
    else:
        kernel = (average_gradient_kernel if is_gradient else average_kernel)(shape, dtype)
    grid = PatchGrid.of(task.problem, shape, form, form)
    return in_small_blocks(grid.threads, kernel, as_int32(grid), Windows.of(task))


def rejection(problem: PoolProblem) -> str | None:
    return window_rejection(problem, SIZES)
