"""Pooling windows, as kernels see them. A pixel or an output is a flat number within its plane."""

from typing import NamedTuple

from numbaconv.core import indexing
from numbaconv.core.indexing import PoolAxis
from numbaconv.cuda.common.layout import Triple, unravel
from numbaconv.cuda.runtime.aliases import Pointer, Scalar
from numbaconv.cuda.runtime.compiler import device_function, types

window_within = device_function(indexing.window_within)
outputs_reaching = device_function(indexing.outputs_reaching)


class PoolArrays(NamedTuple):
    """The arrays of a tuned kernel."""

    source: Pointer  # x or dy
    result: Pointer  # y or dx; null, if a maximum is to find its indices alone
    indices: Pointer  # laid out as y is; null, if there are none


class PoolGeometry(NamedTuple):
    depth: PoolAxis
    height: PoolAxis
    width: PoolAxis
    divisor: int  # of every average; if zero, each window has its own count


class ClippedWindow(NamedTuple):
    """The part of an output's window that lies inside the input."""

    corner: int  # its first pixel
    layers: int
    rows: int
    columns: int
    steps: Triple  # in pixels, between its layers, its rows and its columns


@device_function
def beats(value: Scalar, best: Scalar) -> bool:
    """Whether a later pixel takes over as the maximum. A NaN beats everything."""
    return (value > best) | (value != value)


@device_function
def is_pixel(index: int, pixels: int) -> bool:
    """`0 <= index < pixels` in one comparison of 64 bits: a caller's index may be anything."""
    return types.uint64(index) < types.uint64(pixels)


@device_function
def window_of(pool: PoolGeometry, output: int) -> ClippedWindow:
    depth, height, width = pool.depth, pool.height, pool.width
    layer, row, column = unravel(output, height.outputs, width.outputs)
    front, layers = window_within(depth, layer, 0, depth.length)
    top, rows = window_within(height, row, 0, height.length)
    left, columns = window_within(width, column, 0, width.length)
    plane = height.length * width.length
    steps = depth.dilation * plane, height.dilation * width.length, width.dilation
    corner = (front * height.length + top) * width.length + left
    return ClippedWindow(corner, layers, rows, columns, steps)


@device_function
def pixel_in(window: ClippedWindow, layer: int, row: int, column: int) -> int:
    steps = window.steps
    return window.corner + layer * steps[0] + row * steps[1] + column * steps[2]


@device_function
def counted_taps(axis: PoolAxis, output: int) -> int:
    return window_within(axis, output, axis.counted_start, axis.counted_stop)[1]


@device_function
def divisor_of(pool: PoolGeometry, layer: int, row: int, column: int) -> int:
    """What the sum of this output's window is divided by."""
    if pool.divisor:
        return pool.divisor
    layers, rows = counted_taps(pool.depth, layer), counted_taps(pool.height, row)
    return layers * rows * counted_taps(pool.width, column)


@device_function
def divisor_at(pool: PoolGeometry, output: int) -> int:
    return divisor_of(pool, *unravel(output, pool.height.outputs, pool.width.outputs))


@device_function
def outputs_over(pool: PoolGeometry, d: int, h: int, w: int) -> tuple[tuple[int, int], ...]:
    """Along each axis, the range of outputs whose windows span a pixel."""
    layers = outputs_reaching(pool.depth, (d, d + 1))
    rows = outputs_reaching(pool.height, (h, h + 1))
    return layers, rows, outputs_reaching(pool.width, (w, w + 1))


@device_function
def has_tap(axis: PoolAxis, output: int, position: int) -> bool:
    return window_within(axis, output, position, position + 1)[1] > 0


@device_function
def has_tap_on(pool: PoolGeometry, output: Triple, pixel: Triple) -> bool:
    return (
        has_tap(pool.depth, output[0], pixel[0])
        and has_tap(pool.height, output[1], pixel[1])
        and has_tap(pool.width, output[2], pixel[2])
    )
