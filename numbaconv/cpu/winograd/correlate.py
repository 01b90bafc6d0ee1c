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
from numbaconv.cpu.gemm.transfer import scatter
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.threads import parallel
from numbaconv.cpu.winograd import guard
from numbaconv.cpu.winograd.blocks import list_outputs, list_tiles
from numbaconv.cpu.winograd.filters import CHUNK, DIRECT_DEPTH, gather_filters, transformers
from numbaconv.cpu.winograd.tiling import Scheme
from numbaconv.cpu.winograd.transforms import transforms_of

TABLES = 5
OFFSETS, SLOTS, CELL_SIZES, DIRECT_SOURCE, DIRECT_TARGET = range(TABLES)


@compiled
def multiply_directly(
    weight: np.ndarray,
    sizes: Any,
    taps: np.ndarray,
    panel: int,
    stage: np.ndarray,
    rows: tuple,
    bias: np.ndarray,
    c: np.ndarray,
) -> None:
    """The plain product, for the outputs of unsafe tiles. `rows` has their places on both sides."""
    simd.keep_small()
    chunk = stage[sizes.chunk :]
    for first in range(0, sizes.depth, CHUNK):
        count = gather_filters(weight, sizes, taps, panel, first, chunk) * sizes.taps
        depth, start = taps[DIRECT_DEPTH][first * sizes.taps :][:count], bias[:0] if first else bias
        multiply(sizes.vectors, stage, rows[0], depth, chunk, c, rows[1], start, stage[:0])


@cache
def kernel_for(scheme: Scheme) -> Callable[..., None]:
    (inputs, _, outputs, *_), (transform_filters, _) = transforms_of(scheme), transformers(scheme)
    (_, tall), (_, wide) = scheme
    height, width, points = scheme.height.cells, scheme.width.cells, scheme.points

    @compiled
    def transform_inputs(
        stage: np.ndarray,
        tables: np.ndarray,
        sizes: Any,
        tiles: np.ndarray,
        layers: np.ndarray,
        target: np.ndarray,
    ) -> tuple[int, int]:
        """Fill `target[slab, point, tile, layer, channel]`.

        Move the safe tiles to the front of the list. Return how many they are,
        and how many outputs the others have.
        """
        simd.keep_small()
        safe, direct, lanes = 0, 0, simd.lanes_of(stage)
        steps = sizes.source_row, sizes.source_column
        point_steps = width * sizes.input_step, sizes.input_step
        for number in range(len(tiles)):
            tile = tiles[number]
            places = tile.rows, tile.columns
            if not guard.is_safe(
                tables[CELL_SIZES], sizes, tile, layers, (height, width), (tall, wide), places
            ):
                direct = list_outputs(
                    tile, sizes, tables[DIRECT_SOURCE], tables[DIRECT_TARGET], direct
                )
                continue
            for layer in range(len(layers)):
                slot = safe * sizes.tile_pitch + layer * sizes.slab
                for first in range(0, sizes.channels, sizes.slab):
                    start = tile.source + layers[layer] + first
                    for channel in range(0, min(sizes.slab, sizes.channels - first), lanes):
                        patch = inputs(stage, start + channel, steps)
                        simd.store_patch(patch, target, slot + channel, point_steps)
                    slot += points * sizes.input_step
            tiles[safe].target = tile.target
            safe += 1
        return safe, direct

    @compiled
    def transform_products(
        products: np.ndarray,
        sizes: Any,
        tiles: np.ndarray,
        bias: np.ndarray,
        target: np.ndarray,
        epilogue: tuple,
    ) -> None:
        simd.keep_small()
        (addend, gate, rectifies), steps = epilogue, (sizes.target_row, sizes.target_column)
        point_steps = width * sizes.product_step, sizes.product_step
        for number in range(len(tiles)):
            for column in range(0, sizes.width, simd.lanes_of(products)):
                start = tiles[number].target + column
                patch = outputs(products, number * sizes.width + column, point_steps)
                patch = simd.add_patch(patch, bias, column, (0, 0))
                patch = simd.add_patch(patch, addend, start, steps) if len(addend) else patch
                patch = simd.rectify_patch(patch) if rectifies else patch
                patch = simd.mask_patch(patch, gate, start, steps) if len(gate) else patch
                simd.store_patch(patch, target, start, steps)

    @compiled
    def multiply_points(
        weight: np.ndarray,
        packed: np.ndarray,
        sizes: Any,
        tables: tuple,
        panel: int,
        tiles: int,
        stage: np.ndarray,
    ) -> None:
        """Fill `products[point, tile, column]` for one panel, a slab of channels at a time."""
        simd.keep_small()
        (taps, rows, depth), zeros = tables, packed[sizes.bias + sizes.panels * sizes.width :]
        a, products = stage[sizes.transformed :], stage[sizes.products :]
        for first in range(0, sizes.depth, len(depth)):
            last = min(first + len(depth), sizes.depth)
            if sizes.is_packed:
                b = packed[panel * points * sizes.filter_step :]
            else:
                b, chunk = stage[sizes.filters :], stage[sizes.chunk :]
                transform_filters(weight, sizes, taps, panel, (first, last), chunk, b)
            for point in range(points):
                multiply(
                    sizes.vectors,
                    a,
                    rows[0][:tiles],
                    depth[: last - first],
                    b[point * sizes.filter_step :],
                    products[point * sizes.product_step :],
                    rows[1][:tiles],
                    zeros[:0] if first else zeros,
                    a[sizes.input_step : 2 * sizes.input_step],
                )
                a = a[sizes.input_step :]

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
        stage, offsets, slots = scratch[part], tables[OFFSETS], tables[SLOTS]
        transformed, products, sums = (
            stage[sizes.transformed :],
            stage[sizes.products :],
            stage[sizes.sums :],
        )
        cell_sizes, in_place = tables[CELL_SIZES][: sizes.cells], target_view[0].in_place
        listed_block = -1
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
                    guard.measure_cells(stage, sizes.pitch, sizes.channels, cell_sizes)
                    listed = tiles[: list_tiles(grid, axes, pattern, block, tiles)]
                    safe, direct = transform_inputs(
                        stage, tables, sizes, listed, layers, transformed
                    )
                    written = list_cells(grid, target_view, block, offsets, slots)
                    if not in_place:  # drop the outputs beyond the edge
                        written = clear_padding(sums, offsets, slots, written, 0)

                _, column, columns = locate_panel(sizes, panel)
                bias, results = packed[sizes.bias + column :], target[column * sizes.target_step :]
                corner = column + offsets[0]
                c = simd.same_type_or(target[corner:], sums) if in_place else sums
                is_final = in_place and not direct
                early = (
                    (addend[corner:], gate[corner:], rectifies)
                    if is_final
                    else (addend[:0], gate[:0], False)
                )
                if safe:
                    multiply_points(weight, packed, sizes, (taps, rows, depth), panel, safe, stage)
                    transform_products(products, sizes, tiles[:safe], bias, c, early)
                if direct:
                    places = tables[DIRECT_SOURCE][:direct], tables[DIRECT_TARGET][:direct]
                    multiply_directly(weight, sizes, taps, panel, stage, places, bias, c)

                if sizes.target_step > 1:
                    scatter(results, offsets[:written], sizes.target_step, sums, slots, columns)
                elif not is_final:
                    c, at = (
                        (simd.same_type_or(results, sums), offsets) if in_place else (sums, slots)
                    )
                    epilogue = addend[column:], gate[column:], rectifies
                    finish(results, offsets[:written], c, at, columns, epilogue)

    return parallel(correlate, f"winograd_{scheme}")
