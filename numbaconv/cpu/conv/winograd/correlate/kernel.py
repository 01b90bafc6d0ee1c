"""The kernel of the forward pass and of the input gradient: fused Winograd F(m x m, r x r).

    for each block of tiles, shared out among the threads:
        pack the source pixels that it needs: padded, with channels innermost
        inputs[point, tile, k] = B.T @ patch @ B                        # transform_inputs
        for each panel of NR target channels:
            filters[point, k, n] = G @ filter @ G.T                     # unless they are stored
            for each point, and once more for the guard's energies:
                products[point] = inputs[point] @ filters[point]        # multiply_points
            for each tile:                                              # transform_outputs
                results = A.T @ products[:, tile] @ A
                mend the results that the guard doubts, or defer their pixels
                outputs[tile] = epilogue(results + bias)
            compute the deferred pixels by the definition               # mending.py
            copy the outputs to the target, unless they are in it

A block's buffers stay in the cache from the first step to the last.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.common.epilogue import (
    FlatEpilogue,
    epilogue_from,
    finished,
    no_epilogue,
    scatter_finished,
)
from numbaconv.cpu.common.indirection import clear_padding, list_pixels, pack_block
from numbaconv.cpu.common.microkernel import MatrixA, MatrixC, multiply
from numbaconv.cpu.common.packing import scatter
from numbaconv.cpu.common.panels import locate_panel
from numbaconv.cpu.conv.winograd import early_exit, guard
from numbaconv.cpu.conv.winograd.blocks import Tile, list_tiles, locate_block
from numbaconv.cpu.conv.winograd.correlate import mending
from numbaconv.cpu.conv.winograd.correlate.filters import filter_transformer
from numbaconv.cpu.conv.winograd.correlate.mending import Progress
from numbaconv.cpu.conv.winograd.correlate.records import Buffers, Geometry, Panel
from numbaconv.cpu.conv.winograd.tiling import Scheme
from numbaconv.cpu.conv.winograd.transforms import transforms_of
from numbaconv.cpu.runtime.kernel import Flat, Kernel, Part, Table, compiled, parallel, take_jobs


@cache
def kernel_for(scheme: Scheme) -> Kernel:
    transform_patch, transform_tile = transforms_of(scheme).inputs, transforms_of(scheme).outputs
    transform_filters, guard_tile = filter_transformer(scheme), mending.tile_guard(scheme)
    product_count, tile_width = scheme.products, scheme.width.outputs

    @compiled
    def transform_inputs(geometry: Geometry, buffers: Buffers, tiles: Sequence[Tile]) -> None:
        simd.keep_small()
        layout, source = geometry.layout, buffers.source
        inputs, step = buffers.inputs, geometry.input_step
        channels, block_channels = geometry.channels, geometry.block_channels
        lanes, down, across = simd.lanes_of(source), layout.source_row, layout.source_column
        for number in range(len(tiles)):
            for outer_tap in range(len(layout.outer_taps)):
                corner = tiles[number].source + layout.outer_taps[outer_tap]
                slot = geometry.a_rows[number] + outer_tap * block_channels
                for first in range(0, channels, block_channels):
                    for channel in range(0, min(block_channels, channels - first), lanes):
                        patch = simd.Patch(source, corner + first + channel, down, across)
                        transform_patch(patch, inputs, slot + channel, step, geometry.model)
                    slot += product_count * step

    @compiled
    def multiply_points(
        geometry: Geometry, buffers: Buffers, tiles: int, panel: Panel, stored: Flat
    ) -> None:
        simd.keep_small()
        filters, panels, inputs = geometry.filters, geometry.filters.panels, buffers.inputs
        step, zeros, block_k = geometry.input_step, buffers.zeros, len(geometry.a_columns)
        for first_k in range(0, filters.k_size, block_k):
            k_size, transformed = min(block_k, filters.k_size - first_k), stored
            if not geometry.are_filters_stored:
                transformed = buffers.filters
                transform_filters(
                    geometry, panel, first_k, first_k + k_size, buffers.chunk, transformed
                )
            for point in range(product_count):
                c = MatrixC(
                    buffers.products[point * geometry.product_step :], geometry.c_rows[:tiles]
                )
                for k in range(0, k_size, guard.LONGEST_SUM):
                    columns = geometry.a_columns[k : min(k + guard.LONGEST_SUM, k_size)]
                    a = MatrixA(inputs, geometry.a_rows[:tiles], columns)
                    b = transformed[point * filters.point_step + k * panels.width :]
                    upcoming = inputs[:0] if k else inputs[step : 2 * step]  # the next point's
                    initial = zeros[:0] if first_k or k else zeros  # no bias means: add to C
                    multiply(panels.vectors, a, b, c, initial, upcoming)
                inputs = inputs[step:]

    @compiled
    def transform_outputs(
        geometry: Geometry,
        buffers: Buffers,
        tiles: Sequence[Tile],
        panel: Panel,
        target: Flat,
        epilogue: FlatEpilogue,
        suspects: int,
    ) -> Progress:
        """Store one panel's outputs. `suspects` is a set of columns, for the guard."""
        simd.keep_small()
        products, results, noise = buffers.products, buffers.results, buffers.noise
        row_step, column_step = geometry.layout.target_row, geometry.layout.target_column
        width, lanes, progress = len(noise), simd.lanes_of(noise), mending.start(geometry)
        other = epilogue.addend if len(epilogue.addend) else epilogue.gate
        for number in range(len(tiles)):
            tile = tiles[number]
            transform_tile(
                products, number * width, geometry.product_step, results, noise, geometry.model
            )
            progress = guard_tile(geometry, buffers, tile, panel, suspects, progress)
            corner = tile.target
            to_next_tile = tiles[min(number + 1, len(tiles) - 1)].target - corner
            for i in range(tile.rows):
                for j in range(tile.columns):
                    slot = (i * tile_width + j) * width
                    place = corner + i * row_step + j * column_step
                    for n in range(0, width, lanes):
                        simd.prefetch(target, place + to_next_tile + n)
                        if len(other):
                            simd.prefetch(other, place + to_next_tile + n)
                        vector = simd.load(results, results, slot + n, lanes)
                        vector += simd.load(results, panel.bias, n, lanes)
                        vector = finished(vector, epilogue, place, n, lanes)
                        simd.store(vector, target, place + n, lanes)
        return progress

    def correlate(
        part: Part,
        source: Flat,
        weight: Flat,
        stored: Flat,  # [panel, point, k, NR]: the transformed filters, or else empty
        biases: Flat,  # [panel, NR]
        target: Flat,
        epilogue: FlatEpilogue,
        doubt_counts: Table,  # see `early_exit.py`
        geometry: Geometry,
        buffers: Buffers,
    ) -> None:
        simd.keep_small()
        layout, filters, panels = geometry.layout, geometry.filters, geometry.filters.panels
        offsets, slots, step = buffers.offsets, buffers.slots, layout.target.channel_step
        last_block, tiles, corner, pixels = -1, buffers.tiles, 0, 0

        for job in take_jobs(part, len(geometry.job_bounds) - 1):
            for item in range(geometry.job_bounds[job], geometry.job_bounds[job + 1]):
                block, number = item // panels.total, item % panels.total
                if block != last_block:
                    last_block, (corner, pixels) = block, locate_block(layout, block)
                    pack_block(source, layout.source, block, offsets, slots, buffers.source)
                    tiles = buffers.tiles[: list_tiles(layout, block, buffers.tiles)]
                    transform_inputs(geometry, buffers, tiles)
                    if not layout.target.in_place:  # list the outputs, less those beyond the edge
                        listed = list_pixels(layout.target, block, offsets, slots)
                        clear_padding(buffers.target, offsets, slots, listed, 0)

                _, column, columns = locate_panel(panels, number)
                panel = Panel(weight[column * filters.column_step :], biases[column:], columns)
                own_filters = stored[number * product_count * filters.point_step :]
                multiply_points(geometry, buffers, len(tiles), panel, own_filters)
                if layout.target.in_place:
                    outputs = simd.same_type_or(target[corner + column :], buffers.target)
                    fused = epilogue_from(epilogue, corner, column)
                else:  # the epilogue waits for the copy to the target
                    outputs = buffers.target
                    fused = no_epilogue(epilogue)
                arguments = geometry, buffers, tiles, panel, outputs, fused
                progress = transform_outputs(*arguments, np.int64(0))
                if progress.spoiled:  # go through all tiles again, with those columns as suspects
                    progress = transform_outputs(*arguments, progress.spoiled)

                if early_exit.report(
                    doubt_counts, geometry.sample, item, progress.deferred, pixels
                ):
                    return
                if progress.deferred:
                    mending.compute_deferred(
                        geometry, buffers, panel, progress.deferred, outputs, fused
                    )
                if step > 1:
                    scatter(
                        target[column * step :], offsets[:pixels], step, outputs, slots, columns
                    )
                elif not layout.target.in_place:
                    own = epilogue_from(epilogue, 0, column)
                    scatter_finished(
                        target[column:], offsets[:pixels], outputs, slots, columns, own
                    )

    return parallel(correlate, f"winograd_{scheme}")
