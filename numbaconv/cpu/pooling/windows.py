"""One pooling window, cut to a box of pixels. Both pooling algorithms loop over these."""

from collections.abc import Sequence
from typing import NamedTuple

from numbaconv.core import indexing
from numbaconv.core.indexing import PoolAxis
from numbaconv.cpu.runtime.compiler import compiled, inlined

window_within = inlined(indexing.window_within)
outputs_reaching = compiled(indexing.outputs_reaching)

Range = tuple[int, int]  # a start and a stop


class PoolWindow(NamedTuple):
    corner: int  # its first pixel, counted over the plane
    layers: int
    rows: int
    columns: int
    layer_step: int  # between two of those, in pixels
    row_step: int
    column_step: int


@inlined
def line_of_windows(
    axes: Sequence[PoolAxis], layer: int, row: int, layers: Range, rows: Range
) -> PoolWindow:
    """What the windows of one line of outputs have in common."""
    depth, height, width = axes[0], axes[1], axes[2]
    front, deep = window_within(depth, layer, *layers)
    top, high = window_within(height, row, *rows)
    steps = (
        depth.dilation * height.length * width.length,
        height.dilation * width.length,
        width.dilation,
    )
    return PoolWindow(
        (front * height.length + top) * width.length, deep, high, 0, steps[0], steps[1], steps[2]
    )


@inlined
def window_of(line: PoolWindow, width: PoolAxis, column: int, columns: Range) -> PoolWindow:
    left, wide = window_within(width, column, *columns)
    return PoolWindow(
        line.corner + left,
        line.layers,
        line.rows,
        wide,
        line.layer_step,
        line.row_step,
        line.column_step,
    )


@inlined
def row_start(window: PoolWindow, layer: int, row: int) -> int:
    return window.corner + layer * window.layer_step + row * window.row_step


@inlined
def counted(axis: PoolAxis, output: int) -> int:
    """How many of a window's positions count toward its average."""
    return window_within(axis, output, axis.counted_start, axis.counted_stop)[1]
