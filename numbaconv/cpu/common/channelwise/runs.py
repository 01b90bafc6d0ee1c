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


def _transposer(is_packing: bool) -> Callable[[PixelRun], None]:
    @compiled
    def transpose(run: PixelRun) -> None:
        """Between the planes and the buffer, a square of channels by pixels at a time."""
        simd.keep_small()
        buffer, planes, size = (
            run.values,
            run.array[run.block_start + run.box.first :],
            run.box.plane_size,
        )
        lanes, pixels = simd.lanes_of(buffer), run.box.stop - run.box.first
        # Prefetch further along these planes or, if they are short, the next ones.
        ahead = LOOKAHEAD if pixels > LONG_RUN else lanes * size
        for channel in range(0, run.channels, lanes):
            height = min(lanes, run.channels - channel)
            for pixel in range(0, pixels, lanes):
                width, start, slot = (
                    min(lanes, pixels - pixel),
                    channel * size + pixel,
                    pixel * run.pitch + channel,
                )
                for plane in range(lanes):
                    simd.prefetch(planes, start + plane * size + ahead)
                in_planes, in_buffer = (
                    (planes, start, size, height, width),
                    (buffer, slot, run.pitch, width, height),
                )
                source, target = (in_planes, in_buffer) if is_packing else (in_buffer, in_planes)
                if height == width == lanes:  # the same with constants, which need no masks
                    square = simd.load_square(buffer, source[0], source[1], source[2], lanes, lanes)
                    simd.store_square(
                        simd.transpose(square), target[0], target[1], target[2], lanes, lanes
                    )
                else:
                    simd.store_square(simd.transpose(simd.load_square(buffer, *source)), *target)

    return transpose


_from_planes, _to_planes = _transposer(is_packing=True), _transposer(is_packing=False)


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
            _from_planes(run)

    @inlined
    def unpack(run: PixelRun) -> None:
        if is_planar and len(run.array):
            _to_planes(run)

    return open_run, pack, unpack


@inlined
def look_ahead(run: PixelRun, visited: int, values: int) -> None:
    """Prefetch the run after this one in step with a kernel, which has `visited` so many values and
    is about to visit more. It reads several rows side by side, and the hardware alone then gets a
    third of the bandwidth.
    """
    rate = run.box.prefetch_rate
    index = run.block_start + run.box.stop * run.pitch + visited * rate // PREFETCH_UNIT
    stop = index + values * rate // PREFETCH_UNIT
    while index < stop:  # a `range` would divide
        simd.prefetch(run.array, index)
        index += simd.values_in(run.array, CACHE_LINE)
