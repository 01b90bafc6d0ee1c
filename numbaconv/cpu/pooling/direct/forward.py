"""Max and average pooling. Each part takes a run of consecutive outputs.

A window is its first cell, `corner`, its numbers of layers, rows and columns, `shape`, and the
`steps` between them. With one channel it is reduced in registers; with more, the loop over
channels is innermost, where LLVM turns it into vectors.
"""

from typing import Any

import numpy as np

from numbaconv.cpu.jit import compiled
from numbaconv.cpu.pooling.windows import counted, tap_steps, window_within
from numbaconv.cpu.simd import read, write
from numbaconv.cpu.threads import parallel

Triple = tuple[int, int, int]


@compiled
def locate_line(axes: np.ndarray, line: int) -> Triple:
    """The plane, layer and row of a line of outputs."""
    layers, rows = axes[1].outputs, axes[2].outputs
    return line // (rows * layers), line // rows % layers, line % rows


@compiled
def beats(value: Any, best: Any) -> bool:
    return (value > best) | (value != value)  # a NaN beats everything


@compiled
def search_one(plane: np.ndarray, corner: int, shape: Triple, steps: Triple) -> tuple[Any, int]:
    best, where = read(plane, corner), corner
    for layer in range(shape[0]):
        for row in range(shape[1]):
            for column in range(shape[2]):
                cell = corner + layer * steps[0] + row * steps[1] + column * steps[2]
                value = read(plane, cell)
                best, where = (value, cell) if beats(value, best) else (best, where)
    return best, where


@compiled
def search_channels(
    plane: np.ndarray,
    corner: int,
    shape: Triple,
    steps: Triple,
    best: np.ndarray,
    where: np.ndarray,
) -> None:
    channels = len(best)
    for channel in range(channels):
        best[channel], where[channel] = read(plane, corner * channels + channel), corner
    for layer in range(shape[0]):
        for row in range(shape[1]):
            for column in range(shape[2]):
                cell = corner + layer * steps[0] + row * steps[1] + column * steps[2]
                for channel in range(channels):
                    value = read(plane, cell * channels + channel)
                    if beats(value, best[channel]):
                        best[channel], where[channel] = value, cell


@parallel
def maximum(
    part: int,
    x: np.ndarray,
    y: np.ndarray,
    indices: np.ndarray,
    scratch_values: np.ndarray,
    scratch_indices: np.ndarray,
    axes: np.ndarray,
    bounds: np.ndarray,
    channels: int,
) -> None:
    """Write each window's maximum to `y` and its place to `indices`. Either may be empty."""
    depth, height, width, steps = axes[1], axes[2], axes[3], tap_steps(axes)
    best, where = scratch_values[part][:channels], scratch_indices[part][:channels]
    start, stop = bounds[part], bounds[part + 1]
    for line in range(start // width.outputs, (stop - 1) // width.outputs + 1):
        number, layer, row = locate_line(axes, line)
        plane = x[number * depth.length * height.length * width.length * channels :]
        front, layers = window_within(depth, layer, 0, depth.length)
        top, rows = window_within(height, row, 0, height.length)
        first = line * width.outputs
        for output in range(max(start, first), min(stop, first + width.outputs)):
            left, columns = window_within(width, output - first, 0, width.length)
            corner = (front * height.length + top) * width.length + left
            if channels == 1:
                best[0], where[0] = search_one(plane, corner, (layers, rows, columns), steps)
            else:
                search_channels(plane, corner, (layers, rows, columns), steps, best, where)
            for channel in range(channels if len(y) else 0):
                write(y, output * channels + channel, best[channel])
            for channel in range(channels if len(indices) else 0):
                write(indices, output * channels + channel, where[channel])


@compiled(fastmath={"reassoc"})
def sum_one(plane: np.ndarray, corner: int, shape: Triple, steps: Triple) -> float:
    total = 0.0  # float64, so that huge windows stay accurate
    for layer in range(shape[0]):
        for row in range(shape[1]):
            for column in range(shape[2]):
                total += read(plane, corner + layer * steps[0] + row * steps[1] + column * steps[2])
    return total


@compiled
def sum_channels(
    plane: np.ndarray, corner: int, shape: Triple, steps: Triple, totals: np.ndarray
) -> None:
    channels = len(totals)
    for channel in range(channels):
        totals[channel] = 0.0
    for layer in range(shape[0]):
        for row in range(shape[1]):
            for column in range(shape[2]):
                cell = corner + layer * steps[0] + row * steps[1] + column * steps[2]
                for channel in range(channels):
                    totals[channel] += read(plane, cell * channels + channel)


@parallel
def average(
    part: int,
    x: np.ndarray,
    y: np.ndarray,
    scratch: np.ndarray,
    axes: np.ndarray,
    bounds: np.ndarray,
    channels: int,
    fixed_divisor: int,
) -> None:
    depth, height, width, steps = axes[1], axes[2], axes[3], tap_steps(axes)
    totals = scratch[part][:channels]
    start, stop = bounds[part], bounds[part + 1]
    for line in range(start // width.outputs, (stop - 1) // width.outputs + 1):
        number, layer, row = locate_line(axes, line)
        plane = x[number * depth.length * height.length * width.length * channels :]
        front, layers = window_within(depth, layer, 0, depth.length)
        top, rows = window_within(height, row, 0, height.length)
        counted_lines = float(counted(depth, layer)) * counted(height, row)
        first = line * width.outputs
        for output in range(max(start, first), min(stop, first + width.outputs)):
            left, columns = window_within(width, output - first, 0, width.length)
            corner = (front * height.length + top) * width.length + left
            divisor = fixed_divisor or counted_lines * counted(width, output - first)
            if channels == 1:
                write(y, output, sum_one(plane, corner, (layers, rows, columns), steps) / divisor)
            else:
                sum_channels(plane, corner, (layers, rows, columns), steps, totals)
                for channel in range(channels):
                    write(y, output * channels + channel, totals[channel] / divisor)
