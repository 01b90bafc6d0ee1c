"""The weight gradient: the same products, with the tiles as their depth.

For each block of tiles, the inputs and the output gradients are transformed and multiplied, a chunk
of channels at a time. The result is transformed back at once and added to the taps' sums, which are
laid out, sliced and added up as those of `gemm` are. Where `guard` doubts a sum, the block's share
of it is computed again by the definition.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.blocks import take_job
from numbaconv.cpu.channel_sum import add_columns
from numbaconv.cpu.gemm.product import locate_panel, multiply
from numbaconv.cpu.gemm.tables import clear_padding, list_cells, stage_block
from numbaconv.cpu.gemm.transfer import gather
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.threads import parallel
from numbaconv.cpu.winograd import alarms, guard
from numbaconv.cpu.winograd.blocks import list_tiles, locate_output
from numbaconv.cpu.winograd.support import Row, Terms, add_terms, store_trusted
from numbaconv.cpu.winograd.tiling import Scheme
from numbaconv.cpu.winograd.transforms import transforms_of

TABLES = 9
OFFSETS, SLOTS, DOUBTS, FAINT, WINDOWS, OUTPUTS, IS_NOTED, DIRECT_TAPS, DIRECT_SUMS = range(TABLES)
CHUNK = 32  # channels
SUMS_AHEAD = 4  # channels to prefetch


class Sums(NamedTuple):
    """One panel's partial sums, `values[row, column]`. A row is a layer, a tap and a channel."""

    values: np.ndarray
    columns: int  # those that exist
    is_empty: bool  # whether this block is their first
    taps: np.ndarray  # each row's offset from a window


class Progress(NamedTuple):
    """How the doubts of one block and panel have been dealt with so far."""

    rows_left: int  # to the plain product, and listed in the tables
    culprits: int  # the set of the columns with spoiled sums that their rows did not give away
    spare_terms: int  # for `guard.examine`
    terms_allowed: int  # in sparse dot products; then it is quicker to leave whole rows


@compiled
def list_outputs(tiles: np.ndarray, sizes: Any, tables: np.ndarray) -> int:
    """List the windows and the gradients of a block's outputs, for plain products; count them."""
    simd.keep_small()
    windows, outputs, count = tables[WINDOWS], tables[OUTPUTS], 0
    for tile in tiles:
        for row in range(tile.rows):
            for column in range(tile.columns):
                windows[count], outputs[count] = locate_output(tile, sizes, row, column)
                count += 1
    return count


