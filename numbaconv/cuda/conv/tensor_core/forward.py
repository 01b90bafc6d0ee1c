"""The forward pass, and each stride phase of the input gradient, as an implicit GEMM.

    for output, filter:                 # M and N
        for entry:                      # K
            result[output, filter] += im2col[output, entry] * weights[filter, entry]

In shared memory, each output and each filter has a line of BLOCK_K entries: four copies of 16
bytes. The copies are swizzled, so that `ldmatrix` meets no bank conflict.
"""

from functools import cache

import numpy as np

from numbaconv.cuda.common.vectors import Patch
from numbaconv.cuda.conv.implicit_gemm import BlockTile, GemmBlock, store_row
from numbaconv.cuda.conv.tensor_core.copies import BLOCK_K_BYTES, COPY_BYTES, copy_im2col, copy_slot
from numbaconv.cuda.conv.tensor_core.instructions import load_matrices
from numbaconv.cuda.conv.tensor_core.microkernel import Fragment, MmaFactor, mma_kernel
from numbaconv.cuda.runtime.aliases import KernelFunction
from numbaconv.cuda.runtime.compiler import cuda, device_function, int32


@device_function
def swizzled(buffer: int, line: int, slot: int) -> int:
    """Two lines fill the banks. Each pair shuffles its four slots, so eight lines never collide."""
    return int32(buffer + line * BLOCK_K_BYTES + (slot ^ (line >> 1 & 3)) * COPY_BYTES)


@device_function
def load(buffer: int, line: int, half: int) -> Fragment:
    lane = cuda.threadIdx.x & 31
    return load_matrices(swizzled(buffer, int32(line + (lane & 15)), int32(2 * half + (lane >> 4))))


@device_function
def column_of(line: int) -> int:
    """A thread gets two sums of every eight lines. In this order, they are four neighbours."""
    return int32(line & ~14 | (line & 6) << 1 | (line & 8) >> 2)


@device_function
def store_band(block: GemmBlock, top: int, left: int, band: Patch) -> None:
    """Four threads together store sixteen consecutive columns of a row."""
    row, column = int32(top + (cuda.threadIdx.x >> 2 & 7)), int32(left + (cuda.threadIdx.x & 3) * 4)
    lower, further = int32(row + 8), int32(column + 16)
    store_row(block, row, column, band[0][:2] + band[1][:2])
    store_row(block, row, further, band[2][:2] + band[3][:2])
    store_row(block, lower, column, band[0][2:] + band[1][2:])
    store_row(block, lower, further, band[2][2:] + band[3][2:])


@cache
def forward_kernel(dtype: np.dtype, tile: BlockTile) -> KernelFunction:
    per_copy = COPY_BYTES // dtype.itemsize

    @device_function
    def copy_source(block: GemmBlock, buffer: int, k: int, number: int) -> None:
        line, slot = int32(number >> 2), int32(cuda.threadIdx.x & 3)
        output, entry = int32(block.top + line), int32(k + slot * per_copy)
        copy_im2col(swizzled(buffer, line, slot), block, output, entry)

    @device_function
    def copy_weights(block: GemmBlock, buffer: int, k: int, number: int) -> None:
        conv, line, slot = block.conv, int32(number >> 2), int32(cuda.threadIdx.x & 3)
        column, entry = int32(block.left + column_of(line)), int32(k + slot * per_copy)
        offset = int32((block.group * conv.filters + column) * conv.window_size + entry)
        is_inside = (column < conv.filters) & (entry < conv.window_size)
        copy_slot(swizzled(buffer, line, slot), block.given.weights, offset, is_inside)

    a, b = MmaFactor(copy_source, load), MmaFactor(copy_weights, load)
    return mma_kernel(f"tensor_core_{tile}_{dtype}", tile, dtype, a, b, store_band)
