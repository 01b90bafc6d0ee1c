"""The weight gradient as an implicit GEMM, with split-K.

    for split, entry, filter:           # M is the entries and N the filters
        for each output of the split:   # K
            partial_sums[split, entry, filter] += im2col[output, entry] * dy[output, filter]

K is the outputs, but one copy holds the channels of a single output. So both factors lie in shared
memory the other way round, a line for each step of K, and are transposed as they are loaded.
A thread copies the same slot of two or four lines, and keeps a cursor over the outputs for each.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from numbaconv.cuda.common.intrinsics import write_vec4
from numbaconv.cuda.common.vectors import Patch, Vec4
from numbaconv.cuda.conv.implicit_gemm import BlockTile, GemmBlock, partial_sums_offset
from numbaconv.cuda.conv.plain_conv import OutputPixel, PlainConv, locate_output
from numbaconv.cuda.conv.tensor_core.copies import BLOCK_K_BYTES, COPY_BYTES, copy_im2col, copy_slot
from numbaconv.cuda.conv.tensor_core.cursors import (
    WindowEntry,
    locate_entry,
    locate_outputs,
    next_output,
)
from numbaconv.cuda.conv.tensor_core.instructions import load_transposed, load_word
from numbaconv.cuda.conv.tensor_core.microkernel import (
    BAND,
    Fragment,
    MmaPass,
    mma_kernel,
    quarter_of,
)
from numbaconv.cuda.runtime.aliases import DeviceFunction, KernelFunction
from numbaconv.cuda.runtime.compiler import cuda, device_function, int32, uint32


class OutputCursor(NamedTuple):
    outputs: tuple[OutputPixel, ...]  # of this thread's lines
    step: OutputPixel  # BLOCK_K
    entry: WindowEntry  # of its slot, which never changes


@device_function
def advanced(conv: PlainConv, cursor: OutputCursor, turns: int) -> OutputCursor:
    (first, second, third, fourth), step, entry = cursor
    first, second = next_output(conv, first, step), next_output(conv, second, step)
    if turns == 4:
        third, fourth = next_output(conv, third, step), next_output(conv, fourth, step)
    return OutputCursor((first, second, third, fourth), step, entry)


@device_function
def own_slot(slots: int) -> tuple[int, int]:
    """This thread's first step and its slot. A warp copies whole lines, to use whole sectors."""
    return int32(uint32(cuda.threadIdx.x) // slots), int32(cuda.threadIdx.x & (slots - 1))


@cache
def transposed_layout(width: int, itemsize: int, is_b: bool) -> tuple[DeviceFunction, ...]:
    """For a factor whose lines are so many values wide: a slot's address, and a fragment's load."""
    pitch = width * itemsize

    @device_function
    def swizzled(buffer: int, step: int, slot: int) -> int:
        """All lines start in the same bank, so those of one load shuffle their slots apart."""
        shuffle = step & 7 if itemsize == 2 else (step & 3) << 1
        shuffled = int32((step * pitch + shuffle * COPY_BYTES) ^ (slot & 7) * COPY_BYTES)
        return int32(buffer + shuffled + (slot & ~7) * COPY_BYTES)

    @device_function
    def load_halves(buffer: int, first: int, band: int, half: int) -> Fragment:
        across, along = quarter_of(cuda.threadIdx.x >> 3 & 3, is_b)
        step, slot = 8 * along + (cuda.threadIdx.x & 7), ((first + band * BAND) >> 3) + across
        own = swizzled(buffer, int32(step), int32(slot))
        return load_transposed(int32(own + 16 * half * pitch))

    @device_function
    def word(buffer: int, first: int, half: int, number: int) -> Fragment:
        across, along = quarter_of(number, is_b)
        value = int32(first + 8 * across + (cuda.threadIdx.x >> 2 & 7))
        own = swizzled(buffer, int32(cuda.threadIdx.x & 3), int32(value >> 2)) + (value & 3) * 4
        return load_word(int32(own + (8 * half + 4 * along) * pitch))

    @device_function
    def load_words(buffer: int, first: int, band: int, half: int) -> Fragment:
        """`ldmatrix` cannot transpose values of 32 bits."""
        first = int32(first + band * BAND)
        two = word(buffer, first, half, 0) + word(buffer, first, half, 1)
        return two + word(buffer, first, half, 2) + word(buffer, first, half, 3)

    return swizzled, load_halves if itemsize == 2 else load_words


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
    a_address, load_a = transposed_layout(tile.rows, dtype.itemsize, is_b=False)
    b_address, load_b = transposed_layout(tile.columns, dtype.itemsize, is_b=True)
    per_copy, block_k = COPY_BYTES // dtype.itemsize, BLOCK_K_BYTES // dtype.itemsize
    a_slots, b_slots = tile.rows // per_copy, tile.columns // per_copy  # in a line
    a_apart, b_apart = tile.threads // a_slots, tile.threads // b_slots  # a thread's lines
    a_turns, b_turns = block_k // a_apart, block_k // b_apart

    @device_function
    def first_cursor(block: GemmBlock) -> OutputCursor:
        conv, (step, slot) = block.conv, own_slot(a_slots)
        outputs = locate_outputs(conv, int32(block.k_start + step), a_apart)
        entry = locate_entry(conv, int32(block.top + slot * per_copy))
        return OutputCursor(outputs, locate_output(conv, block_k), entry)

    @device_function
    def copy_x(block: GemmBlock, buffer: int, k: int, cursor: OutputCursor) -> OutputCursor:
        conv, (first, slot) = block.conv, own_slot(a_slots)
        has_entry = int32(block.top + slot * per_copy) < conv.window_size
        for turn in range(a_turns):
            step = int32(first + turn * a_apart)
            address, has_output = a_address(buffer, step, slot), k < int32(block.k_stop - step)
            copy_im2col(address, block, cursor.outputs[turn], cursor.entry, has_entry & has_output)
        return advanced(conv, cursor, a_turns)

    @device_function
    def copy_dy(block: GemmBlock, buffer: int, k: int) -> None:
        conv, (first, slot) = block.conv, own_slot(b_slots)
        n = int32(block.left + slot * per_copy)
        for turn in range(b_turns):
            step = int32(first + turn * b_apart)
            offset = int32(int32((k + step) * conv.groups + block.group) * conv.padded_filters + n)
            is_inside = (k < int32(block.k_stop - step)) & (n < conv.filters)
            copy_slot(b_address(buffer, step, slot), block.given.dy, offset, is_inside)

    name = f"tensor_core_weight_{tile}_{dtype}"
    pass_ = MmaPass(name, first_cursor, copy_x, copy_dy, load_a, load_b, store_band)
    return mma_kernel(tile, dtype, pass_)
