"""The kernel of the forward pass and of the input gradient.

For each block of tiles: transform the inputs; then for each panel, multiply them by the transformed
filters, one product for each point, and transform the products back into outputs. Those
that `guard` doubts are computed again by the definition.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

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

TABLES = 5
OFFSETS, SLOTS, DOUBTS, DIRECT_SOURCE, DIRECT_TARGET = range(TABLES)
MOST_DOUBTS = 8  # in a pixel. With more, it is left to the plain product at once.
SPARE_SUMS = 8  # an item may take so many whole, one by one. With more, gathering its panel pays.


class Panel(NamedTuple):
    """What the outputs of one panel are made from, by the definition."""

    weight: np.ndarray  # from its first filter on
    taps: np.ndarray  # see `tap_tables`
    bias: np.ndarray
    columns: int  # those that exist


class Progress(NamedTuple):
    """How the doubts of one block and panel have been dealt with so far."""

    pixels_left: int  # to the plain product, and listed in the tables
    spare_terms: int  # for `guard.examine`
    culprits: int  # the set of the columns with spoiled results that their rows did not give away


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
    # With two outputs along an axis, neither has a term from outside its own window.
    mixes = max(form.outputs for form in scheme) > 2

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
    def mend_tile(
        stage: np.ndarray,
        sizes: Any,
        tables: np.ndarray,
        tile: np.record,
        panel: Panel,
        suspects: int,
        progress: Progress,
    ) -> Progress:
        """Mend a tile's doubted results, or list their pixels as left to the plain product."""
        simd.keep_small()
        results, estimates = stage[sizes.results :], stage[sizes.estimates :]
        (left, spare, culprits), row_doubts = progress, tables[DOUBTS]
        for row in range(tile.rows):
            for column in range(tile.columns):
                pixel = row * tile_width + column
                doubts, suspected = simd.read(row_doubts, pixel), 0
                if suspects:
                    weak = guard.find_weak(results, pixel * sizes.width, estimates, panel.columns)
                    suspected = weak & suspects & ~doubts
                doubts |= suspected
                window, place = locate_output(tile, sizes, row, column)
                while doubts and simd.count_bits(doubts) <= MOST_DOUBTS:
                    lane = simd.lowest_bit(doubts)
                    a = stage[window:], panel.taps[DIRECT_DEPTH]
                    b = panel.weight[lane * sizes.column_step :], panel.taps[DIRECT_WEIGHTS]
                    verdict, total, spare = guard.examine(a, b, estimates[lane], spare)
                    if verdict == guard.UNDECIDED:
                        break
                    if verdict == guard.COMPUTED:
                        results[pixel * sizes.width + lane] = total
                        culprits |= suspected & 1 << lane
                    doubts &= doubts - 1
                if doubts:
                    tables[DIRECT_SOURCE, left], tables[DIRECT_TARGET, left] = window, place
                    left, culprits = left + 1, culprits | suspected & doubts
        return Progress(left, spare, culprits)

    @compiled
    def transform_products(
        stage: np.ndarray,
        sizes: Any,
        tables: np.ndarray,
        tiles: np.ndarray,
        panel: Panel,
        target: np.ndarray,
        epilogue: tuple,
        suspects: int,
    ) -> Progress:
        """Store one panel's outputs, guarded. `suspects` is a set of columns."""
        simd.keep_small()
        products, results = stage[sizes.products :], stage[sizes.results :]
        estimates, lanes, panel_width = stage[sizes.estimates :], simd.lanes_of(stage), sizes.width
        point_steps = width * sizes.product_step, sizes.product_step
        result_steps = tile_width * panel_width, panel_width
        row_step, column_step = sizes.target_row, sizes.target_column
        other = epilogue[0] if len(epilogue[0]) else epilogue[1]
        progress = Progress(0, SPARE_SUMS * panel.taps.shape[1], 0)
        row_doubts = tables[DOUBTS]
        for number in range(len(tiles)):
            for column in range(0, panel_width, lanes):
                start = number * panel_width + column
                peak = outputs((products, start, point_steps), (results, column, result_steps))
                energy = simd.load(stage, products, start + points * point_steps[1], lanes)
                simd.store(guard.estimate_noise(energy, peak, sizes), estimates, column, lanes)

            tile, noise = tiles[number], guard.summarise(estimates, panel.columns)
            counts, doubted = (0, 0, 0), 0
            for row in range(tile.rows):
                for pixel in range(row * tile_width, row * tile_width + tile.columns):
                    doubts, faint = guard.judge(results, pixel * panel_width, estimates, noise)
                    simd.write(row_doubts, pixel, doubts)
                    counts, doubted = guard.tally(counts, faint), doubted | doubts
            # Of fewer outputs, an outlier misses fewer: one of four, or two of eight.
            once, twice, thrice = counts
            outputs_here = tile.rows * tile.columns
            own = once if outputs_here <= 6 else twice if outputs_here <= 9 else thrice
            own = suspects | own if mixes else 0
            if simd.unlikely(doubted | own != 0):
                progress = mend_tile(stage, sizes, tables, tile, panel, own, progress)

            corner = tile.target
            ahead = tiles[min(number + 1, len(tiles) - 1)].target - corner
            for row in range(tile.rows):
                for column in range(tile.columns):
                    pixel = row * result_steps[0] + column * result_steps[1]
                    place = corner + row * row_step + column * column_step
                    for lane in range(0, panel_width, lanes):
                        simd.prefetch(target, place + ahead + lane)
                        if len(other):
                            simd.prefetch(other, place + ahead + lane)
                        vector = simd.load(stage, results, pixel + lane, lanes)
                        vector += simd.load(stage, panel.bias, lane, lanes)
                        vector = finished(vector, epilogue, place + lane, lanes)
                        simd.store(vector, target, place + lane, lanes)
        return progress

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
        relu: bool,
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
                filters = Panel(weight[column * sizes.column_step :], taps, bias, columns)
                if in_place:
                    c = simd.same_type_or(target[corner + column :], sums)
                    epilogue = addend[corner + column :], gate[corner + column :], relu
                else:
                    c, epilogue = sums, (addend[:0], gate[:0], False)
                multiply_points(
                    weight, packed, sizes, (taps, rows, depth), panel, len(listed), stage
                )
                arguments = stage, sizes, tables, listed, filters, c, epilogue
                count, _, culprits = transform_products(*arguments, np.int64(0))
                if culprits:  # their other tiles may hide just one or two
                    count, _, _ = transform_products(*arguments, culprits)
                if alarms.report(alarm_counts, pilots, item, count, written):
                    return
                if count:
                    windows, places = tables[DIRECT_SOURCE][:count], tables[DIRECT_TARGET][:count]
                    multiply_directly(weight, sizes, taps, panel, stage, (windows, places), bias, c)
                    finish(c, places, c, places, sizes.width, epilogue)

                if sizes.target_step > 1:
                    scatter(results, offsets[:written], sizes.target_step, sums, slots, columns)
                elif not in_place:
                    epilogue = addend[column:], gate[column:], relu
                    finish(results, offsets[:written], sums, slots, columns, epilogue)

    return parallel(correlate, f"winograd_{scheme}")
