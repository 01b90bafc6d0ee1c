"""The kernel of the forward pass and of the input gradient.

For each block of tiles: transform the inputs; then for each panel, multiply them by the transformed
filters, one product for each point, and transform the products back into outputs. Those
that `guard` doubts are computed again by the definition.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.blocks import take_job
from numbaconv.cpu.epilogue import finish, finished
from numbaconv.cpu.gemm.product import locate_panel, multiply
from numbaconv.cpu.gemm.tables import clear_padding, list_cells, stage_block
from numbaconv.cpu.gemm.transfer import scatter
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.threads import parallel
from numbaconv.cpu.winograd import alarms, guard
from numbaconv.cpu.winograd.blocks import list_tiles, locate_block, locate_output
from numbaconv.cpu.winograd.filters import (
    CHUNK,
    DIRECT_DEPTH,
    DIRECT_WEIGHTS,
    gather_filters,
    transformers,
)
from numbaconv.cpu.winograd.tiling import Scheme
from numbaconv.cpu.winograd.transforms import transforms_of

TABLES = 4
OFFSETS, SLOTS, DIRECT_SOURCE, DIRECT_TARGET = range(TABLES)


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
    """The plain product. `rows` has the outputs' windows in the stage, and their places in `c`."""
    simd.keep_small()
    chunk = stage[sizes.chunk :]
    for first in range(0, sizes.depth, CHUNK):
        count = gather_filters(weight, sizes, taps, panel, first, chunk) * sizes.taps
        depth, start = taps[DIRECT_DEPTH][first * sizes.taps :][:count], bias[:0] if first else bias
        multiply(sizes.vectors, stage, rows[0], depth, chunk, c, rows[1], start, stage[:0])


