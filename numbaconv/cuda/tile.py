"""The third rung's core: a matrix product on a register tile.

A block computes a tile of the product, and each thread up to four 4x4 patches of that, in
registers. The depth goes by in slabs of eight. While one slab is multiplied out of shared memory,
the next is on its way from global memory, to the other of two buffers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbaconv.core.window import ceil_div
from numbaconv.cuda.intrinsics import advance, read_quad, write, write_quad, zero_for
from numbaconv.cuda.quads import Patch, Quad, add_outer, four, int32, uint32
from numbaconv.cuda.toolchain import cuda, device_function

SLAB = 8

Sums = tuple[Patch, Patch, Patch, Patch]  # those that a tile does not use are optimised away


class Tile(NamedTuple):
    rows: int
    columns: int
    patches_down: int  # of each thread: one or two, half a tile apart
    patches_across: int

    @property
    def threads(self) -> int:
        return 2 * self.rows  # so that each fetches one quad of `a` for a slab

    @property
    def is_square(self) -> bool:
        """Then each thread fetches a quad of `b` too; otherwise only the first threads do."""
        return self.rows == self.columns

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


FLOAT32_TILES = Tile(128, 128, 2, 2), Tile(128, 64, 2, 1), Tile(64, 64, 2, 1), Tile(128, 32, 1, 1)
FLOAT64_TILES = FLOAT32_TILES[2:]  # a float64 takes two registers


@device_function
def place_along_depth() -> tuple[int, int]:
    """The row, and the first of four steps of depth, that this thread fetches in every slab."""
    return int32(cuda.threadIdx.x >> 1), int32((cuda.threadIdx.x & 1) * 4)


@device_function
def place_across() -> tuple[int, int]:
    """The first of four rows or columns, and the step of depth, that this thread fetches."""
    return int32((cuda.threadIdx.x >> 3) * 4), int32(cuda.threadIdx.x & 7)


@device_function
def stash_along_depth(slab: Any, start: int, pitch: int, quad: Quad) -> None:
    row, step = place_along_depth()
    own = advance(slab, int32(start + step * pitch + row))
    write(own, 0, quad[0])
    write(own, pitch, quad[1])
    write(own, 2 * pitch, quad[2])
    write(own, 3 * pitch, quad[3])


@device_function
def stash_across(slab: Any, start: int, pitch: int, quad: Quad) -> None:
    first, step = place_across()
    write_quad(slab, uint32(start + step * pitch + first), quad)


def product_on(
    tile: Tile, dtype: np.dtype, fetch: Callable, stash_a: Callable, finish: Callable
) -> Any:
    """The device function `multiply(operands, start, stop)`, over that range of the depth.

    `fetch(operands, depth, zero)` returns this thread's quads of `a` and `b` for the slab that
    starts at `depth`, and `finish(operands, row, column, patch)` stores a patch of the tile.
    """
    sum_type, columns, is_square = dtype.type, tile.columns, tile.is_square
    is_tall, is_wide = tile.patches_down == 2, tile.patches_across == 2
    lower, further = tile.rows // 2, columns // 2
    threads_across = columns // (4 * tile.patches_across)
    # Four spare values shift each line by four banks, so a warp's stores never collide.
    a_pitch, b_pitch = tile.rows + 4, columns + 4
    a_both, b_both = 2 * SLAB * a_pitch, 2 * SLAB * b_pitch

    @device_function
    def one_step(sums: Sums, a: Any, b: Any, step: int) -> Sums:
        top_left, top_right, bottom_left, bottom_right = sums
        a_slot, b_slot = step * a_pitch, step * b_pitch
        top, left = read_quad(a, a_slot), read_quad(b, b_slot)
        top_left = add_outer(top_left, top, left)
        if is_tall:
            bottom = read_quad(a, a_slot + lower)
            bottom_left = add_outer(bottom_left, bottom, left)
            if is_wide:
                right = read_quad(b, b_slot + further)
                top_right = add_outer(top_right, top, right)
                bottom_right = add_outer(bottom_right, bottom, right)
        return top_left, top_right, bottom_left, bottom_right

    all_steps = unrolled(one_step, SLAB)

    @device_function
    def multiply(operands: tuple, start: int, stop: int) -> None:
        a = cuda.shared.array(a_both, sum_type, alignment=16)
        b = cuda.shared.array(b_both, sum_type, alignment=16)
        thread, zero = uint32(cuda.threadIdx.x), zero_for(a)
        row, column = int32(thread // threads_across * 4), int32(thread % threads_across * 4)
        sums = four(four(four(zero)))

        a_quad, b_quad = fetch(operands, start, zero)
        depth = int32(start)
        while depth < stop:
            a_start, b_start = int32((depth & SLAB) * a_pitch), int32((depth & SLAB) * b_pitch)
            stash_a(a, a_start, a_pitch, a_quad)
            if is_square or place_across()[0] < columns:
                stash_across(b, b_start, b_pitch, b_quad)
            # One barrier is enough: whoever passes it is done with the buffer that is filled next.
            cuda.syncthreads()
            depth = int32(depth + SLAB)
            a_quad, b_quad = fetch(operands, depth, zero)
            sums = all_steps(
                sums, advance(a, int32(a_start + row)), advance(b, int32(b_start + column)), 0
            )

        finish(operands, row, column, sums[0])
        if is_tall:
            finish(operands, int32(row + lower), column, sums[2])
        if is_wide:
            finish(operands, row, int32(column + further), sums[1])
            finish(operands, int32(row + lower), int32(column + further), sums[3])

    return multiply


def unrolled(step: Callable, count: int) -> Callable:
    """`count` steps in a row, a power of two, with no loop. Numba has no `#pragma unroll`."""
    if count == 1:
        return step
    half, middle = unrolled(step, count // 2), count // 2

    @device_function
    def both_halves(sums: Sums, a: Any, b: Any, first: int) -> Sums:
        return half(half(sums, a, b, first), a, b, first + middle)

    return both_halves


def choose_tile(
    rows: int, columns: int, copies: int, dtype: np.dtype, multiprocessors: int
) -> Tile:
    """The tile that should finish `copies` products of this size soonest."""

    def time(tile: Tile) -> float:
        blocks = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns) * copies
        # A quad from shared memory takes about as long as six multiply-adds.
        patches = tile.patches_down * tile.patches_across
        step = 16 * patches + 6 * (tile.patches_down + tile.patches_across)
        return ceil_div(blocks, multiprocessors) * tile.threads * step

    return min(FLOAT32_TILES if dtype == np.float32 else FLOAT64_TILES, key=time)
