"""The weight gradient: the same products, with the tiles as their depth.

For each block of tiles, the inputs and the output gradients are transformed and multiplied, a chunk
of channels at a time. The result is transformed back at once and added to the taps' sums, which are
laid out, sliced and added up as those of `gemm` are. Where `guard` doubts a sum, the block's share
of it is computed again by the definition.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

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
from numbaconv.cpu.winograd.support import Terms, add_doubted
from numbaconv.cpu.winograd.tiling import Scheme
from numbaconv.cpu.winograd.transforms import measures_of, transforms_of

TABLES = 7
OFFSETS, SLOTS, WINDOWS, OUTPUTS, IS_NOTED, DIRECT_TAPS, DIRECT_SUMS = range(TABLES)
CHUNK = 32  # channels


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
    input_energy, _, gradient_energy, peak_of = measures_of(scheme)
    width, points, planes = scheme.width.cells, scheme.points, scheme.planes
    wide, tile_taps = scheme.width.taps, scheme.taps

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
                        simd.store_patch(inputs(stage, start, steps), chunk, slot, point_steps)
                        energy = guard.scaled(input_energy(stage, start, steps), sizes)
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
                simd.store_patch(output_gradients(stage, start, steps), target, slot, point_steps)
                energy = guard.scaled(gradient_energy(stage, start, steps), sizes)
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
        taps: np.ndarray,
        shape: tuple[int, int],
        sums: tuple,
        progress: tuple[int, int],
    ) -> tuple[int, int]:
        """Add one chunk's products to the sums, except in rows that are left to the plain product.

        `shape` is the chunk's channels and the panel's columns. `sums` is the panel's array of
        them, the chunk's first row there, and whether it is still empty. `progress` is the rows
        left so far and the dots still allowed, and is returned updated.
        """
        simd.keep_small()
        (target, layer, first, is_empty, zeros), (count, budget) = sums, progress
        first_row = layer * tile_taps * sizes.channels + first
        products, results, estimates = (
            stage[sizes.products :],
            stage[sizes.results :],
            stage[sizes.estimates :],
        )
        lanes, panel_width = simd.lanes_of(stage), sizes.width
        point_steps = width * sizes.product_step, sizes.product_step
        tap_steps = wide * sizes.channels * panel_width, sizes.channels * panel_width
        channels = sizes.channels
        for channel in range(shape[0]):
            for column in range(0, panel_width, lanes):
                start = channel * panel_width + column
                patch = filter_gradients(products, start, point_steps)
                if not is_empty:
                    patch = simd.add_patch(
                        patch, target, first_row * panel_width + start, tap_steps
                    )
                simd.store_patch(patch, results, column, (wide * panel_width, panel_width))
                energy = simd.load(stage, products, start + points * sizes.product_step, lanes)
                peak = peak_of(products, start, point_steps)
                simd.store(guard.estimate_noise(energy, peak, sizes), estimates, column, lanes)
            noise = guard.summarise(estimates, shape[1])
            for tap in range(tile_taps):
                row = first_row + tap * channels + channel
                new, old = tap * panel_width, row * panel_width
                doubts = guard.doubts(results, new, estimates, noise)
                if simd.unlikely(doubts != 0):
                    if budget <= 0 or noise.non_finite:
                        tables[DIRECT_TAPS][count], tables[DIRECT_SUMS][count] = taps[row], old
                        count += 1
                        continue
                    vector, lane = divmod(first + channel, lanes)
                    group = (
                        sizes.vectors + (layer * tile_taps + tap) * sizes.channel_vectors + vector
                    )
                    before, after = zeros if is_empty else target[old:], results[new:][:panel_width]
                    budget -= add_doubted(
                        terms, group, taps[row - lane], lane, doubts, before, after
                    )
                for lane in range(0, panel_width, lanes):
                    simd.copy_vector(stage, results, new + lane, target, old + lane, lanes)
        return count, budget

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
                is_noted = tables[IS_NOTED][: supports.shape[1]]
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

                    sums = partial_sums[(job.slice * sizes.panels + panel) * panel_size :]
                    a, is_empty = stage[sizes.transformed :], block == job.first_block
                    is_noted[: sizes.vectors] = False
                    progress = 0, len(windows) * (4 + len(taps) // 32)
                    for layer in range(len(layers)):
                        for first in range(0, sizes.channels, CHUNK):
                            rows = min(CHUNK, sizes.channels - first)
                            indices = (
                                depth[: len(tiles)],
                                chunk_rows[:rows],
                                panel_rows[:rows],
                                zeros,
                            )
                            multiply_points(a, stage, sizes, indices)
                            own = sums, layer, first, is_empty, zeros
                            progress = add_products(
                                stage, sizes, tables, terms, taps, (rows, columns), own, progress
                            )
                            a = a[planes * sizes.input_step :]
                    count = progress[0]
                    item = number if is_empty and panel == job.first_panel else -1
                    if alarms.report(alarm_counts, pilots, item, count, len(taps)):
                        return
                    if count:
                        gather(dy_stage, outputs, 1, gradients, panel_rows, sizes.width)
                        multiply(
                            sizes.vectors,
                            stage,
                            tables[DIRECT_TAPS][:count],
                            windows,
                            gradients,
                            sums,
                            tables[DIRECT_SUMS][:count],
                            zeros if is_empty else zeros[:0],
                            zeros[:0],
                        )

    return parallel(sum_slices, f"winograd_weights_{scheme}")
