"""Max and average pooling as plain loops, for any dtype.

    for each output of this thread's share:
        for each pixel of its window, and each channel:
            best = max(best, x[pixel, channel])     or     total += x[pixel, channel]

Both memory orders are `[plane, pixel, channel]`: a C-contiguous batch has a plane for every image
and channel, and then one channel. That one is reduced in registers. With more, the loop over
channels is innermost, where LLVM turns it into vectors.
"""

from collections.abc import Sequence
from typing import NamedTuple

from numbaconv.core.indexing import PoolAxis
from numbaconv.cpu.pooling.windows import PoolWindow, line_of_windows, pixel_at, window_of
from numbaconv.cpu.runtime.kernel import Flat, Part, compiled, inlined, parallel, share_of
from numbaconv.cpu.simd import read, write


class Geometry(NamedTuple):
    axes: Sequence[PoolAxis]  # depth, height and width
    outputs: int  # of all planes
    channels: int
    divisor: int  # of every average, or 0 if each window has its own


class Buffers(NamedTuple):
    values: Flat  # [channel]: a window's maxima, or its sums in float64
    winners: Flat  # [channel]: the pixels that hold the maxima


@inlined
def locate_line(geometry: Geometry, line: int) -> tuple[int, PoolWindow]:
    """For a line of outputs: where its plane starts, and its windows."""
    depth, height, width = geometry.axes[0], geometry.axes[1], geometry.axes[2]
    plane, layer = line // (height.outputs * depth.outputs), line // height.outputs % depth.outputs
    row = line % height.outputs
    windows = line_of_windows(geometry.axes, layer, row, (0, depth.length), (0, height.length))
    start = plane * depth.length * height.length * width.length * geometry.channels
    return start, windows


@compiled
def beats(value: float, best: float) -> bool:
    return (value > best) | (value != value)  # a NaN beats everything


@compiled
def search_one(plane: Flat, window: PoolWindow) -> tuple[float, int]:
    best, winner = read(plane, window.corner), window.corner
    for layer in range(window.layers):
        for row in range(window.rows):
            for column in range(window.columns):
                pixel = pixel_at(window, layer, row, column)
                value = read(plane, pixel)
                best, winner = (value, pixel) if beats(value, best) else (best, winner)
    return best, winner


@compiled
def search_channels(plane: Flat, window: PoolWindow, best: Flat, winners: Flat) -> None:
    channels = len(best)
    for channel in range(channels):
        best[channel] = read(plane, window.corner * channels + channel)
        winners[channel] = window.corner
    for layer in range(window.layers):
        for row in range(window.rows):
            for column in range(window.columns):
                pixel = pixel_at(window, layer, row, column)
                for channel in range(channels):
                    value = read(plane, pixel * channels + channel)
                    if beats(value, best[channel]):
                        best[channel], winners[channel] = value, pixel


@parallel
def maximum(
    part: Part, x: Flat, y: Flat, indices: Flat, geometry: Geometry, buffers: Buffers
) -> None:
    """Write each window's maximum to `y` and its place to `indices`. Either may be empty."""
    width, channels = geometry.axes[2], geometry.channels
    best, winners = buffers.values, buffers.winners
    start, stop = share_of(part, geometry.outputs)
    for line in range(start // width.outputs, (stop - 1) // width.outputs + 1):
        (plane_start, windows), first = locate_line(geometry, line), line * width.outputs
        plane = x[plane_start:]
        for output in range(max(start, first), min(stop, first + width.outputs)):
            window = window_of(windows, width, output - first, (0, width.length))
            if channels == 1:
                best[0], winners[0] = search_one(plane, window)
            else:
                search_channels(plane, window, best, winners)
            for channel in range(channels if len(y) else 0):
                write(y, output * channels + channel, best[channel])
            for channel in range(channels if len(indices) else 0):
                write(indices, output * channels + channel, winners[channel])


@compiled(fastmath={"reassoc"})
def sum_one(plane: Flat, window: PoolWindow) -> float:
    total = 0.0  # float64, so that huge windows stay accurate
    for layer in range(window.layers):
        for row in range(window.rows):
            for column in range(window.columns):
                total += read(plane, pixel_at(window, layer, row, column))
    return total


@compiled
def sum_channels(plane: Flat, window: PoolWindow, totals: Flat) -> None:
    channels = len(totals)
    for channel in range(channels):
        totals[channel] = 0.0
    for layer in range(window.layers):
        for row in range(window.rows):
            for column in range(window.columns):
                pixel = pixel_at(window, layer, row, column)
                for channel in range(channels):
                    totals[channel] += read(plane, pixel * channels + channel)


@parallel
def average(part: Part, x: Flat, y: Flat, geometry: Geometry, buffers: Buffers) -> None:
    width, channels = geometry.axes[2], geometry.channels
    totals, fixed = buffers.values, geometry.divisor
    start, stop = share_of(part, geometry.outputs)
    for line in range(start // width.outputs, (stop - 1) // width.outputs + 1):
        (plane_start, windows), first = locate_line(geometry, line), line * width.outputs
        plane = x[plane_start:]
        for output in range(max(start, first), min(stop, first + width.outputs)):
            window = window_of(windows, width, output - first, (0, width.length))
            divisor = fixed or window.counted
            if channels == 1:
                write(y, output, sum_one(plane, window) / divisor)
            else:
                sum_channels(plane, window, totals)
                for channel in range(channels):
                    write(y, output * channels + channel, totals[channel] / divisor)
