"""The weight gradient: the same products, with the tiles as their depth.

For each block of tiles, the inputs and the output gradients are transformed and multiplied, a chunk
of channels at a time. The result is transformed back at once and added to the taps' sums, which are
laid out, sliced and added up as those of `gemm` are.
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
from numbaconv.cpu.winograd import guard
from numbaconv.cpu.winograd.blocks import list_outputs, list_tiles
from numbaconv.cpu.winograd.tiling import Scheme
from numbaconv.cpu.winograd.transforms import transforms_of

TABLES = 6
OFFSETS, SLOTS, CELL_SIZES, IS_SAFE, DIRECT_SOURCE, DIRECT_TARGET = range(TABLES)
CHUNK = 32  # channels


@cache
def kernel_for(scheme: Scheme) -> Callable[..., None]:
    inputs, _, _, output_gradients, filter_gradients = transforms_of(scheme)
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
    ) -> None:
        """Note which tiles are safe, and fill `target[layer, chunk, point, tile, channel]`."""
        simd.keep_small()
        steps = sizes.source_row, sizes.source_column
        point_steps = width * sizes.input_step, sizes.input_step
        for number in range(len(tiles)):
            # Here it is each tap that has a window: the cells that it meets in this tile.
            tile = tiles[number]
            window = tile.rows, tile.columns
            tables[IS_SAFE][number] = guard.is_safe(
                tables[CELL_SIZES], sizes, tile, layers, (height, width), window, (tall, wide)
            )
        for layer in range(len(layers)):
            for first in range(0, sizes.channels, CHUNK):
                chunk = target[
                    (layer * sizes.chunks + first // CHUNK) * points * sizes.input_step :
                ]
                for number in range(len(tiles)):
                    start = tiles[number].source + layers[layer] + first
                    for channel in range(
                        0, min(CHUNK, sizes.channels - first), simd.lanes_of(stage)
                    ):
                        patch = inputs(stage, start + channel, steps)
                        simd.store_patch(patch, chunk, number * CHUNK + channel, point_steps)

    @compiled
    def transform_gradients(
        stage: np.ndarray,
        tables: np.ndarray,
        sizes: Any,
        tiles: np.ndarray,
        depth: np.ndarray,
        target: np.ndarray,
    ) -> tuple[int, int]:
        """Fill `target[point, tile, column]` with the safe tiles, and `depth` with their inputs.

        Return how many are safe, and how many outputs the others have.
        """
        simd.keep_small()
        safe = direct = 0
        steps = sizes.target_row, sizes.target_column
        cell_steps = sizes.target_row // sizes.width, sizes.target_column // sizes.width
        point_steps = width * sizes.gradient_step, sizes.gradient_step
        for number in range(len(tiles)):
            tile = tiles[number]
            filled = guard.filled_cells(
                tables[CELL_SIZES],
                tile.target // sizes.width,
                (height - tall + 1, width - wide + 1),
                cell_steps,
                sizes.safe_exponent,
            )
            if filled == guard.UNSAFE or not tables[IS_SAFE][number]:
                direct = list_outputs(
                    tile, sizes, tables[DIRECT_SOURCE], tables[DIRECT_TARGET], direct
                )
                continue
            for column in range(0, sizes.width, simd.lanes_of(stage)):
                patch = output_gradients(stage, tile.target + column, steps)
                simd.store_patch(patch, target, safe * sizes.width + column, point_steps)
            depth[safe] = number * CHUNK
            safe += 1
        return safe, direct

    @compiled
    def add_products(
        products: np.ndarray, sizes: Any, rows: int, sums: np.ndarray, is_first: bool
    ) -> None:
        simd.keep_small()
        point_steps = width * sizes.product_step, sizes.product_step
        tap_steps = wide * sizes.tap_step, sizes.tap_step
        for index in range(0, rows * sizes.width, simd.lanes_of(sums)):
            patch = filter_gradients(products, index, point_steps)
            if not is_first:
                patch = simd.add_patch(patch, sums, index, tap_steps)
            simd.store_patch(patch, sums, index, tap_steps)

    @compiled
    def multiply_points(
        stage: np.ndarray, sizes: Any, tables: tuple, layers: int, sums: np.ndarray, is_first: bool
    ) -> None:
        """Add the safe tiles' products to one panel's sums."""
        simd.keep_small()
        depth, chunk_rows, panel_rows, zeros = tables
        a, b, c = stage[sizes.transformed :], stage[sizes.gradients :], stage[sizes.products :]
        for layer in range(layers):
            for first in range(0, sizes.channels, CHUNK):
                rows = min(CHUNK, sizes.channels - first)
                for point in range(points):
                    multiply(
                        sizes.vectors,
                        a,
                        chunk_rows[:rows],
                        depth,
                        b[point * sizes.gradient_step :],
                        c[point * sizes.product_step :],
                        panel_rows[:rows],
                        zeros,
                        a[sizes.input_step : 2 * sizes.input_step],
                    )
                    a = a[sizes.input_step :]
                start = layer * tall * wide * sizes.tap_step + first * sizes.width
                add_products(c, sizes, rows, sums[start:], is_first)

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
        zeros: np.ndarray,
    ) -> None:
        """Take jobs until none is left. A job is some panels of one slice's partial sums."""
        simd.keep_small()
        sizes, tables, stage = table[0], scratch_tables[part], scratch[part]
        dy_stage, gradients = stage[sizes.dy_stage :], stage[sizes.gradients :]
        offsets, slots, cell_sizes = tables[OFFSETS], tables[SLOTS], tables[CELL_SIZES]
        panel_size = len(taps) * sizes.width

        while True:
            number = take_job(tickets, part, len(jobs))
            if number < 0:
                return
            job = jobs[number]
            for block in range(job.first_block, job.last_block):
                stage_block(x, grid, x_view, block, offsets, slots, stage)
                guard.measure_cells(stage, sizes.pitch, sizes.channels, cell_sizes[: sizes.cells])
                tiles = scratch_tiles[part]
                tiles = tiles[: list_tiles(grid, axes, pattern, block, tiles)]
                transform_inputs(stage, tables, sizes, tiles, layers, stage[sizes.transformed :])

                for panel in range(job.first_panel, job.last_panel):
                    _, column, columns = locate_panel(sizes, panel)
                    own_dy, own_bias = (
                        dy[column * sizes.target_step :],
                        slice(column, column + columns),
                    )
                    cells = list_cells(grid, dy_view, block, offsets, slots)
                    cells = clear_padding(dy_stage, offsets, slots, cells, columns)
                    gather(own_dy, offsets[:cells], sizes.target_step, dy_stage, slots, columns)
                    guard.measure_cells(
                        dy_stage, sizes.width, columns, cell_sizes[: sizes.dy_cells]
                    )
                    if len(bias_sums):
                        add_columns(bias_sums[job.slice][own_bias], dy_stage, slots[:cells])
                    safe, direct = transform_gradients(
                        dy_stage, tables, sizes, tiles, offsets, gradients
                    )

                    sums = partial_sums[(job.slice * sizes.panels + panel) * panel_size :]
                    indices = offsets[:safe], chunk_rows, panel_rows, zeros
                    multiply_points(
                        stage, sizes, indices, len(layers), sums, block == job.first_block
                    )
                    if direct:  # the plain product, for the outputs of unsafe tiles
                        depth, outputs = (
                            tables[DIRECT_SOURCE][:direct],
                            tables[DIRECT_TARGET][:direct],
                        )
                        gather(dy_stage, outputs, 1, gradients, panel_rows, sizes.width)
                        rows, none = panel_rows[: len(taps)], zeros[:0]
                        multiply(
                            sizes.vectors, stage, taps, depth, gradients, sums, rows, none, none
                        )

    return parallel(sum_slices, f"winograd_weights_{scheme}")
