"""One tile of C = A x B, by register tiling, with double buffering in shared memory.

    for each tile of C, and each split of K:            # a block each
        fetch the first BLOCK_K steps of A and B into registers
        for k in range(k_start, k_stop, BLOCK_K):
            stash the fetched values in one of two shared buffers, and wait at a barrier
            fetch the next BLOCK_K steps                # they arrive during the loop below
            for step in range(BLOCK_K):                 # unrolled
                sums += outer(a[step, own rows], b[step, own columns])
        store the sums

A thread keeps its sums in registers, as one, two or four patches of 4x4. Its patches lie half a
tile apart, so that neighbouring threads read neighbouring vec4s (fours of values) of shared memory:

    +-------------+--------------+
    | top_left    | top_right    |      one patch:    top_left
    +-------------+--------------+      two patches:  top_left and bottom_left
    | bottom_left | bottom_right |      four patches: all
    +-------------+--------------+

A block has twice as many threads as its tile has rows. So BLOCK_K steps of A are one vec4 for each
thread to fetch. Those of B are too if the tile is square; if it is narrower, only some fetch B.
"""

from typing import NamedTuple

import numpy as np

from numbaconv.cuda.common.intrinsics import advance, read_vec4, zero_for
from numbaconv.cuda.common.vectors import Patch, add_outer, splat
from numbaconv.cuda.conv.gemm.staging import place_across_k, stash_across_k
from numbaconv.cuda.conv.implicit_gemm import BlockTile, GemmArrays, TileGrid, own_block
from numbaconv.cuda.conv.plain_conv import PlainConv
from numbaconv.cuda.runtime.aliases import DeviceFunction, KernelFunction, Pointer
from numbaconv.cuda.runtime.compiler import cuda, device_function, int32, named_kernel, uint32

BLOCK_K = 8

ThreadSums = tuple[Patch, Patch, Patch, Patch]  # those that a tile does not use are optimised away


class GemmPass(NamedTuple):
    """What differs between the passes. `block` is a `GemmBlock`: the arrays, and this tile."""

    name: str
    # (block, k, zero) -> this thread's vec4s of A and of B, for the steps from `k` on
    fetch: DeviceFunction
    # `stash_along_k` or `stash_across_k`, to suit the way that A was fetched. B is always across.
    stash_a: DeviceFunction
    # (block, row, column, patch) stores 4x4 sums; the row and the column count within the tile
    store_patch: DeviceFunction
    may_split: bool  # whether its kernel can take one split of K


def gemm_kernel(tile: BlockTile, dtype: np.dtype, pass_: GemmPass) -> KernelFunction:
    """A kernel for one tile and one pass. To Numba, all the variables out here are constants."""
    name, fetch, stash_a, store_patch, may_split = pass_
    sum_type, rows, columns = dtype.type, tile.rows, tile.columns
    has_bottom, has_right = tile.patches >= 2, tile.patches == 4
    half_down, half_across = rows // 2, columns // 2
    threads_across = columns // (8 if has_right else 4)
    # Four spare values shift each step by four banks, so a warp's stores never collide.
    a_pitch, b_pitch = rows + 4, columns + 4
    a_size, b_size = 2 * BLOCK_K * a_pitch, 2 * BLOCK_K * b_pitch

    @device_function
    def one_step(sums: ThreadSums, a: Pointer, b: Pointer, step: int) -> ThreadSums:
        """`a` and `b` point at this thread's first row and first column, in step 0."""
        top_left, top_right, bottom_left, bottom_right = sums
        top, left = read_vec4(a, step * a_pitch), read_vec4(b, step * b_pitch)
        top_left = add_outer(top_left, top, left)
        if has_bottom:
            bottom = read_vec4(a, step * a_pitch + half_down)
            bottom_left = add_outer(bottom_left, bottom, left)
            if has_right:
                right = read_vec4(b, step * b_pitch + half_across)
                top_right = add_outer(top_right, top, right)
                bottom_right = add_outer(bottom_right, bottom, right)
        return top_left, top_right, bottom_left, bottom_right

    all_steps = unrolled(one_step, BLOCK_K)

    @named_kernel(name, tile.threads)
    def gemm(given: GemmArrays, conv: PlainConv, grid: TileGrid) -> None:
        a = cuda.shared.array(a_size, sum_type, alignment=16)  # [buffer, step, row]
        b = cuda.shared.array(b_size, sum_type, alignment=16)  # [buffer, step, column]
        block = own_block(given, conv, grid, rows, columns, may_split)
        thread, zero = uint32(cuda.threadIdx.x), zero_for(a)
        row, column = int32(thread // threads_across * 4), int32(thread % threads_across * 4)
        sums = splat(splat(splat(zero)))  # four patches, each of four rows of four zeros

        k = block.k_start
        a_values, b_values = fetch(block, k, zero)
        while k < block.k_stop:
            # `k & BLOCK_K` is 0 and BLOCK_K in turn, so the two buffers alternate.
            a_start, b_start = int32((k & BLOCK_K) * a_pitch), int32((k & BLOCK_K) * b_pitch)
            stash_a(a, a_start, a_pitch, a_values)
            if rows == columns or place_across_k()[0] < columns:
                stash_across_k(b, b_start, b_pitch, b_values)
            # One barrier is enough: whoever passes it is done with the buffer that is filled next.
            cuda.syncthreads()
            k = int32(k + BLOCK_K)
            a_values, b_values = fetch(block, k, zero)  # the last of these is never used
            own_a, own_b = advance(a, int32(a_start + row)), advance(b, int32(b_start + column))
            sums = all_steps(sums, own_a, own_b, 0)

        if may_split and has_right:  # no register is left to keep the block through the loop
            block = own_block(given, conv, grid, rows, columns, may_split)
        top_left, top_right, bottom_left, bottom_right = sums
        store_patch(block, row, column, top_left)
        if has_bottom:
            store_patch(block, int32(row + half_down), column, bottom_left)
        if has_right:
            store_patch(block, row, int32(column + half_across), top_right)
            store_patch(block, int32(row + half_down), int32(column + half_across), bottom_right)

    return gemm


def unrolled(step: DeviceFunction, count: int) -> DeviceFunction:
    """`count` steps in a row, a power of two, with no loop. Numba has no `#pragma unroll`."""
    if count == 1:
        return step
    half, middle = unrolled(step, count // 2), count // 2

    @device_function
    def both_halves(sums: ThreadSums, a: Pointer, b: Pointer, first: int) -> ThreadSums:
        return half(half(sums, a, b, first), a, b, first + middle)

    return both_halves
