"""Pack a block's source as planes of lines, and list where its lines of outputs go.

A block is a rectangle of outputs in one layer of one image. An item is one group of a block.
"""

from collections.abc import Sequence
from typing import NamedTuple

from numbaconv.core import indexing
from numbaconv.cpu import simd
from numbaconv.cpu.common import packing
from numbaconv.cpu.common.blocking import AXES, Blocks, block_range
from numbaconv.cpu.runtime.kernel import Flat, Table, compiled

source_index = compiled(indexing.source_index)
FEW_LINES = 8


class LineAxis(NamedTuple):
    length: int  # of the source
    mode: int  # of its padding
    before: int
    halo: int  # the pixels that a block reads beyond its own
    source_step: int
    target_step: int


class Geometry(NamedTuple):
    blocks: Blocks
    axes: Sequence[LineAxis]
    groups: int
    items: int
    channels: int  # of the source, in a group
    filters: int  # the same of the target
    source_step: int  # between channels, in the array
    target_step: int
    layers: int  # taps along the depth
    layer_spacing: int
    pitch: int  # between two rows, in either buffer
    source_plane: int  # the size of one, in its buffer
    target_plane: int
    taps: Table  # [channel, layer, row, column]: from an output's slot to each tap's


class Buffers(NamedTuple):
    source: Flat  # [channel, layer, row, column], with the padding filled in
    target: Flat  # [filter, row, column]
    offsets: Table  # [line]: its place in the source, and later in the target
    slots: Table  # [line]: its place in the buffer of either
    totals: Flat  # [filter of any group, tap, lane] in float64, for the weight gradient


def _by_lines(copy: packing.Copy, copy_elements: packing.Copy) -> packing.Copy:
    @compiled
    def copy_lines(
        array: Flat, offsets: Table, step: int, buffer: Flat, slots: Table, length: int
    ) -> None:
        """Columns take the place of channels here. A few interleaved lines go faster one by one."""
        if 1 < step <= FEW_LINES:
            copy_elements(array, offsets, step, buffer, slots, length)
        else:
            copy(array, offsets, step, buffer, slots, length)

    return copy_lines


gather_lines = _by_lines(packing.gather, packing.gather_elements)
scatter_lines = _by_lines(packing.scatter, packing.scatter_elements)


@compiled
def pack_source(array: Flat, geometry: Geometry, buffers: Buffers, item: int) -> None:
    simd.keep_small()
    (block, group), blocks = divmod(item, geometry.groups), geometry.blocks
    (batch, depth, height, width) = geometry.axes
    (top, bottom), (left, right) = block_range(blocks[2], block), block_range(blocks[3], block)
    left, right = left - width.before, right - width.before + width.halo
    origin = (
        block_range(blocks[0], block)[0] * batch.source_step
        + group * geometry.channels * geometry.source_step
    )
    packed, offsets, slots, lines = buffers.source, buffers.offsets, buffers.slots, 0
    for layer in range(geometry.layers):
        position = block_range(blocks[1], block)[0] + layer * geometry.layer_spacing - depth.before
        plane = source_index(position, depth.length, depth.mode)
        for row in range(bottom - top + height.halo):
            line = source_index(top + row - height.before, height.length, height.mode)
            start = origin + plane * depth.source_step + line * height.source_step
            for channel in range(geometry.channels):
                slot = (
                    channel * geometry.layers + layer
                ) * geometry.source_plane + row * geometry.pitch
                if plane < 0 or line < 0:
                    packed[slot : slot + right - left] = 0
                else:
                    offsets[lines], slots[lines] = start + channel * geometry.source_step, slot
                    lines += 1
    first, last = min(max(left, 0), right), max(min(right, width.length), left)
    step = width.source_step
    if first < last:
        inside, target = array[first * step :], packed[first - left :]
        gather_lines(inside, offsets[:lines], step, target, slots, last - first)
    for start, stop in ((left, first), (last, right)):  # the padding at both ends
        for position in range(start, stop):
            column = source_index(position, width.length, width.mode)
            for line in range(lines):
                value = simd.read(array, offsets[line] + column * step) if column >= 0 else 0
                simd.write(packed, slots[line] + position - left, value)


@compiled
def list_target_lines(geometry: Geometry, buffers: Buffers, item: int) -> tuple[int, int]:
    """Fill the tables with a line for each row and filter. Return the block's height and width."""
    simd.keep_small()
    (block, group), blocks, axes = divmod(item, geometry.groups), geometry.blocks, geometry.axes
    origin = group * geometry.filters * geometry.target_step
    for axis in range(AXES):
        origin += block_range(blocks[axis], block)[0] * axes[axis].target_step
    (top, bottom), (left, right) = block_range(blocks[2], block), block_range(blocks[3], block)
    for row in range(bottom - top):
        for number in range(geometry.filters):
            line = row * geometry.filters + number
            buffers.offsets[line] = (
                origin + row * axes[2].target_step + number * geometry.target_step
            )
            buffers.slots[line] = number * geometry.target_plane + row * geometry.pitch
    return bottom - top, right - left
