"""One tile of C = A x B on the tensor cores, with a multistage pipeline of asynchronous copies.

    for each tile of C, and each split of K:            # a block each
        set a cursor at k_start                         # in each thread
        start to copy the first two stages of A and B to shared memory
        for k in range(k_start, k_stop, BLOCK_K):       # BLOCK_K is 64 bytes
            wait for the oldest stage, and at a barrier
            start to copy the stage after the next, and advance the cursor
            for each half of the stage, and each band of 16 rows:       # in each warp
                load fragments of A and B, and `mma` them into the band's sums
        store the sums

A warp computes 32 columns of two or four bands. Addresses in shared memory are in bytes.
"""

from typing import NamedTuple

import numpy as np

from numbaconv.cuda.common.vectors import Patch, splat
from numbaconv.cuda.conv.implicit_gemm import BlockTile, GemmArrays, GemmBlock, TileGrid, own_block
from numbaconv.cuda.conv.plain_conv import PlainConv
from numbaconv.cuda.conv.tensor_core import instructions
from numbaconv.cuda.conv.tensor_core.copies import BLOCK_K_BYTES
from numbaconv.cuda.runtime.aliases import DeviceFunction, KernelFunction
from numbaconv.cuda.runtime.compiler import cuda, device_function, int32, named_kernel

STAGES, BAND, WARP_COLUMNS = 3, 16, 32
wait_for_oldest, wait_for_all = map(instructions.wait_for_copies, (STAGES - 2, 0))

Cursor = tuple  # each pass has a record of its own
Fragment = tuple[int, ...]  # a thread's four registers of 16 rows of A, or of 16 columns of B
WarpSums = tuple[Patch, Patch, Patch, Patch]  # a thread's share of each band


class MmaPass(NamedTuple):
    """What differs between the passes. `buffer` is the address of A or of B in one stage."""

    name: str
    # (block) -> this thread's cursor in A, at the block's first stage
    first_cursor: DeviceFunction
    # (block, buffer, k, cursor) starts this thread's copies of a stage -> the cursor at the next
    copy_a: DeviceFunction
    # (block, buffer, k) does so for B, which is a plain matrix and needs no cursor
    copy_b: DeviceFunction
    # (buffer, first, band, half) -> a fragment of a warp whose rows or columns start at `first`
    load_a: DeviceFunction
    load_b: DeviceFunction
    # (block, row, column, band) stores this thread's share of a band
    store_band: DeviceFunction


@device_function
def quarter_of(number: int, is_b: bool) -> tuple[int, int]:
    """Which 8 rows or columns, and which 16 bytes of K, a fragment's register 0 to 3 holds.

    `mma` takes neighbouring registers: four of A, or two of B. Any other order would cost moves.
    """
    low, high = int32(number & 1), int32(number >> 1)
    return (high, low) if is_b else (low, high)


def rounding_to_tf32(load: DeviceFunction) -> DeviceFunction:
    """Left to themselves, the tensor cores would cut a float32 short, always toward zero."""
    rounded = instructions.round_to_tf32  # it returns a tuple of one word

    @device_function
    def load_rounded(buffer: int, first: int, band: int, half: int) -> Fragment:
        words = load(buffer, first, band, half)
        return rounded(words[0]) + rounded(words[1]) + rounded(words[2]) + rounded(words[3])

    return load_rounded


def mma_kernel(tile: BlockTile, dtype: np.dtype, pass_: MmaPass) -> KernelFunction:
    name, first_cursor, copy_a, copy_b, load_a, load_b, store = pass_
    rows, columns, threads = tile.rows, tile.columns, tile.threads
    if dtype == np.float32:
        load_a, load_b = rounding_to_tf32(load_a), rounding_to_tf32(load_b)
    mma, block_k = instructions.PRODUCTS[dtype.name], BLOCK_K_BYTES // dtype.itemsize
    b_start, stage = rows * BLOCK_K_BYTES, (rows + columns) * BLOCK_K_BYTES
    size, has_four_bands = STAGES * stage, tile.patches == 4
    warps_across, warp_rows = columns // WARP_COLUMNS, tile.patches * BAND

    @device_function
    def add_band(band: Patch, a: Fragment, left: Fragment, right: Fragment) -> Patch:
        """`left` and `right` each hold two blocks of eight columns of B."""
        return (
            mma(*(a + left[:2] + band[0])),
            mma(*(a + left[2:] + band[1])),
            mma(*(a + right[:2] + band[2])),
            mma(*(a + right[2:] + band[3])),
        )

    @device_function
    def add_half(sums: WarpSums, buffer: int, row: int, column: int, half: int) -> WarpSums:
        first, second, third, fourth = sums  # the last two are optimised away if they are not used
        left = load_b(int32(buffer + b_start), column, 0, half)
        right = load_b(int32(buffer + b_start), column, 1, half)
        first = add_band(first, load_a(buffer, row, 0, half), left, right)
        second = add_band(second, load_a(buffer, row, 1, half), left, right)
        if has_four_bands:
            third = add_band(third, load_a(buffer, row, 2, half), left, right)
            fourth = add_band(fourth, load_a(buffer, row, 3, half), left, right)
        return first, second, third, fourth

    @device_function
    def start_stage(block: GemmBlock, buffer: int, k: int, cursor: Cursor) -> Cursor:
        """Past the end of K it fills a stage with zeros, so that the main loop has no branch."""
        cursor = copy_a(block, buffer, k, cursor)
        copy_b(block, int32(buffer + b_start), k)
        instructions.commit_copies()
        return cursor

    @named_kernel(name, threads)
    def gemm(given: GemmArrays, conv: PlainConv, grid: TileGrid) -> None:
        stages = cuda.shared.array(size, np.uint8, alignment=128)
        block = own_block(given, conv, grid, rows, columns, True)
        warp, sums = int32(cuda.threadIdx.x >> 5), splat(splat(splat(np.float32(0))))
        row = int32(warp // warps_across * warp_rows)
        column = int32(warp % warps_across * WARP_COLUMNS)

        k, ready = block.k_start, instructions.shared_address(stages)
        coming, free = int32(ready + stage), int32(ready + 2 * stage)
        cursor = start_stage(block, ready, k, first_cursor(block))
        cursor = start_stage(block, coming, int32(k + block_k), cursor)
        while k < block.k_stop:
            wait_for_oldest()
            # Past this, everyone's part of this stage is here, and no one still reads the last.
            cuda.syncthreads()
            cursor = start_stage(block, free, int32(k + 2 * block_k), cursor)
            sums = add_half(add_half(sums, ready, row, column, 0), ready, row, column, 1)
            ready, coming, free, k = coming, free, ready, int32(k + block_k)
        wait_for_all()  # no copy may outlive the block's shared memory

        store(block, row, column, sums[0])
        store(block, int32(row + BAND), column, sums[1])
        if has_four_bands:
            store(block, int32(row + 2 * BAND), column, sums[2])
            store(block, int32(row + 3 * BAND), column, sums[3])

    return gemm
