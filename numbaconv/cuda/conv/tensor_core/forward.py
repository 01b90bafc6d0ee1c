"""The forward pass, and each stride phase of the input gradient, as an implicit GEMM.

    for output, filter:                 # M and N
        for entry:                      # K
            result[output, filter] += im2col[output, entry] * weights[filter, entry]

In shared memory, each output and each filter has a line of BLOCK_K entries: four copies of 16
bytes. The copies are swizzled, so that `ldmatrix` meets no bank conflict. A thread copies the same
slot of two or four lines, so one cursor over the entries serves them all.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from numbaconv.cuda.common.vectors import Patch
from numbaconv.cuda.conv.implicit_gemm import BlockTile, GemmBlock, store_row
from numbaconv.cuda.conv.plain_conv import OutputPixel
from numbaconv.cuda.conv.tensor_core.copies import BLOCK_K_BYTES, COPY_BYTES, copy_im2col, copy_slot
from numbaconv.cuda.conv.tensor_core.cursors import (
    WindowEntry,
    locate_entry,
    locate_outputs,
    next_entry,
)
from numbaconv.cuda.conv.tensor_core.instructions import load_matrices
from numbaconv.cuda.conv.tensor_core.microkernel import (
    BAND,
    Fragment,
    MmaPass,
    mma_kernel,
    quarter_of,
)
from numbaconv.cuda.runtime.aliases import DeviceFunction, KernelFunction
from numbaconv.cuda.runtime.compiler import cuda, device_function, int32


class EntryCursor(NamedTuple):
    entry: WindowEntry
    step: WindowEntry  # BLOCK_K
    outputs: tuple[OutputPixel, ...]  # of this thread's lines; those unused are optimised away


@device_function
def own_slot() -> tuple[int, int]:
    """This thread's first line, and its slot in each of its lines."""
    return int32(cuda.threadIdx.x >> 2), int32(cuda.threadIdx.x & 3)


@device_function
def swizzled(line: int, slot: int) -> int:
    """Two lines fill the banks. Each pair shuffles its four slots, so eight lines never collide."""
    return int32((line * BLOCK_K_BYTES + (line >> 1 & 3) * COPY_BYTES) ^ slot * COPY_BYTES)


@cache
def fragment_loader(is_b: bool) -> DeviceFunction:
    @device_function
    def load(buffer: int, first: int, band: int, half: int) -> Fragment:
        across, along = quarter_of(cuda.threadIdx.x >> 3 & 3, is_b)
        line = int32(first + 8 * across + (cuda.threadIdx.x & 7))
        own = swizzled(line, int32(2 * half + along))  # the shuffle is the same in every band
        return load_matrices(int32(buffer + own + band * BAND * BLOCK_K_BYTES))

    return load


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
    per_copy, block_k = COPY_BYTES // dtype.itemsize, BLOCK_K_BYTES // dtype.itemsize
    apart = tile.threads * COPY_BYTES // BLOCK_K_BYTES  # the lines between two copies of a thread
    a_turns, b_turns = tile.rows // apart, tile.columns // apart

    @device_function
    def own_entry(k: int) -> int:
        return int32(k + own_slot()[1] * per_copy)

    @device_function
    def own_output(block: GemmBlock, turn: int) -> int:
        return int32(block.top + own_slot()[0] + turn * apart)

    @device_function
    def first_cursor(block: GemmBlock) -> EntryCursor:
        conv = block.conv
        outputs = locate_outputs(conv, own_output(block, 0), apart)
        entry, step = locate_entry(conv, own_entry(block.k_start)), locate_entry(conv, block_k)
        return EntryCursor(entry, step, outputs)

    @device_function
    def copy_source(block: GemmBlock, buffer: int, k: int, cursor: EntryCursor) -> EntryCursor:
        conv, (entry, step, outputs) = block.conv, cursor
        for turn in range(a_turns):
            address = int32(buffer + swizzled(*own_slot()) + turn * apart * BLOCK_K_BYTES)
            is_in_matrix = (own_output(block, turn) < conv.outputs) & (own_entry(k) < block.k_stop)
            copy_im2col(address, block, outputs[turn], entry, is_in_matrix)
        return EntryCursor(next_entry(conv, entry, step), step, outputs)

    @device_function
    def copy_weights(block: GemmBlock, buffer: int, k: int) -> None:
        conv, (line, slot) = block.conv, own_slot()
        own, entry = buffer + swizzled(line, slot), own_entry(k)
        for turn in range(b_turns):
            column = int32(block.left + column_of(line) + turn * apart)
            offset = int32((block.group * conv.filters + column) * conv.window_size + entry)
            is_inside = (column < conv.filters) & (entry < block.k_stop)
            address = int32(own + turn * apart * BLOCK_K_BYTES)
            copy_slot(address, block.given.weights, offset, is_inside)

    name = f"tensor_core_{tile}_{dtype}"
    load_a, load_b = fragment_loader(is_b=False), fragment_loader(is_b=True)
    pass_ = MmaPass(name, first_cursor, copy_source, copy_weights, load_a, load_b, store_band)
    return mma_kernel(tile, dtype, pass_)
