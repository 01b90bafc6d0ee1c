"""The weight gradient: the same products, with the tiles as their depth.

For each block of tiles, the inputs and the output gradients are transformed and multiplied, a chunk
of channels at a time. The result is transformed back at once and added to the taps' sums, which are
laid out, sliced and added up as those of `gemm` are.
"""

from collections.abc import Callable
from functools import cache
from itertools import accumulate
from math import prod
from typing import Any

import numpy as np

from numbaconv import arrays
from numbaconv.algorithm import Plan, Task
from numbaconv.arrays import Format
from numbaconv.cpu import limits, simd
from numbaconv.cpu.blocks import largest_box, new_tickets, records, take_job
from numbaconv.cpu.channel_sum import add_columns, store_bias
from numbaconv.cpu.gemm.product import locate_panel, multiply
from numbaconv.cpu.gemm.tables import clear_padding, list_cells, stage_block
from numbaconv.cpu.gemm.transfer import gather
from numbaconv.cpu.gemm.views import round_up
from numbaconv.cpu.gemm.weight_gradient import count_slices, list_jobs
from numbaconv.cpu.gemm.weights import Packing
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.threads import flat_operand, parallel
from numbaconv.cpu.winograd import guard
from numbaconv.cpu.winograd.tiling import TILE, Blocks, Scheme, Tiling, list_tiles
from numbaconv.cpu.winograd.transforms import list_outputs, transforms_of
from numbaconv.window import ceil_div

TABLES = 6
OFFSETS, SLOTS, CELL_SIZES, IS_SAFE, DIRECT_SOURCE, DIRECT_TARGET = range(TABLES)
BLOCK_TILES = 64  # fewer would spend too long on transforming the products back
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
                # Here it is each tap that has a window: the cells that it meets in this tile.
                is_safe &= guard.no_window_is_empty(filled, (tile.rows, tile.columns), (tall, wide))
            tables[IS_SAFE][number] = is_safe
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
    ) -> None:
        """Take jobs until none is left. A job is some panels of one slice's partial sums."""
        simd.keep_small()
        sizes, tables, stage = table[0], scratch_tables[part], scratch[part]
        transformed, products = stage[sizes.transformed :], stage[sizes.products :]
        dy_stage, gradients = stage[sizes.dy_stage :], stage[sizes.gradients :]
        offsets, slots, zeros = tables[OFFSETS], tables[SLOTS], stage[sizes.zeros :]

        while True:
            number = take_job(tickets, part, len(jobs))
            if number < 0:
                return
            job = jobs[number]
            for block in range(job.first_block, job.last_block):
                cell_sizes = tables[CELL_SIZES][: sizes.cells]
                stage_block(x, grid, x_view, block, offsets, slots, stage)
                guard.measure_cells(stage, sizes.pitch, sizes.channels, cell_sizes)
                tiles = scratch_tiles[part]
                tiles = tiles[: list_tiles(grid, axes, pattern, block, tiles)]
                transform_inputs(stage, tables, sizes, tiles, layers, transformed)

                for panel in range(job.first_panel, job.last_panel):
                    _, column, columns = locate_panel(sizes, panel)
                    cell_sizes = tables[CELL_SIZES][: sizes.target_cells]
                    cells = list_cells(grid, dy_view, block, offsets, slots)
                    cells = clear_padding(dy_stage, offsets, slots, cells, columns)
                    gather(
                        dy[column * sizes.target_step :],
                        offsets[:cells],
                        sizes.target_step,
                        dy_stage,
                        slots,
                        columns,
                    )
                    guard.measure_cells(dy_stage, sizes.width, columns, cell_sizes)
                    if len(bias_sums):
                        add_columns(
                            bias_sums[job.slice][column:][:columns], dy_stage, slots[:cells]
                        )
                    safe, direct = transform_gradients(
                        dy_stage, tables, sizes, tiles, offsets, gradients
                    )
                    sums = partial_sums[
                        (job.slice * sizes.panels + panel) * len(taps) * sizes.width :
                    ]

                    for chunk in range(len(layers) * sizes.chunks):
                        layer, first = chunk // sizes.chunks, chunk % sizes.chunks * CHUNK
                        rows = min(CHUNK, sizes.channels - first)
                        for point in range(points):
                            multiply(
                                sizes.vectors,
                                transformed[(chunk * points + point) * sizes.input_step :],
                                chunk_rows[:rows],
                                offsets[:safe],
                                gradients[point * sizes.gradient_step :],
                                products[point * sizes.product_step :],
                                panel_rows[:rows],
                                zeros,
                                transformed[(chunk * points + point + 1) * sizes.input_step :][
                                    : sizes.input_step
                                ],
                            )
                        own_sums = sums[
                            layer * tall * wide * sizes.tap_step + first * sizes.width :
                        ]
                        add_products(products, sizes, rows, own_sums, block == job.first_block)

                    if direct:
                        outputs = tables[DIRECT_TARGET][:direct]
                        gather(dy_stage, outputs, 1, gradients, panel_rows, sizes.width)
                        windows = tables[DIRECT_SOURCE][:direct]
                        multiply(
                            sizes.vectors,
                            stage,
                            taps,
                            windows,
                            gradients,
                            sums,
                            panel_rows[: len(taps)],
                            zeros[:0],
                            zeros[:0],
                        )

    return parallel(sum_slices, f"winograd_weights_{scheme}")


