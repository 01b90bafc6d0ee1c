"""The packing kernel: a transpose through a tile of shared memory.

    for each tile:                              # a block each
        thread i of each warp finds the offsets of the tile's row i and column i
        for each element, in the array's order:
            tile[row, column] = array[row's offset + column's offset], or zero
        for each element, in the copy's order:
            copy[row's offset + column] = tile[row, column]

Only a row or a column is ever taken apart into its axes. An element gets its offsets by shuffles.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.cuda.common.coalescing import WARP, WHOLE_WARP
from numbaconv.cuda.common.fast_divmod import fast_divmod
from numbaconv.cuda.common.intrinsics import like, read, write, zero_for
from numbaconv.cuda.conv.packing.tap_order import UNCHANGED, TapOrder, sorted_offset
from numbaconv.cuda.conv.packing.tiling import PackedAxis, Side, Tiling, count_elements
from numbaconv.cuda.runtime.aliases import DeviceArray, KernelFunction, Pointer, Scalar
from numbaconv.cuda.runtime.compiler import cuda, device_function, int32, named_kernel, uint32
from numbaconv.cuda.runtime.launch import GpuLaunch, Runtime, as_int32

TILE_WORDS = WARP * (WARP + 1)
LEAST_SHARE = 16  # a thread copies so many elements, if the tile has them
LOADS_IN_FLIGHT = 4  # of one thread
NOWHERE = -1


class OwnOffsets(NamedTuple):
    """What a thread knows of the tile's row and column that have its number."""

    lane: int  # that number: its place in its warp
    line: int  # in the array, of whichever is a line that is read
    element: int  # in the array, of the other
    row_in_copy: int


@device_function
def offsets_of(side: Side, number: int) -> tuple[int, int]:
    """A row's or a column's offsets in the array and in the copy. Padding is in no array."""
    (outer, middle, inner), steps = side.axes, side.copy_steps
    rest, k = fast_divmod(number, inner.length)
    i, j = fast_divmod(rest, middle.length)
    is_filled = (i < outer.filled) & (j < middle.filled) & (k < inner.filled)
    in_array = i * outer.step + j * middle.step + k * inner.step if is_filled else NOWHERE
    return int32(in_array), int32(i * steps[0] + j * steps[1] + k * steps[2])


@device_function
def skewed(tiling: Tiling, word: int) -> int:
    return int32(word + fast_divmod(word, tiling.skew)[0])


@device_function
def shuffle(value: int, lane: int) -> int:
    return cuda.shfl_sync(WHOLE_WARP, value, lane)


@device_function
def fetch(array: Pointer, one: int, other: int, zero: Scalar) -> Scalar:
    """The element at the sum of two offsets, or zero if either is `NOWHERE`."""
    return like(zero, read(array, uint32(one + other))) if int32(one | other) >= 0 else zero


@device_function
def read_tile(array: Pointer, tile: Pointer, tiling: Tiling, own: OwnOffsets, lines: int) -> None:
    walk, zero, threads = tiling.reading, zero_for(tile), int32(cuda.blockDim.x)
    if walk.line.value == WARP:  # a warp takes whole lines, so a thread keeps its place in them
        first = skewed(tiling, own.lane * walk.element_pitch)
        line, warps = int32(uint32(cuda.threadIdx.x) // WARP), int32(uint32(threads) // WARP)
        while line < lines:
            for _ in range(LOADS_IN_FLIGHT):
                value = fetch(array, shuffle(own.line, line), own.element, zero)
                if line < lines:
                    write(tile, uint32(first + line * walk.line_pitch), value)
                line = int32(line + warps)
        return
    number = int32(cuda.threadIdx.x)
    while number < int32(WARP * walk.line.value):
        line, element = fast_divmod(number, walk.line)
        value = fetch(array, shuffle(own.line, line), shuffle(own.element, element), zero)
        write(tile, uint32(skewed(tiling, number)), value)
        number = int32(number + threads)


@device_function
def write_tile(
    tile: Pointer, copy: Pointer, tiling: Tiling, own: OwnOffsets, height: int, width: int
) -> None:
    """Only so many of the tile's rows and columns lie inside the copy."""
    walk, threads = tiling.writing, int32(cuda.blockDim.x)
    if walk.line.value == WARP:
        first = skewed(tiling, own.lane * walk.element_pitch)
        row, warps = int32(uint32(cuda.threadIdx.x) // WARP), int32(uint32(threads) // WARP)
        while row < height:
            start = shuffle(own.row_in_copy, row)
            if own.lane < width:
                value = read(tile, uint32(first + row * walk.line_pitch))
                write(copy, uint32(start + own.lane), value)
            row = int32(row + warps)
        return
    number = int32(cuda.threadIdx.x)
    while number < int32(WARP * width):
        row, column = fast_divmod(number, walk.line)
        start = shuffle(own.row_in_copy, row)
        if row < height:
            write(copy, uint32(start + column), read(tile, uint32(skewed(tiling, number))))
        number = int32(number + threads)


@cache
def pack_kernel(dtype: np.dtype) -> KernelFunction:
    """`dtype` is that of the tile."""
    tile_type = dtype.type

    @named_kernel("pack")
    def pack(array: Pointer, copy: Pointer, tiling: Tiling, taps: TapOrder) -> None:
        tile = cuda.shared.array(TILE_WORDS, tile_type)
        rows, columns, lane = tiling.rows, tiling.columns, int32(cuda.threadIdx.x & (WARP - 1))
        down, across = fast_divmod(cuda.blockIdx.x, tiling.tiles_across)
        top, left = int32(down * rows.per_tile), int32(across * columns.per_tile)
        height = min(rows.per_tile, int32(rows.total - top))
        width = min(columns.per_tile, int32(columns.total - left))
        row, row_in_copy = offsets_of(rows, int32(top + lane))
        column, _ = offsets_of(columns, int32(left + lane))
        line, element, lines = (column, row, width) if tiling.reads_down else (row, column, height)
        own = OwnOffsets(lane, line, element, int32(sorted_offset(taps, row_in_copy) + left))
        read_tile(array, tile, tiling, own, lines)
        cuda.syncthreads()
        write_tile(tile, copy, tiling, own, height, width)

    return pack


class PackedCopy:
    """One such copy. Its axes, four at most, go from the outermost to the innermost.

    With a `TapOrder`, the first `row_axes` axes must reach as far as the taps.
    """

    def __init__(
        self,
        axes: Sequence[PackedAxis],
        dtype: np.dtype,
        taps: TapOrder = UNCHANGED,
        row_axes: int = 0,
    ) -> None:
        self.size, self.dtype = count_elements(axes), dtype
        self.nbytes, self.key = self.size * dtype.itemsize, (dtype, taps, *axes)
        tiling = Tiling.of(axes, row_axes)
        rows, columns, function = tiling.rows, tiling.columns, pack_kernel(arrays.sum_dtype(dtype))
        threads = max(rows.per_tile * columns.per_tile // (LEAST_SHARE * WARP), 1) * WARP
        blocks = rows.tiles * columns.tiles
        self.launch = GpuLaunch(function, blocks, threads, as_int32((tiling, taps)))

    def of(self, runtime: Runtime, array: DeviceArray) -> DeviceArray:
        copy = runtime.empty(self.size, self.dtype)
        runtime.launch(self.launch, array, copy)
        return copy
