"""Packing: copy pixels between an array of any memory order and a buffer with channels innermost.

    buffer[slots[pixel] + channel]  <->  array[offsets[pixel] + channel * channel_step]

`gather` copies into the buffer and `scatter` out of it. Both convert the dtype as they go, so no
whole array is ever transposed or converted.
"""

from collections.abc import Callable

from numbaconv.cpu import simd
from numbaconv.cpu.runtime.kernel import Flat, Table, compiled, inlined
from numbaconv.cpu.simd import read, write

# How many values ahead to prefetch: the hardware alone gets a third of the memory's bandwidth here.
LOOKAHEAD = 768

Copy = Callable[[Flat, Table, int, Flat, Table, int], None]


@compiled
def run_length(offsets: Table, first: int) -> int:
    """How many pixels from `first` on are neighbours in the array."""
    stop = first + 1
    while stop < len(offsets) and read(offsets, stop) == read(offsets, stop - 1) + 1:
        stop += 1
    return stop - first


def _copies(is_gather: bool) -> tuple[Copy, Copy]:
    """The copy in one direction: by vectors, and one element at a time."""

    @inlined
    def copy_elements(
        array: Flat, offsets: Table, channel_step: int, buffer: Flat, slots: Table, channels: int
    ) -> None:
        for pixel in range(len(offsets)):
            offset, slot = read(offsets, pixel), read(slots, pixel)
            for channel in range(channels):
                if is_gather:
                    write(buffer, slot + channel, read(array, offset + channel * channel_step))
                else:
                    write(array, offset + channel * channel_step, read(buffer, slot + channel))

    @compiled
    def copy(
        array: Flat, offsets: Table, channel_step: int, buffer: Flat, slots: Table, channels: int
    ) -> None:
        simd.keep_small()
        lanes, pixels = simd.lanes_of(buffer), len(offsets)
        if channel_step == 1:
            lookahead = LOOKAHEAD // channels + 1
            for pixel in range(pixels):
                offset, slot = read(offsets, pixel), read(slots, pixel)
                later = read(offsets, min(pixel + lookahead, pixels - 1))
                for channel in range(0, channels, lanes):
                    simd.prefetch(array, later + channel)
                    there, here = (array, offset + channel), (buffer, slot + channel)
                    ends = there + here if is_gather else here + there
                    simd.copy_vector(buffer, *ends, min(lanes, channels - channel))
            return
        # The array holds planes. A square of channels by neighbouring pixels is transposed at once.
        for channel in range(0, channels, lanes):
            height, planes = min(lanes, channels - channel), array[channel * channel_step :]
            # Prefetch the next channels or, after the last, the first ones of the next pixels.
            is_last = channel + lanes >= channels
            ahead = pixels - channel * channel_step if is_last else lanes * channel_step
            pixel = 0
            while pixel < pixels:
                start, width = read(offsets, pixel), run_length(offsets[: pixel + lanes], pixel)
                for plane in range(height):
                    simd.prefetch(planes, start + ahead + plane * channel_step)
                if width == 1:
                    one = offsets[pixel : pixel + 1]
                    copy_elements(
                        planes, one, channel_step, buffer[channel:], slots[pixel:], height
                    )
                else:
                    in_array = planes, start, channel_step, height, width
                    in_buffer = buffer, channel, slots[pixel:], width, height
                    source, target = (in_array, in_buffer) if is_gather else (in_buffer, in_array)
                    simd.store_square(simd.transpose(simd.load_square(buffer, *source)), *target)
                pixel += width

    return copy, copy_elements


gather, gather_elements = _copies(is_gather=True)
scatter, scatter_elements = _copies(is_gather=False)


@compiled
def scatter_add(
    array: Flat, offsets: Table, channel_step: int, buffer: Flat, slots: Table, channels: int
) -> None:
    """Several pixels may have one offset."""
    simd.keep_small()
    for pixel in range(len(offsets)):
        for channel in range(channels):
            index = offsets[pixel] + channel * channel_step
            write(array, index, read(array, index) + read(buffer, slots[pixel] + channel))
