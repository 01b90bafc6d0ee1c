"""One pooling window, cut to a box of pixels. Both pooling algorithms loop over these."""

from collections.abc import Sequence
from typing import NamedTuple

from numbaconv.core import indexing
from numbaconv.core.indexing import PoolAxis
from numbaconv.cpu.runtime.kernel import compiled, inlined

window_within = inlined(indexing.window_within)
outputs_reaching = compiled(indexing.outputs_reaching)

Range = tuple[int, int]  # a start and a stop


class PoolWindow(NamedTuple):
    corner: int  # its first pixel, counted over the plane
    layers: int
    rows: int
    columns: int
    steps: tuple[int, int, int]  # between two of each of those, in pixels
    counted: float  # its positions that count toward an average, padding included if that counts


@inlined
def line_of_windows(
    axes: Sequence[PoolAxis], layer: int, row: int, layers: Range, rows: Range
) -> PoolWindow:
    """What the windows of one line of outputs have in common."""
    depth, height, width = axes[0], axes[1], axes[2]
    front, deep = window_within(depth, layer, *layers)
    top, high = window_within(height, row, *rows)
    lines = float(counted(depth, layer)) * counted(height, row)
    plane = height.length * width.length
    steps = depth.dilation * plane, height.dilation * width.length, width.dilation
    return PoolWindow(front * plane + top * width.length, deep, high, 0, steps, lines)


@inlined
def window_of(line: PoolWindow, width: PoolAxis, column: int, columns: Range) -> PoolWindow:
    left, wide = window_within(width, column, *columns)
    positions = line.counted * counted(width, column)
    return PoolWindow(line.corner + left, line.layers, line.rows, wide, line.steps, positions)


@inlined
def pixel_at(window: PoolWindow, layer: int, row: int, column: int) -> int:
    layer_step, row_step, column_step = window.steps
    return window.corner + layer * layer_step + row * row_step + column * column_step


@inlined
def counted(axis: PoolAxis, output: int) -> int:
    """How many of a window's positions count toward its average."""
    return window_within(axis, output, axis.counted_start, axis.counted_stop)[1]
