"""The kernel of the weight gradient: Winograd's forward products, transposed, with split-K.

    for each split of the tiles, shared out among the threads, and each of its blocks:
        pack the pixels of x that the block needs
        inputs[point, tile, channel] = B.T @ patch @ B                  # transform_inputs
        for each panel of NR output channels:
            bias sums += the block's dy
            gradients[point, tile, n] = A @ dy[tile] @ A.T              # transform_gradients
            for each outer tap, and each chunk of input channels:
                for each point, and once more for the guard's energies:
                    products[point] = inputs[point].T @ gradients[point]    # multiply_points
                for each channel:                                       # add_products
                    results = partial sums + G.T @ products[:, channel] @ G
                    partial sums = results, but mend or defer those that the guard doubts
            add the deferred rows' terms by the definition              # mending.py

`common/split_k.py` then adds up the splits, in order.

The guard compares each running total with the noise of the block just added. That block's error
matters only where the total is small beside it, and earlier blocks were checked in their turn.
"""

from collections.abc import Sequence
from functools import cache

from numbaconv.cpu import simd
from numbaconv.cpu.common.indirection import clear_padding, list_pixels, pack_block
from numbaconv.cpu.common.microkernel import MatrixA, MatrixC, multiply
from numbaconv.cpu.common.packing import gather
from numbaconv.cpu.common.panels import locate_panel
from numbaconv.cpu.common.split_k import PartialSums, add_columns
from numbaconv.cpu.conv.winograd import early_exit
from numbaconv.cpu.conv.winograd.blocks import Tile, list_tiles
from numbaconv.cpu.conv.winograd.tiling import Scheme
from numbaconv.cpu.conv.winograd.transforms import transforms_of
from numbaconv.cpu.conv.winograd.weight_gradient import mending
from numbaconv.cpu.conv.winograd.weight_gradient.mending import Progress
from numbaconv.cpu.conv.winograd.weight_gradient.records import CHUNK, Buffers, Geometry, PanelSums
from numbaconv.cpu.runtime.kernel import Flat, Kernel, Part, Table, compiled, parallel, take_jobs

SUMS_AHEAD = 4  # channels to prefetch


