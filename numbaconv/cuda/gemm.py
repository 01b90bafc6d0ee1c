"""The third rung: convolution as a matrix product whose left factor is never built.

    forward, input gradient:   [output, tap and channel] x [tap and channel, column]
    weight gradient:           [tap and channel, output] x [output, column]

An entry of the left factor is looked up in the source when a slab needs it.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.task import Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda import limits
from numbaconv.cuda.intrinsics import like
from numbaconv.cuda.launch import Launch, as_int32, named
from numbaconv.cuda.quads import (
    Divisor,
    Patch,
    Quad,
    add_products,
    divide,
    four,
    int32,
    load_apart,
    load_together,
    store,
)
from numbaconv.cuda.slices import forward_sweep, sum_and_unpack
from numbaconv.cuda.sweeps import (
    Sweep,
    bias_quad,
    locate_output,
    source_offset,
    store_output,
    target_offset,
)
from numbaconv.cuda.tile import (
    SLAB,
    Tile,
    choose_tile,
    place_across,
    place_along_depth,
    product_on,
    stash_across,
    stash_along_depth,
)
from numbaconv.cuda.toolchain import cuda, device_function, kernel

LONGEST_SLAB = 32
SLICED_TILE = Tile(64, 64, 2, 1)


class Grid(NamedTuple):
    """A block's number counts through the tiles, then the groups, then the slices."""

    tiles_across: Divisor
    tiles_down: Divisor
    groups: Divisor
    entries: int  # taps times padded channels
    slice_length: int

    @classmethod
    def of(cls, tile: Any, rows: int, sweep: Sweep, slice_length: int = 0) -> "Grid":
        counts = ceil_div(sweep.columns, tile.columns), ceil_div(rows, tile.rows), sweep.groups
        across, down, groups = map(Divisor.of, counts)
        return cls(across, down, groups, sweep.entries, slice_length)

    @property
    def blocks(self) -> int:
        return self.tiles_across.value * self.tiles_down.value * self.groups.value


@device_function
def locate_block(grid: Grid, rows: int, columns: int) -> tuple[int, int, int, int]:
    """This block's slice, group, first row and first column."""
    rest, across = divide(cuda.blockIdx.x, grid.tiles_across)
    rest, down = divide(rest, grid.tiles_down)
    piece, group = divide(rest, grid.groups)
    return piece, group, int32(down * rows), int32(across * columns)


@device_function
def slice_of(grid: Grid, piece: int, depth: int) -> tuple[int, int]:
    start = int32(piece * grid.slice_length)
    return start, int32(start + min(grid.slice_length, int32(depth - start)))


def slice_length(depth: int, slices: int) -> int:
    """In whole slabs, of any kernel."""
    return ceil_div(depth, slices * LONGEST_SLAB) * LONGEST_SLAB


