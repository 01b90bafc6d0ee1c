"""The fourth rung's core: a matrix product on the tensor cores.

A warp computes 32 columns of two or four bands of 16 rows. The depth goes by in slabs of 64 bytes.
While one slab is multiplied, two more are on their way to shared memory, which the copies reach
without passing through registers. Everything is moved in chunks of 16 bytes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbaconv.core.window import ceil_div
from numbaconv.cuda.intrinsics import advance
from numbaconv.cuda.quads import Patch, four, int32
from numbaconv.cuda.tensor_core import instructions
from numbaconv.cuda.tensor_core.instructions import (
    commit_copies,
    global_address,
    round_to_tf32,
    shared_address,
    start_copy,
)
from numbaconv.cuda.toolchain import cuda, device_function, types

CHUNK, SLAB_BYTES, STAGES = 16, 64, 3
WARP, BAND, WARP_COLUMNS = 32, 16, 32
float32 = types.float32
wait_for_oldest = instructions.wait_for_copies(STAGES - 2)


class Tile(NamedTuple):
    rows: int
    columns: int
    bands: int  # of each warp

    @property
    def threads(self) -> int:
        return self.rows // (BAND * self.bands) * self.columns // WARP_COLUMNS * WARP

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


TILES = Tile(128, 128, 4), Tile(128, 64, 4), Tile(64, 64, 2)


def choose_tile(rows: int, columns: int, copies: int, multiprocessors: int) -> Tile:
    """The tile that should finish `copies` products of this size soonest."""

    def time(tile: Tile) -> float:
        blocks = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns) * copies
        # Fetching a row or a column of a slab takes about as long as multiplying 64 pairs of them.
        step = tile.rows * tile.columns + 64 * (tile.rows + tile.columns)
        return ceil_div(blocks, multiprocessors) * step

    return min(TILES, key=time)


@device_function
def copy_chunk(address: int, array: Any, offset: int, is_inside: bool) -> None:
    """Start to copy a chunk to shared memory, or to fill its place with zeros."""
    source = global_address(advance(array, offset if is_inside else int32(0)))
    start_copy(address, source, int32(CHUNK if is_inside else 0))


def for_each_chunk(copy: Callable, lines: int, tile: Tile) -> Any:
    """`copy(operands, buffer, depth, number)` for this thread's share of a slab's chunks."""
    threads, turns = tile.threads, lines * SLAB_BYTES // CHUNK // tile.threads

    @device_function
    def copy_all(operands: tuple, buffer: int, depth: int) -> None:
        for turn in range(turns):
            copy(operands, buffer, depth, int32(cuda.threadIdx.x + turn * threads))

    return copy_all


def product_on(tile: Tile, dtype: np.dtype, copies: tuple, loads: tuple, finish: Callable) -> Any:
    """The device function `multiply(operands, start, stop)`, over that range of the depth.

    For each factor, `copies` has a function for `for_each_chunk`, and `loads` one that reads four
    registers of 16 lines, `load(buffer, line, half)`, from either half of a slab.
    `finish(operands, row, column, band)` stores a band's sums.
    """
    copy_a = for_each_chunk(copies[0], tile.rows, tile)
    copy_b = for_each_chunk(copies[1], tile.columns, tile)
    load_a, load_b = map(_rounding, loads) if dtype == np.float32 else loads
    mma, slab = instructions.PRODUCTS[dtype.name], SLAB_BYTES // dtype.itemsize
    b_start, stage = tile.rows * SLAB_BYTES, (tile.rows + tile.columns) * SLAB_BYTES
    size, is_tall = STAGES * stage, tile.bands == 4
    warps_across, warp_rows = tile.columns // WARP_COLUMNS, tile.bands * BAND

    @device_function
    def add_band(band: Patch, a: tuple, left: tuple, right: tuple) -> Patch:
        """`left` and `right` each hold two blocks of eight columns."""
        return (
            mma(*(a + (left[0], left[2]) + band[0])),
            mma(*(a + (left[1], left[3]) + band[1])),
            mma(*(a + (right[0], right[2]) + band[2])),
            mma(*(a + (right[1], right[3]) + band[3])),
        )

    @device_function
    def add_half(sums: tuple, buffer: int, row: int, column: int, half: int) -> tuple:
        first, second, third, fourth = sums  # the last two are optimised away if they are not used
        left = load_b(int32(buffer + b_start), column, half)
        right = load_b(int32(buffer + b_start), int32(column + BAND), half)
        first = add_band(first, load_a(buffer, row, half), left, right)
        second = add_band(second, load_a(buffer, int32(row + BAND), half), left, right)
        if is_tall:
            third = add_band(third, load_a(buffer, int32(row + 2 * BAND), half), left, right)
            fourth = add_band(fourth, load_a(buffer, int32(row + 3 * BAND), half), left, right)
        return first, second, third, fourth

    @device_function
    def fetch(operands: tuple, buffer: int, depth: int, stop: int) -> None:
        if depth < stop:
            copy_a(operands, buffer, depth)
            copy_b(operands, int32(buffer + b_start), depth)
        commit_copies()  # even an empty group, so that the count of those under way stays right

    @device_function
    def multiply(operands: tuple, start: int, stop: int) -> None:
        shared = shared_address(cuda.shared.array(size, np.uint8, alignment=128))
        warp = int32(cuda.threadIdx.x >> 5)
        row, column = (
            int32(warp // warps_across * warp_rows),
            int32(warp % warps_across * WARP_COLUMNS),
        )
        sums = four(four(four(float32(0))))

        ready, coming, free = shared, int32(shared + stage), int32(shared + 2 * stage)
        fetch(operands, ready, start, stop)
        fetch(operands, coming, int32(start + slab), stop)
        depth = int32(start)
        while depth < stop:
            wait_for_oldest()
            # Past this, everyone's part of this slab is here, and no one still reads the last.
            cuda.syncthreads()
            fetch(operands, free, int32(depth + 2 * slab), stop)
            sums = add_half(add_half(sums, ready, row, column, 0), ready, row, column, 1)
            ready, coming, free, depth = coming, free, ready, int32(depth + slab)

        finish(operands, row, column, sums[0])
        finish(operands, int32(row + BAND), column, sums[1])
        if is_tall:
            finish(operands, int32(row + 2 * BAND), column, sums[2])
            finish(operands, int32(row + 3 * BAND), column, sums[3])

    return multiply


def _rounding(load: Callable) -> Any:
    """Left to themselves, the tensor cores would cut a float32 short, always toward zero."""

    @device_function
    def load_rounded(buffer: int, line: int, half: int) -> tuple:
        words = load(buffer, line, half)
        return (
            round_to_tf32(words[0])
            + round_to_tf32(words[1])
            + round_to_tf32(words[2])
            + round_to_tf32(words[3])
        )

    return load_rounded
