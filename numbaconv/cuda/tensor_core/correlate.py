"""The forward pass and the input gradient: `[output, entry] x [column, entry]`.

Both factors lie in shared memory as lines of one slab, four chunks each.
"""

from functools import cache
from typing import Any

import numpy as np

from numbaconv.cuda.gemm import Grid, locate_block, slice_of, store_row
from numbaconv.cuda.launch import named
from numbaconv.cuda.quads import Patch, divide, int32
from numbaconv.cuda.sweeps import Sweep, locate_output, source_offset
from numbaconv.cuda.tensor_core.instructions import load_matrices
from numbaconv.cuda.tensor_core.pipeline import CHUNK, SLAB_BYTES, Tile, copy_chunk, product_on
from numbaconv.cuda.toolchain import cuda, device_function, kernel


@device_function
def swizzled(buffer: int, line: int, chunk: int) -> int:
    """Two lines fill the banks. Each pair shuffles its chunks, so eight lines never collide."""
    return int32(buffer + line * SLAB_BYTES + (chunk ^ (line >> 1 & 3)) * CHUNK)


@device_function
def load(buffer: int, line: int, half: int) -> tuple:
    lane = cuda.threadIdx.x & 31
    return load_matrices(swizzled(buffer, int32(line + (lane & 15)), int32(2 * half + (lane >> 4))))


@device_function
def column_of(line: int) -> int:
    """A thread gets two sums of every eight lines. In this order, they are four neighbours."""
    return int32(line & ~14 | (line & 6) << 1 | (line & 8) >> 2)


@device_function
def store_band(operands: tuple, row: int, column: int, band: Patch) -> None:
    """Four threads together store sixteen consecutive columns of a row."""
    row, column = (
        int32(row + (cuda.threadIdx.x >> 2 & 7)),
        int32(column + (cuda.threadIdx.x & 3) * 4),
    )
    lower, further = int32(row + 8), int32(column + 16)
    store_row(operands, row, column, band[0][:2] + band[1][:2])
    store_row(operands, row, further, band[2][:2] + band[3][:2])
    store_row(operands, lower, column, band[0][2:] + band[1][2:])
    store_row(operands, lower, further, band[2][2:] + band[3][2:])


@cache
def correlation_kernel(tile: Tile, dtype: np.dtype) -> Any:
    rows, columns, per_chunk = tile.rows, tile.columns, CHUNK // dtype.itemsize

    @device_function
    def copy_window(operands: tuple, buffer: int, depth: int, number: int) -> None:
        source, _, _, _, sweep, grid, (_, group, top, _) = operands
        line, chunk = int32(number >> 2), int32(cuda.threadIdx.x & 3)
        output, entry = int32(top + line), int32(depth + chunk * per_chunk)
        tap, channel = divide(entry, sweep.padded_channels)
        offset, is_inside = source_offset(sweep, locate_output(sweep, output), tap)
        offset = int32(offset + group * sweep.padded_channels.value + channel)
        is_inside &= (output < sweep.outputs) & (entry < grid.entries)
        copy_chunk(swizzled(buffer, line, chunk), source, offset, is_inside)

    @device_function
    def copy_weights(operands: tuple, buffer: int, depth: int, number: int) -> None:
        _, packed, _, _, sweep, grid, (_, group, _, left) = operands
        line, chunk = int32(number >> 2), int32(cuda.threadIdx.x & 3)
        column, entry = int32(left + column_of(line)), int32(depth + chunk * per_chunk)
        offset = int32((group * sweep.columns + column) * grid.entries + entry)
        is_inside = (column < sweep.columns) & (entry < grid.entries)
        copy_chunk(swizzled(buffer, line, chunk), packed, offset, is_inside)

    multiply = product_on(tile, dtype, (copy_window, copy_weights), (load, load), store_band)

    @kernel(launch_bounds=(tile.threads, 2))
    @named(f"tensor_core_{tile}_{dtype}")
    def correlate(
        source: Any, packed: Any, bias: Any, target: tuple, sweep: Sweep, grid: Grid
    ) -> None:
        block = locate_block(grid, rows, columns)
        start, stop = slice_of(grid, block[0], grid.entries)
        multiply((source, packed, bias, target, sweep, grid, block), start, stop)

    return correlate