def count_slices(sweep: Sweep, multiprocessors: int) -> int:
    """So many slices of the depth give every multiprocessor a block of the smallest tile."""
    blocks = Grid.of(SLICED_TILE, sweep.outputs, sweep).blocks
    return max(min(multiprocessors // blocks, sweep.entries // (SLAB * limits.SHORTEST_SLICE)), 1)


@cache
def window_reader(load: Callable) -> Any:
    @device_function
    def read_window(
        source: Any, sweep: Sweep, grid: Grid, group: int, output: int, entry: int, zero: Any
    ) -> Quad:
        """Four channels under one tap of one output. `entry` counts through taps and channels."""
        tap, channel = divide(entry, sweep.padded_channels)
        offset, is_inside = source_offset(sweep, locate_output(sweep, output), tap)
        step = sweep.source.channel_step
        offset = int32(offset + (group * sweep.channels + channel) * step)
        count = int32(sweep.channels - channel) if entry < grid.entries else int32(0)
        return load(source, offset, step, count, is_inside & (output < sweep.outputs), zero)

    return read_window


@device_function
def store_row(operands: tuple, row: int, column: int, sums: Quad) -> None:
    _, _, bias, target, sweep, _, (piece, group, top, left) = operands
    output, column, one = int32(top + row), int32(left + column), like(sums[0], 1)
    if output < sweep.outputs:
        quad = add_products(bias_quad(bias, sweep, group, column, like(one, 0)), sums, four(one))
        offset = int32(
            piece * sweep.slice_size + target_offset(sweep, locate_output(sweep, output))
        )
        store_output(target, sweep, offset, group, column, quad)


@device_function
def store_patch(operands: tuple, row: int, column: int, patch: Patch) -> None:
    store_row(operands, row, column, patch[0])
    store_row(operands, int32(row + 1), column, patch[1])
    store_row(operands, int32(row + 2), column, patch[2])
    store_row(operands, int32(row + 3), column, patch[3])


@cache
def correlation_kernel(tile: Tile, dtype: np.dtype, loads_quads: bool) -> Any:
    read_window = window_reader(load_together if loads_quads else load_apart)
    rows, columns, all_fetch_b = tile.rows, tile.columns, tile.is_square
    is_sliced = tile == SLICED_TILE

    @device_function
    def fetch(operands: tuple, depth: int, zero: Any) -> tuple[Quad, Quad]:
        source, packed, _, _, sweep, grid, (_, group, top, left) = operands
        row, step = place_along_depth()
        a = read_window(source, sweep, grid, group, int32(top + row), int32(depth + step), zero)

        own, step = place_across()
        column, entry = int32(left + own), int32(depth + step)
        count = int32(sweep.columns - column) if all_fetch_b or own < columns else int32(0)
        offset = int32((group * grid.entries + entry) * sweep.padded_columns + column)
        return a, load_together(packed, offset, 1, count, entry < grid.entries, zero)

    multiply = product_on(tile, dtype, fetch, stash_along_depth, store_patch)

    @kernel(launch_bounds=(tile.threads, 2))
    @named(f"gemm_{tile}_{dtype}_{'quads' if loads_quads else 'singles'}")
    def correlate(
        source: Any, packed: Any, bias: Any, target: tuple, sweep: Sweep, grid: Grid
    ) -> None:
        block = locate_block(grid, rows, columns)
        start, stop = slice_of(grid, block[0], grid.entries)
        if not is_sliced:  # the larger tiles have no register to spare for that
            start, stop, block = int32(0), grid.entries, (int32(0), block[1], block[2], block[3])
        multiply((source, packed, bias, target, sweep, grid, block), start, stop)

    return correlate


def launch_for(sweep: Sweep, task: Task, multiprocessors: int) -> Launch:
    dtype = arrays.sum_dtype(task.results[0].dtype)
    tile = choose_tile(sweep.outputs, sweep.columns, sweep.groups, dtype, multiprocessors)
    tile = SLICED_TILE if sweep.slices > 1 else tile
    grid = Grid.of(tile, sweep.outputs, sweep, slice_length(sweep.entries, sweep.slices))
    function = correlation_kernel(tile, dtype, sweep.loads_quads)
    return Launch(function, grid.blocks * sweep.slices, tile.threads, as_int32((sweep, grid)))


@device_function
def store_partial_sums(operands: tuple, row: int, column: int, patch: Patch) -> None:
    """Into `[slice, group, tap and channel, column]`, whose last two axes are whole quads.

    One value at a time: a 16-byte store would tie the sums to aligned registers, and they spill.
    """
    _, _, sums, sweep, grid, (piece, group, top, left) = operands
    entry, column, pitch = int32(top + row), int32(left + column), sweep.padded_columns
    if entry < grid.entries and column < sweep.columns:
        offset = int32(((piece * sweep.groups + group) * grid.entries + entry) * pitch + column)
        store(sums, offset, 1, 4, False, patch[0])
        store(sums, offset + pitch, 1, 4, False, patch[1])
        store(sums, offset + 2 * pitch, 1, 4, False, patch[2])
        store(sums, offset + 3 * pitch, 1, 4, False, patch[3])


@cache
def weight_gradient_kernel(tile: Tile, dtype: np.dtype, loads_quads: bool) -> Any:
    load = load_together if loads_quads else load_apart
    read_window = window_reader(load)
    rows, columns, all_fetch_b = tile.rows, tile.columns, tile.is_square

    @device_function
    def fetch(operands: tuple, depth: int, zero: Any) -> tuple[Quad, Quad]:
        x, dy, _, sweep, grid, (_, group, top, left) = operands
        own, step = place_across()
        output, column = int32(depth + step), int32(left + own)
        a = read_window(x, sweep, grid, group, output, int32(top + own), zero)

        count = int32(sweep.columns - column) if all_fetch_b or own < columns else int32(0)
        image, dy_at = locate_output(sweep, output)[0], sweep.target
        cell, channel = int32(output - image * dy_at.cells), int32(group * sweep.columns + column)
        offset = int32(int32(image * dy_at.outer_step) + int32(channel * dy_at.channel_step))
        offset = int32(offset + cell * dy_at.cell_step)
        return a, load(dy, offset, dy_at.channel_step, count, output < sweep.outputs, zero)

    multiply = product_on(tile, dtype, fetch, stash_across, store_partial_sums)

    @kernel(launch_bounds=(tile.threads, 2))
    @named(f"gemm_weight_{tile}_{dtype}_{'quads' if loads_quads else 'singles'}")
    def sum_slices(x: Any, dy: Any, sums: Any, sweep: Sweep, grid: Grid) -> None:
        block = locate_block(grid, rows, columns)
        start, stop = slice_of(grid, block[0], sweep.outputs)
        multiply((x, dy, sums, sweep, grid, block), start, stop)

    return sum_slices


def plan_weight_gradient(task: Task, multiprocessors: int) -> Plan:
    sweep, dtype = forward_sweep(task), arrays.sum_dtype(task.results[0].dtype)
    return in_slices(
        task,
        sweep,
        multiprocessors,
        lambda copies: choose_tile(sweep.entries, sweep.columns, copies, dtype, multiprocessors),
        lambda tile: weight_gradient_kernel(tile, dtype, sweep.loads_quads and sweep.stores_quads),
    )


def in_slices(
    task: Task, sweep: Sweep, multiprocessors: int, tile_for: Callable, kernel_for: Callable
) -> Plan:
    """The weights are few and their sums long, so blocks share the outputs out in slices."""
    dtype = arrays.sum_dtype(task.results[0].dtype)
    most_slices = ceil_div(sweep.outputs, SLAB * limits.SHORTEST_SLICE)
    tile = tile_for(sweep.groups * min(most_slices, multiprocessors))
    blocks = Grid.of(tile, sweep.entries, sweep).blocks
    slices = min(
        max(multiprocessors * limits.RESIDENT_THREADS // (blocks * tile.threads), 1), most_slices
    )
    size = sweep.groups * sweep.entries * sweep.padded_columns
    slices = min(slices, max(limits.SPARE_BYTES // (2 * size * dtype.itemsize), 1))
    length = slice_length(min(ceil_div(sweep.outputs, slices), limits.LONGEST_SUM), 1)
    slices, grid = ceil_div(sweep.outputs, length), Grid.of(tile, sweep.entries, sweep, length)
    launch = Launch(kernel_for(tile), blocks * slices, tile.threads, as_int32((sweep, grid)))

    pitch = sweep.padded_columns
    tap_step = sweep.padded_channels.value * pitch
    return sum_and_unpack(task, launch, slices, size, (sweep.entries * pitch, 1, pitch, tap_step))
