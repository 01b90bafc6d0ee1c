"""The kernel of the forward pass and of the input gradient.

For each block of tiles: transform the inputs; then for each panel, multiply them by the transformed
filters, one product for each point, and transform the products back into outputs.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.blocks import take_job
from numbaconv.cpu.epilogue import finish
from numbaconv.cpu.gemm.product import locate_panel, multiply
from numbaconv.cpu.gemm.tables import clear_padding, list_cells, stage_block
from numbaconv.cpu.gemm.transfer import gather, scatter
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.threads import parallel
from numbaconv.cpu.winograd import guard
from numbaconv.cpu.winograd.tiling import Scheme, list_tiles
from numbaconv.cpu.winograd.transforms import list_outputs, transforms_of

TABLES = 5
OFFSETS, SLOTS, CELL_SIZES, DIRECT_SOURCE, DIRECT_TARGET = range(TABLES)
WEIGHT_OFFSETS, WEIGHT_SLOTS, DIRECT_DEPTH = range(3)
CHUNK = 16  # so many rows of a panel's filters are gathered at a time


@compiled
def gather_filters(
    weight: np.ndarray, sizes: Any, taps: np.ndarray, panel: int, first: int, buffer: np.ndarray
) -> int:
    """Fill `buffer[row, tap, column]` with a chunk of a panel's rows; count them."""
    simd.keep_small()
    _, column, columns = locate_panel(sizes, panel)
    rows = min(CHUNK, sizes.depth - first)
    start, stop = first * sizes.taps, (first + rows) * sizes.taps
    offsets, slots = taps[WEIGHT_OFFSETS][start:stop], taps[WEIGHT_SLOTS][start:stop]
    gather(weight[column * sizes.column_step :], offsets, sizes.column_step, buffer, slots, columns)
    return rows


