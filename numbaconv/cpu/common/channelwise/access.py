"""Reach the cells of an item's boxes, with their channels innermost.

A box is a record from `runs.py`. Its cells lie in one run, from `first` to `last`.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from numbaconv.core.arrays import CACHE_LINE
from numbaconv.cpu import simd
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.strips.runs import PACE

LONG_RUN, LOOKAHEAD = 256, 128  # cells


class Image(NamedTuple):
    number: int
    channels: int
    pitch: int  # between two cells


@compiled(forceinline=True)
def image_of(sizes: Any, number: int) -> Image:
    return Image(number, min(sizes.pitch, sizes.planes - number * sizes.pitch), sizes.pitch)


@compiled(forceinline=True)
def index_of(image: Image, box: Any, cell: int) -> int:
    """Where a cell lies in an array that has its channels innermost."""
    return (image.number * box.cells + cell) * image.pitch


@compiled
def transpose(
    like: np.ndarray,
    source: np.ndarray,
    pitch: int,
    target: np.ndarray,
    target_pitch: int,
    shape: tuple[int, int],
) -> None:
    """`target[j * target_pitch + i] = source[i * pitch + j]`. One side is planes, and far away."""
    simd.keep_small()
    lanes, (height, width) = simd.lanes_of(like), shape
    for row in range(0, height, lanes):
        for column in range(0, width, lanes):
            rows, columns = min(lanes, height - row), min(lanes, width - column)
            start, slot = row * pitch + column, column * target_pitch + row
            square = simd.transpose(simd.load_square(like, source, start, pitch, rows, columns))
            simd.store_square(square, target, slot, target_pitch, columns, rows)
            for plane in range(rows if width > LONG_RUN else 0):
                simd.prefetch(source, start + plane * pitch + LOOKAHEAD)
            for plane in range(columns if height > LONG_RUN else 0):
                simd.prefetch(target, slot + plane * target_pitch + LOOKAHEAD)


@cache
def movers(is_planar: bool) -> tuple[Any, Any, Any]:
    """`place`, `fetch` and `send`. Each takes an array, a buffer, an image and a box."""

    @compiled(inline="always")  # a call could not return a slice
    def place(array: np.ndarray, buffer: np.ndarray, image: Image, box: Any) -> np.ndarray:
        """Where the box's run is, or should go."""
        if is_planar:
            return buffer
        return array[index_of(image, box, box.first) :]

    @compiled(forceinline=True)
    def fetch(array: np.ndarray, buffer: np.ndarray, image: Image, box: Any) -> None:
        if is_planar:
            planes, shape = (
                array[index_of(image, box, 0) + box.first :],
                (image.channels, box.last - box.first),
            )
            transpose(buffer, planes, box.cells, buffer, image.pitch, shape)

    @compiled(forceinline=True)
    def send(array: np.ndarray, buffer: np.ndarray, image: Image, box: Any) -> None:
        if is_planar and len(array):
            planes, shape = (
                array[index_of(image, box, 0) + box.first :],
                (box.last - box.first, image.channels),
            )
            transpose(buffer, buffer, image.pitch, planes, box.cells, shape)

    return place, fetch, send


@compiled(forceinline=True)
def look_ahead(
    array: np.ndarray, image: Image, box: Any, visited: int, cells: int, channel: int, channels: int
) -> None:
    """Prefetch the run after the box's, in step with the visit to some channels of some cells.

    Several rows are read side by side, and the hardware alone then gets a third of the bandwidth.
    """
    done = visited * image.pitch + channel * cells
    start = index_of(image, box, box.last) + done * box.pace // PACE
    for index in range(
        start, start + channels * cells * box.pace // PACE, CACHE_LINE // array.itemsize
    ):
        simd.prefetch(array, index)
