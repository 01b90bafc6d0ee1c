"""The input gradients of the pools, as plain loops over `[plane, pixel, channel]`.

    for each block of dx in this thread's share:
        for each output whose window reaches the block, and each channel:
            add dy to the sum of the window's winner, or a share of it to each pixel's
        dx[block] = the sums, which are in float64

No two threads touch one pixel, so nothing is atomic.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from numbaconv.core.indexing import PoolAxis
from numbaconv.cpu.common.blocking import AXES, Blocks, block_range
from numbaconv.cpu.pooling.windows import (
    PoolWindow,
    line_of_windows,
    outputs_reaching,
    pixel_at,
    window_of,
)
from numbaconv.cpu.runtime.kernel import Flat, Part, Table, compiled, parallel
from numbaconv.cpu.simd import read, write


class Geometry(NamedTuple):
    axes: Sequence[PoolAxis]  # depth, height and width
    blocks: Blocks  # of dx, with planes in the place of images. Each is a run of pixels.
    bounds: Table  # [part + 1]: each part's first block
    channels: int
    divisor: int  # of every average, or 0 if each window has its own


class Buffers(NamedTuple):
    sums: Flat  # [pixel, channel] of a block, and one spare
    arrivals: Flat  # [1]: how many gradients have found their winner


@compiled
def open_block(geometry: Geometry, block: int, sums: Flat) -> tuple[int, int]:
    """Zero a block's sums. Return its first pixel, counted over all planes, and how many it has."""
    first, pixels = 0, 1
    for axis in range(AXES):
        start, stop = block_range(geometry.blocks[axis], block)
        first, pixels = first * geometry.blocks[axis].stop + start, pixels * (stop - start)
    for index in range(pixels * geometry.channels):
        sums[index] = 0.0
    return first, pixels


@parallel
def route(
    part: Part, dy: Flat, indices: Flat, dx: Flat, geometry: Geometry, buffers: Buffers
) -> None:
    """Send each gradient to the pixel that its index names, and count those that arrive."""
    (depth, height, width), blocks = geometry.axes, geometry.blocks
    channels, sums, arrivals = geometry.channels, buffers.sums, 0
    plane_size = depth.length * height.length * width.length
    for block in range(geometry.bounds[part.number], geometry.bounds[part.number + 1]):
        first, pixels = open_block(geometry, block, sums)
        layers = outputs_reaching(depth, block_range(blocks[1], block))
        rows = outputs_reaching(height, block_range(blocks[2], block))
        first_column, column_stop = outputs_reaching(width, block_range(blocks[3], block))
        for plane in range(*block_range(blocks[0], block)):
            origin = plane * plane_size - first
            start, stop = max(origin, 0), min(origin + plane_size, pixels)
            for layer in range(*layers):
                for row in range(*rows):
                    line = ((plane * depth.outputs + layer) * height.outputs + row) * width.outputs
                    for output in range(line + first_column, line + column_stop):
                        for channel in range(channels):
                            pixel = origin + read(indices, output * channels + channel)
                            # Another block's share goes to a spare slot: a branch would be slower.
                            is_own = (pixel >= start) & (pixel < stop)
                            slot = pixel * channels + channel if is_own else pixels * channels
                            share = read(dy, output * channels + channel)
                            write(sums, slot, read(sums, slot) + share)
                            arrivals += is_own
        for index in range(pixels * channels):
            write(dx, first * channels + index, sums[index])
    buffers.arrivals[0] = arrivals


@compiled
def add_shares(gradient: Flat, divisor: float, sums: Flat, origin: int, window: PoolWindow) -> None:
    """Share an output's gradient, one value per channel, among the pixels of its window."""
    channels = len(gradient)
    for layer in range(window.layers):
        for row in range(window.rows):
            for column in range(window.columns):
                pixel = origin + pixel_at(window, layer, row, column)
                for channel in range(channels):
                    index = pixel * channels + channel
                    share = np.float64(read(gradient, channel)) / divisor
                    write(sums, index, read(sums, index) + share)


@parallel
def spread(part: Part, dy: Flat, dx: Flat, geometry: Geometry, buffers: Buffers) -> None:
    """Share each gradient evenly among the pixels of its window."""
    (depth, height, width), blocks = geometry.axes, geometry.blocks
    channels, sums, fixed = geometry.channels, buffers.sums, geometry.divisor
    for block in range(geometry.bounds[part.number], geometry.bounds[part.number + 1]):
        first, pixels = open_block(geometry, block, sums)
        own_layers, own_rows = block_range(blocks[1], block), block_range(blocks[2], block)
        own_columns = block_range(blocks[3], block)
        layers, rows = outputs_reaching(depth, own_layers), outputs_reaching(height, own_rows)
        columns = outputs_reaching(width, own_columns)
        for plane in range(*block_range(blocks[0], block)):
            origin = plane * depth.length * height.length * width.length - first
            for layer in range(*layers):
                for row in range(*rows):
                    windows = line_of_windows(geometry.axes, layer, row, own_layers, own_rows)
                    line = ((plane * depth.outputs + layer) * height.outputs + row) * width.outputs
                    for column in range(*columns):
                        gradient = dy[(line + column) * channels : (line + column + 1) * channels]
                        window = window_of(windows, width, column, own_columns)
                        add_shares(gradient, fixed or window.counted, sums, origin, window)
        for index in range(pixels * channels):
            write(dx, first * channels + index, sums[index])