@cache
def kernel_for(scheme: Scheme) -> Callable[..., None]:
    inputs, _, _, output_gradients, filter_gradients = transforms_of(scheme)
    width, points, planes = scheme.width.cells, scheme.points, scheme.planes
    wide, tile_taps = scheme.width.taps, scheme.taps
    corners = sum(1 << tap for tap in {0, wide - 1, tile_taps - wide, tile_taps - 1})

    @compiled
    def transform_inputs(
        stage: np.ndarray, sizes: Any, tiles: np.ndarray, layers: np.ndarray, target: np.ndarray
    ) -> None:
        """Fill `target[layer, chunk, plane, tile, channel]`."""
        simd.keep_small()
        lanes, steps = simd.lanes_of(stage), (sizes.source_row, sizes.source_column)
        point_steps = width * sizes.input_step, sizes.input_step
        for layer in range(len(layers)):
            for first in range(0, sizes.channels, CHUNK):
                chunk = target[
                    (layer * sizes.chunks + first // CHUNK) * planes * sizes.input_step :
                ]
                for number in range(len(tiles)):
                    for channel in range(0, min(CHUNK, sizes.channels - first), lanes):
                        start = tiles[number].source + layers[layer] + first + channel
                        slot = number * CHUNK + channel
                        energy = guard.scaled(
                            inputs((stage, start, steps), (chunk, slot, point_steps)), sizes
                        )
                        simd.store(energy, chunk, slot + points * sizes.input_step, lanes)

    @compiled
    def transform_gradients(
        stage: np.ndarray, sizes: Any, tiles: np.ndarray, target: np.ndarray
    ) -> None:
        """Fill `target[plane, tile, column]`."""
        simd.keep_small()
        lanes, steps = simd.lanes_of(stage), (sizes.target_row, sizes.target_column)
        point_steps = width * sizes.gradient_step, sizes.gradient_step
        for number in range(len(tiles)):
            for column in range(0, sizes.width, lanes):
                start, slot = tiles[number].target + column, number * sizes.width + column
                energy = guard.scaled(
                    output_gradients((stage, start, steps), (target, slot, point_steps)), sizes
                )
                simd.store(energy, target, slot + points * sizes.gradient_step, lanes)

    @compiled
    def multiply_points(a: np.ndarray, stage: np.ndarray, sizes: Any, indices: tuple) -> None:
        """Fill `products[plane, channel, column]` for one chunk of channels and one panel."""
        simd.keep_small()
        depth, a_rows, c_rows, zeros = indices
        for plane in range(planes):
            multiply(
                sizes.vectors,
                a[plane * sizes.input_step :],
                a_rows,
                depth,
                stage[sizes.gradients + plane * sizes.gradient_step :],
                stage[sizes.products + plane * sizes.product_step :],
                c_rows,
                zeros,
                a[(plane + 1) * sizes.input_step :][: sizes.input_step],
            )

    @compiled
    def add_products(
        stage: np.ndarray,
        sizes: Any,
        tables: np.ndarray,
        terms: Terms,
        sums: Sums,
        layer: int,
        chunk: tuple[int, int],
        progress: Progress,
    ) -> Progress:
        """Transform the products of a chunk, a range of channels, and add them to the sums."""
        simd.keep_small()
        products, results = stage[sizes.products :], stage[sizes.results :]
        estimates, values = stage[sizes.estimates :], sums.values
        lanes, panel_width, channels = simd.lanes_of(stage), sizes.width, sizes.channels
        point_steps = width * sizes.product_step, sizes.product_step
        rows_left, culprits, spare_terms, terms_allowed = progress
        row_doubts, row_faint = tables[DOUBTS], tables[FAINT]
        for channel in range(*chunk):
            first_row = layer * tile_taps * channels + channel
            for column in range(0, panel_width, lanes):
                start = (channel - chunk[0]) * panel_width + column
                peak = filter_gradients(
                    (products, start, point_steps),
                    (results, column, (wide * panel_width, panel_width)),
                )
                energy = simd.load(stage, products, start + points * point_steps[1], lanes)
                simd.store(guard.estimate_noise(energy, peak, sizes), estimates, column, lanes)
            noise, counts = guard.summarise(estimates, sums.columns), (0, 0, 0)
            for tap in range(tile_taps):
                row = first_row + tap * channels
                new, old = tap * panel_width, row * panel_width
                for column in range(0, panel_width, lanes):
                    simd.prefetch(values, old + SUMS_AHEAD * panel_width + column)
                    if not sums.is_empty:
                        simd.add_to(
                            simd.load(stage, values, old + column, lanes),
                            results,
                            new + column,
                            lanes,
                        )
                doubts, faint = guard.judge(results, new, estimates, noise)
                # An outlier in dy spoils the same tap in one channel after another.
                simd.write(row_doubts, tap, doubts | faint & simd.read(row_faint, tap))
                simd.write(row_faint, tap, faint)
                counts = guard.tally(counts, faint)

            for tap in range(tile_taps):
                row = first_row + tap * channels
                new, old = tap * panel_width, row * panel_width
                doubts, suspected = simd.read(row_doubts, tap), 0
                # The taps that miss an outlier on a border include a corner: try those just once.
                is_trial = first_row == 0 and corners >> tap & 1 == 1
                suspects = -1 if is_trial else culprits | counts[2]
                if simd.unlikely(suspects != 0):
                    weak = guard.find_weak(results, new, estimates, sums.columns)
                    suspected = weak & suspects & ~doubts
                doubts |= suspected
                while doubts and not simd.read(
                    terms.is_noted, 0
                ):  # or the operands have proved sparse
                    column = simd.lowest_bit(doubts)
                    a = terms.x[simd.read(sums.taps, row) :], terms.windows
                    b, own_noise = (terms.dy[column:], terms.outputs), simd.read(estimates, column)
                    verdict, share, spare_terms = guard.examine(a, b, own_noise, spare_terms)
                    if verdict != guard.TRUSTED:
                        culprits |= suspected & 1 << column
                    if verdict == guard.UNDECIDED:
                        break
                    if verdict == guard.COMPUTED:
                        results[new + column] = share + (
                            0 if sums.is_empty else values[old + column]
                        )
                    doubts &= doubts - 1
                if not simd.unlikely(doubts != 0):
                    for column in range(0, panel_width, lanes):
                        simd.copy_vector(stage, results, new + column, values, old + column, lanes)
                elif terms_allowed > 0 and not noise.non_finite:
                    own = Row(values[old:][:panel_width], results[new:], estimates)
                    store_trusted(own, doubts, sums.is_empty)
                    support = panel_width + (layer * tile_taps + tap) * sizes.padded + channel
                    terms_allowed -= add_terms(terms, support, sums.taps[row], doubts, own)
                else:
                    tables[DIRECT_TAPS, rows_left] = sums.taps[row]
                    tables[DIRECT_SUMS, rows_left] = old
                    rows_left += 1
        return Progress(rows_left, culprits, spare_terms, terms_allowed)

    def sum_slices(
        part: int,
        x: np.ndarray,
        dy: np.ndarray,
        bias_sums: np.ndarray,
        partial_sums: np.ndarray,
        scratch: np.ndarray,
        scratch_tables: np.ndarray,
        scratch_tiles: np.ndarray,
        tickets: np.ndarray,
        supports: np.ndarray,
        alarm_counts: np.ndarray,
        pilots: np.ndarray,
        table: np.ndarray,
        jobs: np.ndarray,
        grid: np.ndarray,
        x_view: np.ndarray,
        dy_view: np.ndarray,
        axes: np.ndarray,
        pattern: np.ndarray,
        layers: np.ndarray,
        taps: np.ndarray,
        panel_rows: np.ndarray,
        chunk_rows: np.ndarray,
        depth: np.ndarray,
        zeros: np.ndarray,
    ) -> None:
        """Take jobs until none is left. A job is some panels of one slice's partial sums."""
        simd.keep_small()
        sizes, tables, stage = table[0], scratch_tables[part], scratch[part]
        dy_stage, gradients = stage[sizes.dy_stage :], stage[sizes.gradients :]
        offsets, slots = tables[OFFSETS], tables[SLOTS]
        panel_size = len(taps) * sizes.width

        while True:
            number = take_job(tickets, part, len(jobs))
            if number < 0:
                return
            job = jobs[number]
            for block in range(job.first_block, job.last_block):
                stage_block(x, grid, x_view, block, offsets, slots, stage)
                tiles = scratch_tiles[part]
                tiles = tiles[: list_tiles(grid, axes, pattern, block, tiles)]
                transform_inputs(stage, sizes, tiles, layers, stage[sizes.transformed :])
                count = list_outputs(tiles, sizes, tables)
                windows, outputs = tables[WINDOWS][:count], tables[OUTPUTS][:count]
                is_noted = tables[IS_NOTED][: supports.shape[1] // simd.lanes_of(stage)]
                is_noted[:] = False
                terms = Terms(stage, windows, dy_stage, outputs, supports[part], is_noted)

                for panel in range(job.first_panel, job.last_panel):
                    _, column, columns = locate_panel(sizes, panel)
                    own_dy, own_bias = (
                        dy[column * sizes.target_step :],
                        slice(column, column + columns),
                    )
                    cells = list_cells(grid, dy_view, block, offsets, slots)
                    cells = clear_padding(dy_stage, offsets, slots, cells, columns)
                    gather(own_dy, offsets[:cells], sizes.target_step, dy_stage, slots, columns)
                    if len(bias_sums):
                        add_columns(bias_sums[job.slice][own_bias], dy_stage, slots[:cells])
                    transform_gradients(dy_stage, sizes, tiles, gradients)

                    values = partial_sums[(job.slice * sizes.panels + panel) * panel_size :]
                    sums = Sums(values, columns, block == job.first_block, taps)
                    a, progress = (
                        stage[sizes.transformed :],
                        Progress(0, 0, 4 * len(windows), sizes.terms_allowed),
                    )
                    is_noted[0] = False
                    tables[FAINT, :tile_taps] = 0
                    for layer in range(len(layers)):
                        for first in range(0, sizes.channels, CHUNK):
                            rows = min(CHUNK, sizes.channels - first)
                            a_rows, c_rows = chunk_rows[:rows], panel_rows[:rows]
                            multiply_points(
                                a, stage, sizes, (depth[: len(tiles)], a_rows, c_rows, zeros)
                            )
                            chunk = first, first + rows
                            progress = add_products(
                                stage, sizes, tables, terms, sums, layer, chunk, progress
                            )
                            a = a[planes * sizes.input_step :]

                    left = progress.rows_left
                    item = number if sums.is_empty and panel == job.first_panel else -1
                    if alarms.report(alarm_counts, pilots, item, left, len(taps)):
                        return
                    if left:
                        gather(dy_stage, outputs, 1, gradients, panel_rows, sizes.width)
                        a_rows, c_rows = tables[DIRECT_TAPS][:left], tables[DIRECT_SUMS][:left]
                        none = zeros[:0]
                        start = zeros if sums.is_empty else none
                        multiply(
                            sizes.vectors,
                            stage,
                            a_rows,
                            windows,
                            gradients,
                            values,
                            c_rows,
                            start,
                            none,
                        )

    return parallel(sum_slices, f"winograd_weights_{scheme}")
