"""Reach the pixels of an item's box, with their channels innermost."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from numbaconv.core.arrays import CACHE_LINE
from numbaconv.cpu import simd
from numbaconv.cpu.common.channelwise.items import PREFETCH_UNIT, Items, PixelBox, Side
from numbaconv.cpu.runtime.kernel import Flat, compiled, inlined

LONG_RUN, LOOKAHEAD = 256, 128  # pixels


class PixelRun(NamedTuple):
    """A box's pixels: channel `c` of pixel `p` is `values[(p - box.first) * pitch + c]`."""

    values: Flat  # in a buffer, or in the array itself
    box: PixelBox
    channels: int
    pitch: int
    array: Flat
    block_start: int  # where the channel block starts in the array


@compiled
def transpose(
    like: Flat, source: Flat, pitch: int, target: Flat, target_pitch: int, shape: tuple[int, int]
) -> None:
    """`target[j * target_pitch + i] = source[i * pitch + j]`. One side is planes, and far away."""
    simd.keep_small()
    lanes, (height, width) = simd.lanes_of(like), shape
    for row in range(0, height, lanes):
        for column in range(0, width, lanes):
            rows, columns = min(lanes, height - row), min(lanes, width - column)
            start, slot = row * pitch + column, column * target_pitch + row
            square = simd.transpose(simd.load_square(like, source, start, pitch, rows, columns))
            simd.store_square(square, target, slot, target_pitch, columns, rows)
            for plane in range(rows if width > LONG_RUN else 0):
                simd.prefetch(source, start + plane * pitch + LOOKAHEAD)
            for plane in range(columns if height > LONG_RUN else 0):
                simd.prefetch(target, slot + plane * target_pitch + LOOKAHEAD)


@cache
def run_functions(
    is_planar: bool,
) -> tuple[Callable[..., PixelRun], Callable[..., None], Callable[..., None]]:
    """`open_run`, `pack` and `unpack`. With channels innermost, the last two do nothing."""

    @compiled(inline="always")  # a call could not return the box, which is a row of a table
    def open_run(array: Flat, buffer: Flat, items: Items, side: Side, item: int) -> PixelRun:
        box, pitch = side.boxes[item % len(side.boxes)], side.pitch
        image, block = divmod(item // len(side.boxes), items.blocks)
        start = (image * side.channels + block * pitch) * box.plane_size
        channels = min(pitch, side.channels - block * pitch)
        values = buffer if is_planar else array[start + box.first * pitch :]
        return PixelRun(
            values[: (box.stop - box.first) * pitch], box, channels, pitch, array, start
        )

    @inlined
    def pack(run: PixelRun) -> None:
        if is_planar:
            planes = run.array[run.block_start + run.box.first :]
            shape = (run.channels, run.box.stop - run.box.first)
            transpose(run.values, planes, run.box.plane_size, run.values, run.pitch, shape)

    @inlined
    def unpack(run: PixelRun) -> None:
        if is_planar and len(run.array):
            planes = run.array[run.block_start + run.box.first :]
            shape = (run.box.stop - run.box.first, run.channels)
            transpose(run.values, run.values, run.pitch, planes, run.box.plane_size, shape)

    return open_run, pack, unpack


@inlined
def look_ahead(run: PixelRun, visited: int, values: int) -> None:
    """Prefetch the run after this one in step with a kernel, which has `visited` so many values and
    is about to visit more. It reads several rows side by side, and the hardware alone then gets a
    third of the bandwidth.
    """
    rate = run.box.prefetch_rate
    start = run.block_start + run.box.stop * run.pitch + visited * rate // PREFETCH_UNIT
    for index in range(
        start, start + values * rate // PREFETCH_UNIT, CACHE_LINE // run.array.itemsize
    ):
        simd.prefetch(run.array, index)
