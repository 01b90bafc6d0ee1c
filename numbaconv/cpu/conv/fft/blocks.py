"""Pack a pair of blocks as one complex signal: the first as its real part, the second as the other.

A block's rows follow each other, so a 2-D or 3-D correlation is one in 1-D, whose filter has gaps.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays, indexing
from numbaconv.core.arrays import Format
from numbaconv.core.problem import Shape
from numbaconv.core.window import Window
from numbaconv.cpu import simd
from numbaconv.cpu.common.blocking import BlockGrid, Blocks, block_range, four_axes, steps_of
from numbaconv.cpu.conv.fft import guard
from numbaconv.cpu.conv.fft.layout import Layout
from numbaconv.cpu.runtime.kernel import Flat, Table, compiled, inlined
from numbaconv.cpu.runtime.launch import table

source_index = compiled(indexing.source_index)


class ViewAxis(NamedTuple):
    length: int
    step: int
    mode: int
    before: int
    extra: int  # the pixels that a block has beyond its outputs
    room: int  # in the packed block


class View(NamedTuple):
    """One array, as the blocks read or write it."""

    blocks: Blocks
    block_count: int
    axes: Sequence[ViewAxis]  # all four
    channel_step: int

    @classmethod
    def of(
        cls, layout: Layout, shape: Shape, form: Format, windows: Sequence[Window] = ()
    ) -> "View":
        grid, (steps, channel_step) = (
            BlockGrid.over(layout.outputs, (1, *layout.box)),
            steps_of(shape, form),
        )
        lengths, windows = four_axes(shape[0], shape[2:], 1), four_axes(Window(), windows, Window())
        axes = table(
            ViewAxis(
                length, step, indexing.MODES[window.mode], window.before, window.size - 1, room
            )
            for length, step, window, room in zip(
                lengths, steps, windows, (1, *layout.halo), strict=True
            )
        )
        return cls(grid.blocks, grid.total, axes, channel_step)


def row_starts(layout: Layout, counts: Shape) -> Table:
    """In a packed block: where the rows of a box with so many layers and rows start."""
    steps = arrays.dense_steps(layout.halo, False)
    return reduce(
        np.add.outer, (np.arange(counts[axis]) * steps[axis] for axis in range(2))
    ).ravel()


@inlined
def extent_of(view: View, block: int) -> tuple[int, int, int]:
    """How many layers, rows and columns of outputs a block has. One beyond the last has none."""
    (front, back), (top, bottom) = (
        block_range(view.blocks[1], block),
        block_range(view.blocks[2], block),
    )
    left, right = block_range(view.blocks[3], block)
    return back - front if block < view.block_count else 0, bottom - top, right - left


@compiled
def pack_line(source: Flat, width: ViewAxis, left: int, line: Flat) -> None:
    first, stop = min(max(-left, 0), len(line)), max(min(width.length - left, len(line)), 0)
    if width.step == 1:
        for w in range(first, stop):
            simd.write(line, w, simd.read(source, left + w))
    else:
        for w in range(first, stop):
            simd.write(line, w, simd.read(source, (left + w) * width.step))
    for padding in ((0, first), (stop, len(line))):
        for w in range(*padding):
            column = source_index(left + w, width.length, width.mode)
            line[w] = simd.read(source, column * width.step) if column >= 0 else 0


@compiled
def pack_pair(array: Flat, view: View, pair: int, channel: int, signal: Flat) -> float:
    """Return the signal's norm. What lies beyond the blocks' room must be zeros already."""
    simd.keep_small()
    (batch, depth, height, width), blocks, energy = view.axes, view.blocks, 0.0
    for block in range(2 * pair, 2 * pair + 2):
        layers, rows, columns = extent_of(view, block)
        origin = block_range(blocks[0], block)[0] * batch.step + channel * view.channel_step
        front, top = block_range(blocks[1], block)[0], block_range(blocks[2], block)[0]
        left, lines = block_range(blocks[3], block)[0], signal[block % 2 * len(signal) // 2 :]
        for d in range(depth.room):
            layer = source_index(front + d - depth.before, depth.length, depth.mode)
            for h in range(height.room):
                row = source_index(top + h - height.before, height.length, height.mode)
                is_read = layers > 0 and d < layers + depth.extra and h < rows + height.extra
                filled = columns + width.extra if is_read and layer >= 0 and row >= 0 else 0
                source = array[origin + layer * depth.step + row * height.step :]
                pack_line(source, width, left - width.before, lines[:filled])
                lines[filled : width.room] = 0
                energy += guard.dot(lines, lines, filled)
                lines = lines[width.room :]
    return np.sqrt(energy) + guard.LEAST_NORM
