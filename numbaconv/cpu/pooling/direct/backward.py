"""The input gradients of the pools.

Each part owns some blocks of `dx`. For a block, it visits every output whose window reaches it,
adds up their shares in float64, and writes the sums out once. No two threads touch one cell.
"""

import numpy as np

from numbaconv.cpu.blocks import AXES, block_range
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.pooling.windows import counted, outputs_reaching, tap_steps, window_within
from numbaconv.cpu.simd import read, write
from numbaconv.cpu.threads import parallel


@compiled
def open_block(grid: np.ndarray, block: int, channels: int, sums: np.ndarray) -> tuple[int, int]:
    """Zero a block's sums. Return its first cell, counted over all planes, and how many it has."""
    first, cells = 0, 1
    for axis in range(AXES):
        start, stop = block_range(grid[axis], block)
        first, cells = first * grid[axis].stop + start, cells * (stop - start)
    for index in range(cells * channels):
        sums[index] = 0.0
    return first, cells


@parallel
def route(
    part: int,
    dy: np.ndarray,
    indices: np.ndarray,
    dx: np.ndarray,
    scratch: np.ndarray,
    delivered: np.ndarray,
    axes: np.ndarray,
    grid: np.ndarray,
    bounds: np.ndarray,
    channels: int,
) -> None:
    """Send each gradient to the cell that its index names, and count those that arrive."""
    depth, height, width, sums = axes[1], axes[2], axes[3], scratch[part]
    arrivals = 0
    for block in range(bounds[part], bounds[part + 1]):
        first, cells = open_block(grid, block, channels, sums)
        first_plane, last_plane = block_range(grid[0], block)
        first_layer, last_layer = outputs_reaching(depth, block_range(grid[1], block))
        first_row, last_row = outputs_reaching(height, block_range(grid[2], block))
        first_column, last_column = outputs_reaching(width, block_range(grid[3], block))
        for plane in range(first_plane, last_plane):
            origin = plane * depth.length * height.length * width.length - first
            for layer in range(first_layer, last_layer):
                for row in range(first_row, last_row):
                    line = ((plane * depth.outputs + layer) * height.outputs + row) * width.outputs
                    for output in range(line + first_column, line + last_column):
                        for channel in range(channels):
                            cell = origin + read(indices, output * channels + channel)
                            # Another block's share goes to a spare slot: a branch would be slower.
                            is_own = (cell >= 0) & (cell < cells)
                            slot = cell * channels + channel if is_own else cells * channels
                            share = read(dy, output * channels + channel)
                            write(sums, slot, read(sums, slot) + share)
                            arrivals += is_own
        for index in range(cells * channels):
            write(dx, first * channels + index, sums[index])
    delivered[part] = arrivals


@compiled
def add_shares(
    shares: np.ndarray,
    divisor: float,
    sums: np.ndarray,
    corner: int,
    shape: tuple[int, int, int],
    steps: tuple[int, int, int],
) -> None:
    """Add an output's gradient, one value per channel, to every cell of a window."""
    channels = len(shares)
    for layer in range(shape[0]):
        for row in range(shape[1]):
            for column in range(shape[2]):
                cell = corner + layer * steps[0] + row * steps[1] + column * steps[2]
                for channel in range(channels):
                    index = cell * channels + channel
                    share = np.float64(read(shares, channel)) / divisor
                    write(sums, index, read(sums, index) + share)


@parallel
def spread(
    part: int,
    dy: np.ndarray,
    dx: np.ndarray,
    scratch: np.ndarray,
    axes: np.ndarray,
    grid: np.ndarray,
    bounds: np.ndarray,
    channels: int,
    fixed_divisor: int,
) -> None:
    """Share each gradient evenly among the cells of its window."""
    depth, height, width, steps, sums = axes[1], axes[2], axes[3], tap_steps(axes), scratch[part]
    for block in range(bounds[part], bounds[part + 1]):
        first, cells = open_block(grid, block, channels, sums)
        first_plane, last_plane = block_range(grid[0], block)
        own_layers, own_rows = block_range(grid[1], block), block_range(grid[2], block)
        own_columns = block_range(grid[3], block)
        first_layer, last_layer = outputs_reaching(depth, own_layers)
        first_row, last_row = outputs_reaching(height, own_rows)
        first_column, last_column = outputs_reaching(width, own_columns)
        for plane in range(first_plane, last_plane):
            for layer in range(first_layer, last_layer):
                front, layers = window_within(depth, layer, *own_layers)
                for row in range(first_row, last_row):
                    top, rows = window_within(height, row, *own_rows)
                    counted_lines = float(counted(depth, layer)) * counted(height, row)
                    origin = ((plane * depth.length + front) * height.length + top) * width.length
                    line = ((plane * depth.outputs + layer) * height.outputs + row) * width.outputs
                    for column in range(first_column, last_column):
                        left, columns = window_within(width, column, *own_columns)
                        divisor = fixed_divisor or counted_lines * counted(width, column)
                        shares = dy[(line + column) * channels : (line + column + 1) * channels]
                        corner = origin + left - first
                        add_shares(shares, divisor, sums, corner, (layers, rows, columns), steps)
        for index in range(cells * channels):
            write(dx, first * channels + index, sums[index])