def plan(task: Task, tiling: Tiling, threads: int) -> Plan:
    scheme, panels, dtype, problem = tiling.scheme, tiling.panels, tiling.dtype, task.problem
    numbers = np.arange(prod(problem.weight_shape[2:])).reshape([w.size for w in tiling.windows])
    tap_places = np.argsort(Blocks.by_layer(tiling, numbers).ravel())
    packing = Packing(problem, task.results[0], panels, tap_places, False, threads)
    parts = limits.parts_for(tiling.macs, threads)
    slices = count_slices(problem, packing, parts, dtype, tiling.macs / problem.macs)
    most_tiles = min(BLOCK_TILES, ceil_div(tiling.all_tiles, slices))
    blocks = Blocks(
        tiling, largest_box(tiling.lengths, lambda box: tiling.tiles(box) <= most_tiles)
    )
    jobs = list_jobs(np.unique(blocks.grid.split(slices)).tolist(), panels.total, parts)
    slices = int(jobs["slice"][-1]) + 1

    chunks = ceil_div(tiling.channels, CHUNK)
    input_step, gradient_step, product_step = (
        tiling.point_step(values)
        for values in (blocks.tiles * CHUNK, blocks.tiles * panels.width, CHUNK * panels.width)
    )
    buffers = {
        "stage": blocks.stage_size,
        "transformed": tiling.layers * chunks * scheme.points * input_step,
        "gradients": scheme.points * gradient_step,
        "products": scheme.points * product_step,
        "dy_stage": blocks.target_size,
        "zeros": panels.width,
    }
    *starts, part_size = accumulate(map(round_up, buffers.values()), initial=0)
    part_bytes = (
        part_size * dtype.itemsize + 8 * TABLES * blocks.entries + TILE.itemsize * blocks.tiles
    )
    parts = min(parts, limits.affordable(part_bytes), len(jobs))
    sizes = records(
        blocks.sizes
        | dict(zip(buffers, starts, strict=True))
        | {
            "chunks": chunks,
            "target_cells": blocks.target_cells,
            "input_step": input_step,
            "gradient_step": gradient_step,
            "product_step": product_step,
            "tap_step": tiling.channels * panels.width,
        }
    )
    taps = np.add.outer(blocks.taps.ravel(), np.arange(tiling.channels)).ravel()
    panel_rows = np.arange(max(len(taps), blocks.target_cells)) * panels.width
    arguments = sizes, jobs, *blocks.tables, taps, panel_rows, np.arange(CHUNK)
    # Junk in a panel's spare columns could make the arithmetic slow.
    first_zero = sizes[0]["dy_stage" if panels.ragged else "zeros"]
    sum_slices = kernel_for(scheme)

    def run(x: np.ndarray, dy: np.ndarray, dweight: np.ndarray, dbias: Any = None) -> None:
        bias_sums = np.zeros((0 if dbias is None else slices, panels.columns))
        partial_sums = arrays.empty((slices * packing.size,), Format(dtype))
        scratch = (
            arrays.empty((parts, part_size), Format(dtype)),
            np.empty((parts, TABLES, blocks.entries), np.int64),
            np.empty((parts, blocks.tiles), TILE),
            new_tickets(parts),
        )
        scratch[0][:, first_zero:] = 0
        scratch[0][:, : blocks.zeroed] = 0
        operands = flat_operand(x), flat_operand(dy), bias_sums, partial_sums
        sum_slices(parts, *operands, *scratch, *arguments)
        packing.unpack(partial_sums, dweight)
        store_bias(bias_sums, dbias)

    sums_bytes = slices * (packing.size * dtype.itemsize + 8 * panels.columns)
    return Plan(run, sums_bytes + parts * part_bytes, tiling.macs, ["dbias"])
