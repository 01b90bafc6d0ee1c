"""The weight gradient as an implicit GEMM, with split-K.

    for split, entry, filter:           # M is the entries and N the filters
        for each output of the split:   # K
            partial_sums[split, entry, filter] += im2col[output, entry] * dy[output, filter]

K is the outputs, but one copy holds the channels of a single output. So both factors lie in shared
memory the other way round, a line for each step of K, and are transposed as they are loaded.
"""

from functools import cache

import numpy as np

from numbaconv.cuda.common.intrinsics import write_vec4
from numbaconv.cuda.common.vectors import Patch, Vec4
from numbaconv.cuda.conv.implicit_gemm import BlockTile, GemmBlock, partial_sums_offset
from numbaconv.cuda.conv.tensor_core.copies import COPY_BYTES, copy_im2col, copy_slot
from numbaconv.cuda.conv.tensor_core.instructions import load_transposed, load_word
from numbaconv.cuda.conv.tensor_core.microkernel import Fragment, MmaFactor, mma_kernel
from numbaconv.cuda.runtime.aliases import DeviceFunction, KernelFunction
from numbaconv.cuda.runtime.compiler import cuda, device_function, int32, uint32


@device_function
def copy_x(address: int, block: GemmBlock, output: int, row: int) -> None:
    copy_im2col(address, block, output, int32(block.top + row))


@device_function
def copy_dy(address: int, block: GemmBlock, output: int, column: int) -> None:
    conv, n = block.conv, int32(block.left + column)
    offset = int32(int32(output * conv.groups + block.group) * conv.padded_filters + n)
    copy_slot(address, block.given.dy, offset, (output < conv.outputs) & (n < conv.filters))


@cache
def transposed_factor(copy_from: DeviceFunction, width: int, itemsize: int) -> MmaFactor:
    """A factor whose lines are so many values wide. `copy_from` is `copy_x` or `copy_dy`."""
    per_copy, pitch = COPY_BYTES // itemsize, width * itemsize
    slots = pitch // COPY_BYTES

    @device_function
    def swizzled(buffer: int, step: int, slot: int) -> int:
        """All lines start in the same bank, so those of one load shuffle their slots apart."""
        shuffle = step & 7 if itemsize == 2 else (step & 3) << 1
        return int32(buffer + step * pitch + (slot ^ shuffle) * COPY_BYTES)

    @device_function
    def copy(block: GemmBlock, buffer: int, k: int, number: int) -> None:
        step, slot = int32(uint32(number) // slots), int32(cuda.threadIdx.x & (slots - 1))
        copy_from(swizzled(buffer, step, slot), block, int32(k + step), int32(slot * per_copy))

    @device_function
    def load_halves(buffer: int, first: int, half: int) -> Fragment:
        lane = cuda.threadIdx.x & 31
        step, slot = 16 * half + (lane & 7) + (lane >> 4) * 8, (first >> 3) + (lane >> 3 & 1)
        return load_transposed(swizzled(buffer, int32(step), int32(slot)))

    @device_function
    def word(buffer: int, step: int, value: int) -> Fragment:
        return load_word(int32(swizzled(buffer, step, int32(value >> 2)) + (value & 3) * 4))

    @device_function
    def load_words(buffer: int, first: int, half: int) -> Fragment:
        """`ldmatrix` cannot transpose values of 32 bits."""
        step = int32(8 * half + (cuda.threadIdx.x & 3))
        value = int32(first + (cuda.threadIdx.x >> 2 & 7))
        later, further = int32(step + 4), int32(value + 8)
        near = word(buffer, step, value) + word(buffer, step, further)
        return near + word(buffer, later, value) + word(buffer, later, further)

    return MmaFactor(copy, load_halves if itemsize == 2 else load_words)


@device_function
def store_pair(block: GemmBlock, row: int, column: int, pair: tuple) -> None:
    """Two filters of one entry. Four threads together fill a sector."""
    entry, n = int32(block.top + row), int32(block.left + column)
    if entry < block.conv.window_size and n < block.conv.filters:
        write_vec4(block.given.partial_sums, uint32(partial_sums_offset(block, entry, n)), pair)


@device_function
def store_pairs(block: GemmBlock, row: int, column: int, sums: Vec4) -> None:
    store_pair(block, row, column, sums[:2])
    store_pair(block, int32(row + 8), column, sums[2:])


@device_function
def store_band(block: GemmBlock, top: int, left: int, band: Patch) -> None:
    row, column = int32(top + (cuda.threadIdx.x >> 2 & 7)), int32(left + (cuda.threadIdx.x & 3) * 2)
    store_pairs(block, row, column, band[0])
    store_pairs(block, row, int32(column + 8), band[1])
    store_pairs(block, row, int32(column + 16), band[2])
    store_pairs(block, row, int32(column + 24), band[3])


@cache
def weight_gradient_kernel(dtype: np.dtype, tile: BlockTile) -> KernelFunction:
    a = transposed_factor(copy_x, tile.rows, dtype.itemsize)
    b = transposed_factor(copy_dy, tile.columns, dtype.itemsize)
    return mma_kernel(f"tensor_core_weight_{tile}_{dtype}", tile, dtype, a, b, store_band)