@cache
def kernels_for(scheme: Scheme) -> tuple[Callable[..., None], Callable[..., None]]:
    """The kernel that transforms all filters beforehand, and the one that correlates."""
    inputs, filters, outputs, *_ = transforms_of(scheme)
    (_, tall), (_, wide) = scheme
    height, width, points = scheme.height.cells, scheme.width.cells, scheme.points

    @compiled
    def transform_filters(
        weight: np.ndarray,
        sizes: Any,
        taps: np.ndarray,
        panel: int,
        rows: tuple[int, int],
        buffer: np.ndarray,
        target: np.ndarray,
    ) -> None:
        """Fill `target[point, row, column]` with a range of a panel's rows."""
        simd.keep_small()
        tap_steps = wide * sizes.width, sizes.width
        point_steps = width * sizes.filter_step, sizes.filter_step
        for first in range(rows[0], rows[1], CHUNK):
            for row in range(gather_filters(weight, sizes, taps, panel, first, buffer)):
                for column in range(0, sizes.width, simd.lanes_of(buffer)):
                    patch = filters(buffer, row * sizes.taps * sizes.width + column, tap_steps)
                    slot = (first - rows[0] + row) * sizes.width + column
                    simd.store_patch(patch, target, slot, point_steps)

    def pack(
        part: int,
        weight: np.ndarray,
        packed: np.ndarray,
        buffers: np.ndarray,
        table: np.ndarray,
        taps: np.ndarray,
    ) -> None:
        sizes, parts, chunks = table[0], len(buffers), (table[0].depth - 1) // CHUNK + 1
        for item in range(
            sizes.panels * chunks * part // parts, sizes.panels * chunks * (part + 1) // parts
        ):
            panel, first = item // chunks, item % chunks * CHUNK
            target = packed[panel * points * sizes.filter_step + first * sizes.width :]
            transform_filters(weight, sizes, taps, panel, (first, first + 1), buffers[part], target)

    @compiled
    def transform_inputs(
        stage: np.ndarray,
        tables: np.ndarray,
        sizes: Any,
        tiles: np.ndarray,
        layers: np.ndarray,
        target: np.ndarray,
    ) -> tuple[int, int]:
        """Fill `target[slab, point, tile, layer, channel]`, and move the safe tiles to the list's front.

        Return how many are safe, and how many outputs the others have.
        """
        simd.keep_small()
        safe = direct = 0
        cell_steps = sizes.cell_row, sizes.cell_column
        steps = sizes.source_row, sizes.source_column
        point_steps = width * sizes.input_step, sizes.input_step
        for number in range(len(tiles)):
            tile, is_safe = tiles[number], True
            for layer in layers:
                corner = tile.cell + (layer // sizes.pitch if layer else 0)
                filled = guard.filled_cells(
                    tables[CELL_SIZES], corner, (height, width), cell_steps, sizes.safe_exponent
                )
                is_safe &= filled != guard.UNSAFE
                is_safe &= guard.no_window_is_empty(filled, (tall, wide), (tile.rows, tile.columns))
            if not is_safe:
                direct = list_outputs(
                    tile, sizes, tables[DIRECT_SOURCE], tables[DIRECT_TARGET], direct
                )
                continue
            for layer in range(len(layers)):
                slot = safe * sizes.tile_pitch + layer * sizes.slab
                for first in range(0, sizes.channels, sizes.slab):
                    start = tile.source + layers[layer] + first
                    for channel in range(
                        0, min(sizes.slab, sizes.channels - first), simd.lanes_of(stage)
                    ):
                        patch = inputs(stage, start + channel, steps)
                        simd.store_patch(patch, target, slot + channel, point_steps)
                    slot += points * sizes.input_step
            tiles[safe].target = tile.target
            safe += 1
        return safe, direct

    @compiled
    def transform_products(
        products: np.ndarray, sizes: Any, tiles: np.ndarray, bias: np.ndarray, target: np.ndarray
    ) -> None:
        simd.keep_small()
        point_steps = width * sizes.product_step, sizes.product_step
        steps = sizes.target_row, sizes.target_column
        for number in range(len(tiles)):
            for column in range(0, sizes.width, simd.lanes_of(products)):
                patch = outputs(products, number * sizes.width + column, point_steps)
                patch = simd.add_patch(patch, bias, column, (0, 0))
                simd.store_patch(patch, target, tiles[number].target + column, steps)

    def correlate(
        part: int,
        source: np.ndarray,
        weight: np.ndarray,
        target: np.ndarray,
        packed: np.ndarray,
        addend: np.ndarray,
        gate: np.ndarray,
        rectifies: bool,
        scratch: np.ndarray,
        scratch_tables: np.ndarray,
        scratch_tiles: np.ndarray,
        tickets: np.ndarray,
        table: np.ndarray,
        bounds: np.ndarray,
        grid: np.ndarray,
        source_view: np.ndarray,
        target_view: np.ndarray,
        axes: np.ndarray,
        pattern: np.ndarray,
        layers: np.ndarray,
        taps: np.ndarray,
        rows: np.ndarray,
        depth: np.ndarray,
    ) -> None:
        """Take runs of items until none is left. An item is one panel over one block of tiles.

        `packed` holds the transformed filters, unless each item makes its own; then the bias, and
        a panel's width of zeros.
        """
        simd.keep_small()
        sizes, tables, tiles = table[0], scratch_tables[part], scratch_tiles[part]
        stage = scratch[part]
        transformed, products = stage[sizes.transformed :], stage[sizes.products :]
        sums, chunk, own_filters = stage[sizes.sums :], stage[sizes.chunk :], stage[sizes.filters :]
        offsets, slots = tables[OFFSETS], tables[SLOTS]
        zeros = packed[sizes.bias + sizes.panels * sizes.width :]
        listed_block, in_place = -1, target_view[0].in_place
        safe = direct = written = 0

        while True:
            run = take_job(tickets, part, len(bounds) - 1)
            if run < 0:
                return
            for item in range(bounds[run], bounds[run + 1]):
                block, panel = item // sizes.panels, item % sizes.panels
                if block != listed_block:
                    listed_block = block
                    stage_block(source, grid, source_view, block, offsets, slots, stage)
                    guard.measure_cells(
                        stage, sizes.pitch, sizes.channels, tables[CELL_SIZES][: sizes.cells]
                    )
                    listed = tiles[: list_tiles(grid, axes, pattern, block, tiles)]
                    safe, direct = transform_inputs(
                        stage, tables, sizes, listed, layers, transformed
                    )
                    written = list_cells(grid, target_view, block, offsets, slots)
                    written = (
                        written if in_place else clear_padding(sums, offsets, slots, written, 0)
                    )

                _, column, columns = locate_panel(sizes, panel)
                for first in range(0, sizes.depth if safe else 0, len(depth)):
                    last = min(first + len(depth), sizes.depth)
                    slab = transformed[first // len(depth) * points * sizes.input_step :]
                    if sizes.bias:
                        b = packed[panel * points * sizes.filter_step :]
                    else:
                        b = own_filters
                        transform_filters(weight, sizes, taps, panel, (first, last), chunk, b)
                    for point in range(points):
                        multiply(
                            sizes.vectors,
                            slab[point * sizes.input_step :],
                            rows[0][:safe],
                            depth[: last - first],
                            b[point * sizes.filter_step :],
                            products[point * sizes.product_step :],
                            rows[1][:safe],
                            zeros[:0] if first else zeros,
                            slab[(point + 1) * sizes.input_step :][: sizes.input_step],
                        )
                bias = packed[sizes.bias + column :]
                results = target[column * sizes.target_step :]
                c = simd.same_type_or(results[offsets[0] :], sums) if in_place else sums
                transform_products(products, sizes, tiles[:safe], bias, c)

                for first in range(0, sizes.depth if direct else 0, CHUNK):
                    count = gather_filters(weight, sizes, taps, panel, first, chunk) * sizes.taps
                    multiply(
                        sizes.vectors,
                        stage,
                        tables[DIRECT_SOURCE][:direct],
                        taps[DIRECT_DEPTH][first * sizes.taps :][:count],
                        chunk,
                        c,
                        tables[DIRECT_TARGET][:direct],
                        bias[:0] if first else bias,
                        stage[:0],
                    )

                epilogue = addend[column:], gate[column:], rectifies
                if in_place:
                    if rectifies or len(addend) or len(gate):
                        stored = simd.same_type_or(results, sums)
                        finish(results, offsets[:written], stored, offsets, columns, epilogue)
                elif sizes.target_step == 1:
                    finish(results, offsets[:written], sums, slots, columns, epilogue)
                else:
                    scatter(results, offsets[:written], sizes.target_step, sums, slots, columns)

    return parallel(pack, f"winograd_pack_{scheme}"), parallel(correlate, f"winograd_{scheme}")
