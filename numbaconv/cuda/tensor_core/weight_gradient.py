"""The weight gradient: `[entry, output] x [output, column]`.

The depth is the outputs, but a chunk holds the channels of one. So both factors lie in shared
memory the other way round, a line for each step, and are transposed as they are loaded.
"""

from functools import cache
from typing import Any

import numpy as np

from numbaconv.cuda.gemm import Grid, locate_block, slice_of
from numbaconv.cuda.intrinsics import write_quad
from numbaconv.cuda.launch import named
from numbaconv.cuda.quads import Patch, divide, int32, uint32
from numbaconv.cuda.sweeps import Sweep, locate_output, source_offset
from numbaconv.cuda.tensor_core.instructions import load_transposed, load_word
from numbaconv.cuda.tensor_core.pipeline import CHUNK, Tile, copy_chunk, product_on
from numbaconv.cuda.toolchain import cuda, device_function, kernel


@cache
def factor(width: int, itemsize: int) -> tuple[Any, Any]:
    """For a factor so many values wide: where a slab's chunk goes, and how a warp loads from it."""
    per_chunk, pitch = CHUNK // itemsize, width * itemsize
    chunks = pitch // CHUNK

    @device_function
    def swizzled(buffer: int, step: int, chunk: int) -> int:
        """All lines start in the same bank, so those of one load shuffle their chunks apart."""
        shuffle = step & 7 if itemsize == 2 else (step & 3) << 1
        return int32(buffer + step * pitch + (chunk ^ shuffle) * CHUNK)

    @device_function
    def locate(buffer: int, number: int) -> tuple[int, int, int]:
        """A chunk's address, its step of the depth, and its first value along the line."""
        step, chunk = int32(uint32(number) // chunks), int32(cuda.threadIdx.x & (chunks - 1))
        return swizzled(buffer, step, chunk), step, int32(chunk * per_chunk)

    @device_function
    def load_halves(buffer: int, first: int, half: int) -> tuple:
        lane = cuda.threadIdx.x & 31
        step, chunk = 16 * half + (lane & 7) + (lane >> 4) * 8, (first >> 3) + (lane >> 3 & 1)
        return load_transposed(swizzled(buffer, int32(step), int32(chunk)))

    @device_function
    def word(buffer: int, step: int, value: int) -> tuple:
        return load_word(int32(swizzled(buffer, step, int32(value >> 2)) + (value & 3) * 4))

    @device_function
    def load_words(buffer: int, first: int, half: int) -> tuple:
        """`ldmatrix` cannot transpose values of 32 bits."""
        step, value = (
            int32(8 * half + (cuda.threadIdx.x & 3)),
            int32(first + (cuda.threadIdx.x >> 2 & 7)),
        )
        deeper, further = int32(step + 4), int32(value + 8)
        near = word(buffer, step, value) + word(buffer, step, further)
        return near + word(buffer, deeper, value) + word(buffer, deeper, further)

    return locate, load_halves if itemsize == 2 else load_words


@device_function
def store_pair(operands: tuple, row: int, column: int, pair: tuple) -> None:
    """Into `[slice, group, entry, column]`. Four threads together fill a sector."""
    _, _, sums, sweep, grid, (piece, group, top, left) = operands
    entry, column = int32(top + row), int32(left + column)
    if entry < grid.entries and column < sweep.columns:
        line = int32((piece * sweep.groups + group) * grid.entries + entry)
        write_quad(sums, uint32(line * sweep.padded_columns + column), pair)


@device_function
def store_block(operands: tuple, row: int, column: int, sums: tuple) -> None:
    store_pair(operands, row, column, sums[:2])
    store_pair(operands, int32(row + 8), column, sums[2:])


@device_function
def store_band(operands: tuple, row: int, column: int, band: Patch) -> None:
    row, column = (
        int32(row + (cuda.threadIdx.x >> 2 & 7)),
        int32(column + (cuda.threadIdx.x & 3) * 2),
    )
    store_block(operands, row, column, band[0])
    store_block(operands, row, int32(column + 8), band[1])
    store_block(operands, row, int32(column + 16), band[2])
    store_block(operands, row, int32(column + 24), band[3])


@cache
def weight_gradient_kernel(tile: Tile, dtype: np.dtype) -> Any:
    rows, columns = tile.rows, tile.columns
    (locate_x, load_x), (locate_dy, load_dy) = (factor(each, dtype.itemsize) for each in tile[:2])

    @device_function
    def copy_window(operands: tuple, buffer: int, depth: int, number: int) -> None:
        x, _, _, sweep, grid, (_, group, top, _) = operands
        address, step, own = locate_x(buffer, number)
        output, entry = int32(depth + step), int32(top + own)
        tap, channel = divide(entry, sweep.padded_channels)
        offset, is_inside = source_offset(sweep, locate_output(sweep, output), tap)
        offset = int32(offset + group * sweep.padded_channels.value + channel)
        copy_chunk(
            address, x, offset, is_inside & (output < sweep.outputs) & (entry < grid.entries)
        )

    @device_function
    def copy_gradients(operands: tuple, buffer: int, depth: int, number: int) -> None:
        _, dy, _, sweep, _, (_, group, _, left) = operands
        address, step, own = locate_dy(buffer, number)
        output, column = int32(depth + step), int32(left + own)
        offset = int32(int32(output * sweep.groups + group) * sweep.padded_columns + column)
        copy_chunk(address, dy, offset, (output < sweep.outputs) & (column < sweep.columns))

    multiply = product_on(tile, dtype, (copy_window, copy_gradients), (load_x, load_dy), store_band)

    @kernel(launch_bounds=(tile.threads, 2))
    @named(f"tensor_core_weight_{tile}_{dtype}")
    def sum_slices(x: Any, dy: Any, sums: Any, sweep: Sweep, grid: Grid) -> None:
        block = locate_block(grid, rows, columns)
        start, stop = slice_of(grid, block[0], sweep.outputs)
        multiply((x, dy, sums, sweep, grid, block), start, stop)

    return sum_slices
