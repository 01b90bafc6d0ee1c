"""Indirection tables: where each pixel that a block needs lies, in its array and in its buffer.

An *offset* is a place in an array, and a *slot* is one in a buffer. `views.py` plans the layout;
a thread builds the tables themselves for each block that it takes, so they stay in its cache.

A table over four axes is an outer sum. It starts as the single entry 0, and each axis, from the
last to the first, repeats what is there once for each of its pixels.
"""

from collections.abc import Sequence
from typing import NamedTuple

from numbaconv.core import indexing
from numbaconv.cpu import simd
from numbaconv.cpu.common.blocking import AXES, Blocks, block_range
from numbaconv.cpu.common.packing import gather
from numbaconv.cpu.runtime.kernel import Flat, Table, compiled, inlined

# The offset of a zero. It stays negative, without overflow, whatever the other axes add to it.
NOWHERE = -(2**60)

source_index = compiled(indexing.source_index)


class ViewAxis(NamedTuple):
    length: int  # of the array
    mode: int  # of its padding
    array_step: int
    stride: int  # between two windows, in pixels
    phases: int  # outputs that share a window
    first_segment: int  # in `BlockView.origins`
    segments: int
    spacing: int  # in the array, between two pixels of a segment
    window_pixels: int  # a segment's pixels for one window
    pixels_per_window: int  # and for each further one
    buffer_step: int  # between two pixels
    segment_step: int  # between two segments
    window_step: int  # between two windows, wherever the microkernel finds them


class PixelCopy(NamedTuple):
    """What is packed for each listed pixel: its channels or, with `by_lines`, its whole line."""

    values: int
    step: int  # between those, in the array
    padding: int = 0  # before them in the buffer
    planes: int = 1  # how many channels are copied one by one, each into a plane of the buffer
    plane_size: int = 0


class BlockView(NamedTuple):
    """How each block of outputs sees an array."""

    blocks: Blocks  # of the outputs
    axes: Sequence[ViewAxis]  # all four
    origins: Table  # [segment]: the position of its first pixel, for window 0
    in_place: bool  # whether the kernel uses the array itself, and no buffer
    channel_step: int  # in the array
    copy: PixelCopy


@inlined
def repeat(table: Table, length: int, copy: int, shift: int) -> None:
    """Write copy number `copy` of the first `length` entries, plus `shift`.

    Make the copies in descending order: copy 0 overwrites the entries that the others read.
    """
    if length == 1:
        simd.write(table, copy, simd.read(table, 0) + shift)
        return
    for entry in range(0, length, simd.lanes_of(table)):
        count = min(simd.lanes_of(table), length - entry)
        simd.copy_shifted(table, entry, copy * length + entry, count, shift)


@compiled
def list_pixels(view: BlockView, block: int, offsets: Table, slots: Table) -> int:
    """Fill the tables for a block, and count its pixels. One of zero padding has an offset < 0."""
    simd.keep_small()
    offsets[0], slots[0], length = 0, 0, 1
    for number in range(AXES - 1, -1, -1):
        axis, (start, stop) = view.axes[number], block_range(view.blocks[number], block)
        first, last = start // axis.phases, (stop - 1) // axis.phases
        pixels = axis.window_pixels + (last - first) * axis.pixels_per_window
        for segment in range(axis.segments - 1, -1, -1):
            origin = first * axis.stride + view.origins[axis.first_segment + segment]
            for pixel in range(pixels - 1, -1, -1):
                index = source_index(origin + pixel * axis.spacing, axis.length, axis.mode)
                copy = segment * pixels + pixel
                repeat(offsets, length, copy, index * axis.array_step if index >= 0 else NOWHERE)
                repeat(slots, length, copy, segment * axis.segment_step + pixel * axis.buffer_step)
        length *= axis.segments * pixels
    return length


@compiled
def clear_padding(buffer: Flat, offsets: Table, slots: Table, pixels: int, channels: int) -> int:
    """Zero the pixels that are padding and drop them from the tables; count the rest."""
    simd.keep_small()
    kept, lanes = 0, simd.lanes_of(buffer)
    for pixel in range(pixels):
        offset, slot = offsets[pixel], slots[pixel]
        if offset >= 0:
            simd.write(offsets, kept, offset)
            simd.write(slots, kept, slot)
            kept += 1
        else:
            for channel in range(0, channels, lanes):
                simd.clear_vector(buffer, slot + channel, min(lanes, channels - channel))
    return kept


@compiled
def pack_block(
    array: Flat, view: BlockView, block: int, offsets: Table, slots: Table, buffer: Flat
) -> None:
    """Copy what a block needs into a buffer, with its padding. The tables serve as scratch."""
    simd.keep_small()
    copy = view.copy
    for plane in range(copy.planes):
        source = array[plane * view.channel_step :]
        target = buffer[plane * copy.plane_size + copy.padding :]
        pixels = list_pixels(view, block, offsets, slots)
        pixels = clear_padding(target, offsets, slots, pixels, copy.values)
        gather(source, offsets[:pixels], copy.step, target, slots, copy.values)