@cache
def kernel_for(scheme: Scheme) -> Kernel:
    transform_patch, _, _, transform_tile, transform_back = transforms_of(scheme)
    product_count, tile_taps = scheme.products, scheme.taps
    store_guarded = mending.channel_guard(scheme)

    @compiled
    def transform_inputs(geometry: Geometry, buffers: Buffers, tiles: Sequence[Tile]) -> None:
        simd.keep_small()
        layout, source, inputs = geometry.layout, buffers.source, buffers.inputs
        step, model, lanes = geometry.input_step, geometry.model, simd.lanes_of(source)
        down, across = layout.source_row, layout.source_column
        for outer_tap in layout.outer_taps:
            for first in range(0, geometry.channels, CHUNK):
                for number in range(len(tiles)):
                    corner = tiles[number].source + outer_tap + first
                    for channel in range(0, min(CHUNK, geometry.channels - first), lanes):
                        patch = simd.Patch(source, corner + channel, down, across)
                        transform_patch(patch, inputs, number * CHUNK + channel, step, model)
                inputs = inputs[product_count * step :]

    @compiled
    def transform_gradients(geometry: Geometry, buffers: Buffers, tiles: Sequence[Tile]) -> None:
        simd.keep_small()
        dy, gradients, step = buffers.dy, buffers.gradients, geometry.gradient_step
        down, across = geometry.layout.target_row, geometry.layout.target_column
        for number in range(len(tiles)):
            for column in range(0, geometry.panels.width, simd.lanes_of(dy)):
                patch = simd.Patch(dy, tiles[number].target + column, down, across)
                slot = number * geometry.panels.width + column
                transform_tile(patch, gradients, slot, step, geometry.model)

    @compiled
    def multiply_points(
        geometry: Geometry, buffers: Buffers, inputs: Flat, channels: int, tiles: int
    ) -> None:
        simd.keep_small()
        step, rows = geometry.input_step, geometry.a_rows[:channels]
        columns = geometry.a_columns[:tiles]
        for point in range(product_count):
            a = MatrixA(inputs[point * step :], rows, columns)
            b = buffers.gradients[point * geometry.gradient_step :]
            c = MatrixC(
                buffers.products[point * geometry.product_step :], geometry.panel_rows[:channels]
            )
            multiply(geometry.panels.vectors, a, b, c, buffers.zeros, a.values[step : 2 * step])

    @compiled
    def add_products(
        geometry: Geometry,
        buffers: Buffers,
        sums: PanelSums,
        first_row: int,
        channels: int,
        progress: Progress,
    ) -> Progress:
        """Add a chunk's products to the sums. `first_row` is that of its first channel's tap 0."""
        simd.keep_small()
        products, results, noise = buffers.products, buffers.results, buffers.noise
        width, lanes, rows_per_tap = len(noise), simd.lanes_of(noise), geometry.channels
        for channel in range(channels):
            transform_back(
                products, channel * width, geometry.product_step, results, noise, geometry.model
            )
            for tap in range(tile_taps):
                start = (first_row + channel + tap * rows_per_tap) * width
                for column in range(0, width, lanes):
                    simd.prefetch(sums.values, start + SUMS_AHEAD * width + column)
                    if not sums.is_empty:
                        earlier = simd.load(results, sums.values, start + column, lanes)
                        simd.add_to(earlier, results, tap * width + column, lanes)
            progress = store_guarded(geometry, buffers, sums, first_row + channel, progress)
        return progress

    def sum_splits(
        part: Part,
        x: Flat,
        dy: Flat,
        partial_sums: PartialSums,
        doubt_counts: Table,  # see `early_exit.py`
        geometry: Geometry,
        buffers: Buffers,
    ) -> None:
        simd.keep_small()
        layout, panels = geometry.layout, geometry.panels
        offsets, slots = buffers.offsets, buffers.slots
        rows, dy_step = len(geometry.in_source), layout.target.channel_step

        for number in take_jobs(part, len(geometry.jobs)):
            job = geometry.jobs[number]
            for block in range(job.first_block, job.block_stop):
                pack_block(x, layout.source, block, offsets, slots, buffers.source)
                tiles = buffers.tiles[: list_tiles(layout, block, buffers.tiles)]
                transform_inputs(geometry, buffers, tiles)
                pixels = mending.start_block(geometry, buffers, tiles)

                for panel in range(job.first_panel, job.panel_stop):
                    _, column, columns = locate_panel(panels, panel)
                    listed = list_pixels(layout.target, block, offsets, slots)
                    clear_padding(buffers.dy, offsets, slots, listed, columns)
                    own_dy = dy[column * dy_step :]
                    gather(own_dy, offsets[:pixels], dy_step, buffers.dy, slots, columns)
                    if len(partial_sums.bias):
                        totals = partial_sums.bias[job.split][column : column + columns]
                        add_columns(totals, buffers.dy, slots[:pixels])
                    transform_gradients(geometry, buffers, tiles)

                    values = partial_sums.weights[
                        (job.split * panels.total + panel) * rows * panels.width :
                    ]
                    sums = PanelSums(values, columns, block == job.first_block, pixels)
                    inputs = buffers.inputs
                    progress = mending.start_panel(geometry, buffers, pixels)
                    for outer_row in range(0, rows, tile_taps * geometry.channels):
                        for first in range(0, geometry.channels, CHUNK):
                            channels = min(CHUNK, geometry.channels - first)
                            multiply_points(geometry, buffers, inputs, channels, len(tiles))
                            progress = add_products(
                                geometry, buffers, sums, outer_row + first, channels, progress
                            )
                            inputs = inputs[product_count * geometry.input_step :]

                    item = number if sums.is_empty and panel == job.first_panel else -1
                    if early_exit.report(
                        doubt_counts, geometry.sample, item, progress.deferred, rows
                    ):
                        return
                    if progress.deferred:
                        mending.add_deferred(geometry, buffers, sums, progress.deferred)

    return parallel(sum_splits, f"winograd_weights_{scheme}")