@cache
def kernel_for(scheme: Scheme) -> Callable[..., None]:
    (inputs, _, outputs, *_), (transform_filters, _) = transforms_of(scheme), transformers(scheme)
    width, points, planes = scheme.width.cells, scheme.points, scheme.planes
    tile_width = scheme.width.outputs

    @compiled
    def transform_inputs(
        stage: np.ndarray, sizes: Any, tiles: np.ndarray, layers: np.ndarray, target: np.ndarray
    ) -> None:
        """Fill `target[slab, plane, tile, layer, channel]`."""
        simd.keep_small()
        lanes, steps = simd.lanes_of(stage), (sizes.source_row, sizes.source_column)
        point_steps = width * sizes.input_step, sizes.input_step
        for number in range(len(tiles)):
            for layer in range(len(layers)):
                slot = number * sizes.tile_pitch + layer * sizes.slab
                for first in range(0, sizes.channels, sizes.slab):
                    for channel in range(0, min(sizes.slab, sizes.channels - first), lanes):
                        start = tiles[number].source + layers[layer] + first + channel
                        energy = guard.scaled(
                            inputs((stage, start, steps), (target, slot + channel, point_steps)),
                            sizes,
                        )
                        simd.store(energy, target, slot + channel + points * point_steps[1], lanes)
                    slot += planes * sizes.input_step

    @compiled
    def transform_products(
        stage: np.ndarray,
        sizes: Any,
        tiles: np.ndarray,
        filters: tuple,
        columns: int,
        target: np.ndarray,
        epilogue: tuple,
        doubted: tuple,
    ) -> int:
        """Store one panel's outputs. List in `doubted` those left to the plain product; count them.

        `filters` is the panel's weights, the table of their taps, and its bias.
        """
        simd.keep_small()
        (weight, taps, bias), lanes = filters, simd.lanes_of(stage)
        products, results, estimates = (
            stage[sizes.products :],
            stage[sizes.results :],
            stage[sizes.estimates :],
        )
        point_steps = width * sizes.product_step, sizes.product_step
        steps, row_steps = (
            (sizes.target_row, sizes.target_column),
            (tile_width * sizes.width, sizes.width),
        )
        other = epilogue[0] if len(epilogue[0]) else epilogue[1]
        panel_width, count, dots = sizes.width, 0, guard.MOST_DOTS
        for number in range(len(tiles)):
            for column in range(0, panel_width, lanes):
                start = number * panel_width + column
                peak = outputs((products, start, point_steps), (results, column, row_steps))
                energy = simd.load(stage, products, start + points * point_steps[1], lanes)
                simd.store(guard.estimate_noise(energy, peak, sizes), estimates, column, lanes)
            noise, tile = guard.summarise(estimates, columns), tiles[number]
            corner = tile.target
            ahead = tiles[min(number + 1, len(tiles) - 1)].target - corner
            for row in range(tile.rows):
                for column in range(tile.columns):
                    pixel = row * row_steps[0] + column * row_steps[1]
                    place = corner + row * steps[0] + column * steps[1]
                    doubts, just_signs = guard.doubts(results, pixel, estimates, noise)
                    if simd.unlikely(doubts != 0):
                        window, _ = locate_output(tile, sizes, row, column)
                        if dots and simd.count_bits(doubts) == 1 and not noise.non_finite:
                            lane = simd.lowest_bit(doubts)
                            a = stage[window:], taps[DIRECT_DEPTH]
                            b = weight[lane * sizes.column_step :], taps[DIRECT_WEIGHTS]
                            total = guard.dot(a, b, just_signs)
                            if not np.isnan(total):
                                results[pixel + lane], dots = total, dots - 1
                        else:
                            doubted[0][count], doubted[1][count] = window, place
                            count += 1
                    for lane in range(0, panel_width, lanes):
                        simd.prefetch(target, place + ahead + lane)
                        if len(other):
                            simd.prefetch(other, place + ahead + lane)
                        vector = simd.load(stage, results, pixel + lane, lanes)
                        vector += simd.load(stage, bias, lane, lanes)
                        vector = finished(vector, epilogue, place + lane, lanes)
                        simd.store(vector, target, place + lane, lanes)
        return count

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
        """Fill `products[plane, tile, column]` for one panel, a slab of channels at a time."""
        simd.keep_small()
        (taps, rows, depth), zeros = tables, packed[sizes.bias + sizes.panels * sizes.width :]
        a, products = stage[sizes.transformed :], stage[sizes.products :]
        for first in range(0, sizes.depth, len(depth)):
            last = min(first + len(depth), sizes.depth)
            if sizes.is_packed:
                b = packed[panel * planes * sizes.filter_step :]
            else:
                b, chunk = stage[sizes.filters :], stage[sizes.chunk :]
                transform_filters(weight, sizes, taps, panel, (first, last), chunk, b)
            for plane in range(planes):
                for start in range(0, last - first, guard.LONGEST_SUM):
                    multiply(
                        sizes.vectors,
                        a,
                        rows[0][:tiles],
                        depth[start : min(start + guard.LONGEST_SUM, last - first)],
                        b[plane * sizes.filter_step + start * sizes.width :],
                        products[plane * sizes.product_step :],
                        rows[1][:tiles],
                        zeros[:0] if first or start else zeros,
                        a[sizes.input_step : (1 if start else 2) * sizes.input_step],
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
        alarm_counts: np.ndarray,
        pilots: np.ndarray,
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
        sums, in_place = stage[sizes.sums :], target_view[0].in_place
        doubted = tables[DIRECT_SOURCE], tables[DIRECT_TARGET]
        listed_block, listed, corner, written = -1, tiles, 0, 0

        while True:
            run = take_job(tickets, part, len(bounds) - 1)
            if run < 0:
                return
            for item in range(bounds[run], bounds[run + 1]):
                block, panel = item // sizes.panels, item % sizes.panels
                if block != listed_block:
                    listed_block = block
                    stage_block(source, grid, source_view, block, offsets, slots, stage)
                    listed = tiles[: list_tiles(grid, axes, pattern, block, tiles)]
                    transform_inputs(stage, sizes, listed, layers, stage[sizes.transformed :])
                    corner, written = locate_block(grid, axes, target_view, block)
                    if not in_place:  # list the outputs, less those beyond the edge
                        listed_outputs = list_cells(grid, target_view, block, offsets, slots)
                        clear_padding(sums, offsets, slots, listed_outputs, 0)

                _, column, columns = locate_panel(sizes, panel)
                bias, results = packed[sizes.bias + column :], target[column * sizes.target_step :]
                filters = weight[column * sizes.column_step :], taps, bias
                if in_place:
                    c = simd.same_type_or(target[corner + column :], sums)
                    epilogue = addend[corner + column :], gate[corner + column :], rectifies
                else:
                    c, epilogue = sums, (addend[:0], gate[:0], False)
                multiply_points(
                    weight, packed, sizes, (taps, rows, depth), panel, len(listed), stage
                )
                count = transform_products(
                    stage, sizes, listed, filters, columns, c, epilogue, doubted
                )
                if alarms.report(alarm_counts, pilots, item, count, written):
                    return
                if count:
                    windows, places = doubted[0][:count], doubted[1][:count]
                    multiply_directly(weight, sizes, taps, panel, stage, (windows, places), bias, c)
                    finish(c, places, c, places, sizes.width, epilogue)

                if sizes.target_step > 1:
                    scatter(results, offsets[:written], sizes.target_step, sums, slots, columns)
                elif not in_place:
                    epilogue = addend[column:], gate[column:], rectifies
                    finish(results, offsets[:written], sums, slots, columns, epilogue)

    return parallel(correlate, f"winograd_{scheme}")
