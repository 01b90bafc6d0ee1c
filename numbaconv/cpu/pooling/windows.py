"""Pooling windows, as kernels see them.

Both memory orders are `(planes, depth, height, width, channels)`: a C-contiguous batch has a plane
for every image and channel, and then one channel.
"""

from typing import Any

import numpy as np

from numbaconv.core import indexing
from numbaconv.core.problem import PoolProblem
from numbaconv.cpu.blocks import records
from numbaconv.cpu.jit import compiled

window_within = compiled(indexing.window_within, forceinline=True)
outputs_reaching = compiled(indexing.outputs_reaching)


def axes_table(problem: PoolProblem, channels_last: bool) -> np.ndarray:
    planes = problem.batch if channels_last else problem.batch * problem.channels
    each_plane = indexing.PoolAxis.identity(planes)
    return records(*(axis._asdict() for axis in (each_plane, *indexing.pool_axes(problem))))


@compiled(forceinline=True)
def counted(axis: Any, output: int) -> int:
    """How many of a window's positions count toward its average."""
    return window_within(axis, output, axis.counted_start, axis.counted_stop)[1]


@compiled
def tap_steps(axes: np.ndarray) -> tuple[int, int, int]:
    """How far apart, in cells, a window's layers, rows and columns lie."""
    depth, height, width = axes[1], axes[2], axes[3]
    row = width.length
    return depth.dilation * height.length * row, height.dilation * row, width.dilation
