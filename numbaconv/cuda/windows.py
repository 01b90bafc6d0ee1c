"""Pooling windows, as kernels see them."""

from numbaconv.core import indexing
from numbaconv.core.indexing import PoolAxis
from numbaconv.cuda.toolchain import device_function

Axes = tuple[PoolAxis, PoolAxis, PoolAxis]
Triple = tuple[int, int, int]

window_within = device_function(indexing.window_within)
outputs_reaching = device_function(indexing.outputs_reaching)


@device_function
def window_of(axes: Axes, output: int) -> tuple[int, Triple, Triple]:
    """An output's first input cell, how many layers, rows and columns follow, and their steps."""
    depth, height, width = axes
    line, column = divmod(output, width.outputs)
    layer, row = divmod(line, height.outputs)
    front, layers = window_within(depth, layer, 0, depth.length)
    top, rows = window_within(height, row, 0, height.length)
    left, columns = window_within(width, column, 0, width.length)
    steps = (
        depth.dilation * height.length * width.length,
        height.dilation * width.length,
        width.dilation,
    )
    return (front * height.length + top) * width.length + left, (layers, rows, columns), steps


@device_function
def divisor_of(axes: Axes, layer: int, row: int, column: int) -> int:
    depth, height, width = axes
    layers = window_within(depth, layer, depth.counted_start, depth.counted_stop)[1]
    rows = window_within(height, row, height.counted_start, height.counted_stop)[1]
    return layers * rows * window_within(width, column, width.counted_start, width.counted_stop)[1]


@device_function
def divisor_at(axes: Axes, output: int) -> int:
    line, column = divmod(output, axes[2].outputs)
    layer, row = divmod(line, axes[1].outputs)
    return divisor_of(axes, layer, row, column)


@device_function
def outputs_over(axes: Axes, cell: int) -> tuple[Triple, tuple]:
    """A cell's layer, row and column, and along each the range of outputs that reach it."""
    depth, height, width = axes
    line, column = divmod(cell, width.length)
    layer, row = divmod(line, height.length)
    return (layer, row, column), (
        outputs_reaching(depth, (layer, layer + 1)),
        outputs_reaching(height, (row, row + 1)),
        outputs_reaching(width, (column, column + 1)),
    )


@device_function
def has_tap(axis: PoolAxis, output: int, position: int) -> bool:
    return window_within(axis, output, position, position + 1)[1] > 0


@device_function
def covers(axes: Axes, output: Triple, cell: int) -> bool:
    """Whether any number at all is that of a cell in an output's window."""
    depth, height, width = axes
    if not 0 <= cell < depth.length * height.length * width.length:
        return False
    line, column = divmod(cell, width.length)
    layer, row = divmod(line, height.length)
    return (
        has_tap(depth, output[0], layer)
        and has_tap(height, output[1], row)
        and has_tap(width, output[2], column)
    )
