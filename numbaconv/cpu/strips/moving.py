"""Reach an item's runs of cells, with their channels innermost."""

from functools import cache
from typing import Any

import numpy as np

from numbaconv.arrays import CACHE_LINE
from numbaconv.cpu import simd
from numbaconv.cpu.jit import compiled


@compiled
def transpose(
    like: np.ndarray,
    source: np.ndarray,
    pitch: int,
    target: np.ndarray,
    target_pitch: int,
    height: int,
    width: int,
) -> None:
    """`target[j * target_pitch + i] = source[i * pitch + j]`"""
    simd.keep_small()
    lanes = simd.lanes_of(like)
    for row in range(0, height, lanes):
        for column in range(0, width, lanes):
            rows, columns = min(lanes, height - row), min(lanes, width - column)
            start, slot = row * pitch + column, column * target_pitch + row
            if rows == lanes and columns == lanes:  # with constant sizes there is no mask or branch
                square = simd.transpose(simd.load_square(like, source, start, pitch, lanes, lanes))
                simd.store_square(square, target, slot, target_pitch, lanes, lanes)
            else:
                square = simd.transpose(simd.load_square(like, source, start, pitch, rows, columns))
                simd.store_square(square, target, slot, target_pitch, columns, rows)
            if width > height:
                if pitch > 16 * lanes:
                    for plane in range(rows):
                        simd.prefetch(source, start + plane * pitch + 8 * lanes)
            elif target_pitch > 16 * lanes:
                for plane in range(columns):
                    simd.prefetch(target, slot + plane * target_pitch + 8 * lanes)


@cache
def movers(is_planar: bool) -> tuple[Any, Any, Any]:
    """`fetch`, `place` and `send`. Each takes an array, a buffer, and a part of the array:
    `(image, cells in an image, first cell, last cell, channels, pitch)`.
    """

    @compiled(inline="always")  # a call could not return a slice
    def place(array: np.ndarray, buffer: np.ndarray, part: tuple) -> np.ndarray:
        """Where the part's cells are, or should go, with their channels innermost."""
        image, cells, first, _, _, pitch = part
        if is_planar:
            return buffer
        return array[(image * cells + first) * pitch :]

    @compiled(forceinline=True)
    def fetch(array: np.ndarray, buffer: np.ndarray, part: tuple) -> None:
        image, cells, first, last, channels, pitch = part
        if is_planar:
            planes = array[image * pitch * cells + first :]
            transpose(buffer, planes, cells, buffer, pitch, channels, last - first)

    @compiled(forceinline=True)
    def send(array: np.ndarray, buffer: np.ndarray, part: tuple) -> None:
        image, cells, first, last, channels, pitch = part
        if is_planar and len(array):
            planes = array[image * pitch * cells + first :]
            transpose(buffer, buffer, pitch, planes, cells, last - first, channels)

    return fetch, place, send


@compiled(forceinline=True)
def parts_of(sizes: Any, run: Any, image: int) -> tuple[tuple, tuple]:
    """An item's parts of the arrays that are shaped like `x`, and like `y`."""
    channels = min(sizes.pitch, sizes.planes - image * sizes.pitch)
    return (
        (image, sizes.inputs, run.first_input, run.last_input, channels, sizes.pitch),
        (image, sizes.outputs, run.first_output, run.last_output, channels, sizes.pitch),
    )


@compiled(forceinline=True)
def look_ahead(array: np.ndarray, part: tuple, visited: int, step: int, pace: int) -> None:
    """Prefetch the run that follows `part`: `pace` values for each output of this one.

    Several rows are read side by side, and the hardware alone then gets a third of the bandwidth.
    """
    image, cells, _, last, _, pitch = part
    start = (image * cells + last) * pitch + visited * pace
    for index in range(start, start + step * pace, CACHE_LINE // array.itemsize):
        simd.prefetch(array, index)
