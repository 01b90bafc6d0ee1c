"""Pooling windows, as kernels see them.

Both memory orders are `(planes, depth, height, width, channels)`: a C-contiguous batch has a plane
for every image and channel, and then one channel.
"""

from math import prod
from typing import Any

import numpy as np

from numbaconv.cpu.blocks import four_axes, records
from numbaconv.cpu.jit import compiled
from numbaconv.problem import PoolProblem
from numbaconv.window import AdaptiveWindow, Window


def axes_table(problem: PoolProblem, channels_last: bool) -> np.ndarray:
    planes = problem.batch if channels_last else problem.batch * problem.channels
    spatial, windows = problem.lengths, problem.windows
    if set(windows) == {AdaptiveWindow(1)}:  # a global pool is one long line
        spatial, windows = (prod(spatial),), windows[:1]
    lengths = four_axes(planes, spatial, 1)
    rows = []
    for length, given in zip(lengths, four_axes(Window(), windows, Window()), strict=True):
        window = given if isinstance(given, Window) else Window()
        counts_padding = problem.count_include_pad
        rows.append(
            {
                "length": length,
                "outputs": given.output_size(length),
                "is_adaptive": isinstance(given, AdaptiveWindow),
                "span": window.span,
                "stride": window.stride,
                "dilation": window.dilation,
                "before": window.before,
                "counted_start": -window.before if counts_padding else 0,
                "counted_stop": length + window.after if counts_padding else length,
            }
        )
    return records(*rows)


@compiled
def window_within(axis: Any, output: int, start: int, stop: int) -> tuple[int, int]:
    """The first position of a window that lies in `range(start, stop)`, and how many do."""
    if axis.is_adaptive:
        first = output * axis.length // axis.outputs
        end = ((output + 1) * axis.length - 1) // axis.outputs + 1
    else:
        first = output * axis.stride - axis.before
        end = first + axis.span
    if axis.dilation == 1:  # spares two divisions
        first = max(first, start)
        return first, max(min(end, stop) - first, 0)
    if first < start:
        first = start + (first - start) % axis.dilation
    return first, max((min(end, stop) - 1 - first) // axis.dilation + 1, 0)


@compiled
def counted(axis: Any, output: int) -> int:
    """How many of a window's positions count toward its average."""
    return window_within(axis, output, axis.counted_start, axis.counted_stop)[1]


@compiled
def outputs_reaching(axis: Any, cells: tuple[int, int]) -> tuple[int, int]:
    """The range of outputs whose windows overlap a range of cells."""
    start, stop = cells
    if axis.is_adaptive:
        return start * axis.outputs // axis.length, (stop * axis.outputs - 1) // axis.length + 1
    first = (start + axis.before - axis.span) // axis.stride + 1
    return max(first, 0), min((stop - 1 + axis.before) // axis.stride + 1, axis.outputs)


@compiled
def tap_steps(axes: np.ndarray) -> tuple[int, int, int]:
    """How far apart, in cells, a window's layers, rows and columns lie."""
    depth, height, width = axes[1], axes[2], axes[3]
    row = width.length
    return depth.dilation * height.length * row, height.dilation * row, width.dilation
