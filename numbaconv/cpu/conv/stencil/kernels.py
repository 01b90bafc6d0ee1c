"""Kernels for few channels. A lane is a position along the width, and a tap is a shifted load.

A block is a rectangle of outputs in one layer of one image, for one group. Its source is staged as
`[channel, layer, row, column]`, with the padding filled in.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from numbaconv.core import indexing
from numbaconv.cpu import simd
from numbaconv.cpu.blocks import block_range, take_job
from numbaconv.cpu.gemm.product import ANY_HEIGHT
from numbaconv.cpu.gemm.transfer import gather, scatter
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.threads import parallel

source_index = compiled(indexing.source_index)
FEW_LINES = 8


def tile_width(filters: int) -> int:
    """In vectors. Each needs a register for each filter's sum, and one for the input."""
    return min(8, (simd.TARGET.registers - 2) // (filters + 1))


@compiled
def gather_lines(
    array: np.ndarray,
    offsets: np.ndarray,
    step: int,
    buffer: np.ndarray,
    slots: np.ndarray,
    length: int,
) -> None:
    """`gather`, whose channels are columns here. A few interleaved lines go faster one by one."""
    if not 1 < step <= FEW_LINES:
        gather(array, offsets, step, buffer, slots, length)
        return
    for line in range(len(offsets)):
        offset, slot = offsets[line], slots[line]
        for column in range(length):
            simd.write(buffer, slot + column, simd.read(array, offset + column * step))


@compiled
def scatter_lines(
    array: np.ndarray,
    offsets: np.ndarray,
    step: int,
    buffer: np.ndarray,
    slots: np.ndarray,
    length: int,
) -> None:
    if not 1 < step <= FEW_LINES:
        scatter(array, offsets, step, buffer, slots, length)
        return
    for line in range(len(offsets)):
        offset, slot = offsets[line], slots[line]
        for column in range(length):
            simd.write(array, offset + column * step, simd.read(buffer, slot + column))


@compiled
def stage_lines(
    array: np.ndarray,
    sizes: Any,
    axes: np.ndarray,
    grid: np.ndarray,
    item: int,
    tables: np.ndarray,
    stage: np.ndarray,
) -> None:
    """Stage an item's source."""
    simd.keep_small()
    (block, group), depth, height, width = divmod(item, sizes.groups), axes[1], axes[2], axes[3]
    (top, bottom), (left, right) = block_range(grid[2], block), block_range(grid[3], block)
    origin = block_range(grid[0], block)[0] * axes[0].step + group * sizes.channels * sizes.step
    left, right = left - width.before, right - width.before + width.halo
    offsets, slots, lines = tables[0], tables[1], 0
    for layer in range(sizes.layers):
        position = block_range(grid[1], block)[0] + layer * sizes.layer_spacing - depth.before
        plane = source_index(position, depth.length, depth.mode)
        for row in range(bottom - top + height.halo):
            line = source_index(top + row - height.before, height.length, height.mode)
            for channel in range(sizes.channels):
                slot = (channel * sizes.layers + layer) * sizes.plane + row * sizes.pitch
                if plane < 0 or line < 0:
                    stage[slot : slot + right - left] = 0
                    continue
                offsets[lines] = (
                    origin + plane * depth.step + line * height.step + channel * sizes.step
                )
                slots[lines] = slot
                lines += 1
    first, last = min(max(left, 0), right), max(min(right, width.length), left)
    if first < last:
        source, inside = array[first * width.step :], stage[first - left :]
        gather_lines(source, offsets[:lines], width.step, inside, slots, last - first)
    for start, stop in ((left, first), (last, right)):
        for position in range(start, stop):
            column = source_index(position, width.length, width.mode)
            for line in range(lines):
                value = simd.read(array, offsets[line] + column * width.step) if column >= 0 else 0
                simd.write(stage, slots[line] + position - left, value)


@compiled
def list_lines(
    sizes: Any, axes: np.ndarray, grid: np.ndarray, item: int, tables: np.ndarray
) -> tuple[int, int, int]:
    """List where an item's lines of outputs lie in the target and in a buffer.

    Return the number of lines, and the block's height and width.
    """
    simd.keep_small()
    block, group = divmod(item, sizes.groups)
    origin = group * sizes.filters * sizes.target_step
    for axis in range(len(axes)):
        origin += block_range(grid[axis], block)[0] * axes[axis].target_step
    (top, bottom), (left, right) = block_range(grid[2], block), block_range(grid[3], block)
    for row in range(bottom - top):
        for number in range(sizes.filters):
            line = row * sizes.filters + number
            tables[0][line] = origin + row * axes[2].target_step + number * sizes.target_step
            tables[1][line] = number * sizes.target_plane + row * sizes.pitch
    return (bottom - top) * sizes.filters, bottom - top, right - left


@cache
def correlating(filters: int) -> Callable[..., None]:
    """The forward pass and the input gradient, for so many filters at a time."""
    vectors = tile_width(filters)

    @compiled
    def filter_cells(
        stage: np.ndarray,
        cells: int,
        taps: np.ndarray,
        weights: np.ndarray,
        rows: np.ndarray,
        ones: np.ndarray,
        sums: np.ndarray,
    ) -> None:
        """The block is one long line here. What this computes over the halo is never used."""
        simd.keep_small()
        _, width = simd.shape_of(simd.zeros(stage, vectors, filters))
        weight_rows, sum_rows = rows[0], rows[1]
        for first in range(0, len(weight_rows), filters):
            for cell in range(0, cells, width):
                tile = simd.zeros(stage, vectors, filters)
                tile = simd.add_outer(tile, weights, weight_rows, first, len(taps), ones, 0)
                for tap in range(len(taps)):
                    start = cell + simd.read(taps, tap)
                    tile = simd.add_outer(tile, weights, weight_rows, first, tap, stage, start)
                simd.store_rows(tile, sums[cell:], sum_rows, first)

    def correlate(
        part: int,
        source: np.ndarray,
        target: np.ndarray,
        weights: np.ndarray,
        scratch: np.ndarray,
        scratch_tables: np.ndarray,
        tickets: np.ndarray,
        table: np.ndarray,
        axes: np.ndarray,
        grid: np.ndarray,
        taps: np.ndarray,
        rows: np.ndarray,
        ones: np.ndarray,
    ) -> None:
        """`weights` has a row for each filter: its taps, and then its bias."""
        simd.keep_small()
        sizes, tables, stage = table[0], scratch_tables[part], scratch[part]
        sums = stage[sizes.second :]
        stage[: sizes.second] = 0  # junk beyond a block's edge could make the arithmetic slow
        while True:
            item = take_job(tickets, part, sizes.items)
            if item < 0:
                return
            stage_lines(source, sizes, axes, grid, item, tables, stage)
            lines, height, width = list_lines(sizes, axes, grid, item, tables)
            own = weights[item % sizes.groups * sizes.filters * (len(taps) + 1) :]
            filter_cells(stage, (height - 1) * sizes.pitch + width, taps, own, rows, ones, sums)
            scatter_lines(target, tables[0][:lines], axes[3].target_step, sums, tables[1], width)

    return parallel(correlate, f"stencil_{filters}")


@compiled
def add_tap_sums(
    stage: np.ndarray,
    taps: np.ndarray,
    gradients: np.ndarray,
    shape: tuple[int, int],
    pitch: int,
    totals: np.ndarray,
) -> None:
    """Add to each tap's vector of totals its products with a block of gradients."""
    simd.keep_small()
    lanes, (height, _) = simd.lanes_of(stage), simd.shape_of(simd.zeros(stage, 1, ANY_HEIGHT))
    whole, rest = shape[1] // lanes * lanes, shape[1] % lanes
    for first in range(0, len(taps), height):
        tile = simd.zeros(stage, 1, ANY_HEIGHT)
        for start in range(0, shape[0] * pitch, pitch):
            for cell in range(start, start + whole, lanes):
                gradient = simd.load(stage, gradients, cell, lanes)
                tile = simd.add_products(tile, stage, taps, first, cell, gradient, lanes)
            if rest:  # zeros in the gradient alone would not keep out a NaN in the halo
                gradient = simd.load(stage, gradients, start + whole, rest)
                tile = simd.add_products(tile, stage, taps, first, start + whole, gradient, rest)
        simd.add_rows_to(tile, totals, first * lanes, lanes)


@parallel
def stencil_weights(
    part: int,
    x: np.ndarray,
    dy: np.ndarray,
    totals: np.ndarray,
    scratch: np.ndarray,
    scratch_tables: np.ndarray,
    table: np.ndarray,
    axes: np.ndarray,
    grid: np.ndarray,
    taps: np.ndarray,
) -> None:
    """Each part has a fixed share of the items, and totals for each filter."""
    simd.keep_small()
    sizes, tables, stage, parts = table[0], scratch_tables[part], scratch[part], len(scratch)
    gradients = stage[sizes.second :]
    for item in range(sizes.items * part // parts, sizes.items * (part + 1) // parts):
        stage_lines(x, sizes, axes, grid, item, tables, stage)
        lines, height, width = list_lines(sizes, axes, grid, item, tables)
        gather_lines(dy, tables[0][:lines], axes[3].target_step, gradients, tables[1], width)
        for number in range(sizes.filters):
            own = totals[part, item % sizes.groups * sizes.filters + number]
            plane = gradients[number * sizes.target_plane :]
            add_tap_sums(stage, taps, plane, (height, width), sizes.pitch, own)
