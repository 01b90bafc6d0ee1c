"""Padding and sliding windows, by NumPy indexing.

A padded array here holds only the positions that some tap reads, so a huge stride costs nothing.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from numbaconv.core.problem import Shape
from numbaconv.core.window import Window

NUMPY_MODES: dict[str, Any] = {
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
    "symmetric": "symmetric",
}


def _positions(window: Window, outputs: int) -> np.ndarray:
    """Where each tap of each output lies, from the start of the padding."""
    return np.arange(window.size)[:, None] * window.dilation + np.arange(outputs) * window.stride


def pixel_numbers(length: int, window: Window, outputs: int) -> np.ndarray:
    """The pixel that each position under the windows reads: 1 for the first, 0 for none."""
    positions = np.unique(_positions(window, outputs))
    if window.mode == "zeros":
        pixels = positions - window.before
        return np.where((pixels >= 0) & (pixels < length), pixels + 1, 0)
    widths = window.before, max(positions[-1] + 1 - window.before - length, 0)
    return np.pad(np.arange(1, length + 1), widths, NUMPY_MODES[window.mode])[positions]


def pad(x: np.ndarray, windows: Sequence[Window], outputs: Shape) -> np.ndarray:
    for axis, (window, count) in enumerate(zip(windows, outputs, strict=True), start=2):
        filler = np.zeros((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)
        x = np.concatenate([filler, x], axis).take(
            pixel_numbers(x.shape[axis], window, count), axis
        )
    return x


def unpad(
    padded: np.ndarray, windows: Sequence[Window], outputs: Shape, lengths: Shape
) -> np.ndarray:
    """The adjoint of `pad`: add each position to the pixel that it was copied from."""
    for axis, (window, count, length) in enumerate(zip(windows, outputs, lengths, strict=True), 2):
        positions = np.moveaxis(padded, axis, 0)
        pixels = np.zeros((length + 1, *positions.shape[1:]))
        for number, values in zip(pixel_numbers(length, window, count), positions, strict=True):
            pixels[number] += values
        padded = np.moveaxis(pixels[1:], 0, axis)
    return padded


def padded_shape(shape: Shape, windows: Sequence[Window], outputs: Shape) -> Shape:
    axes = zip(shape[2:], windows, outputs, strict=True)
    return (*shape[:2], *(len(pixel_numbers(*axis)) for axis in axes))


def taps(windows: Sequence[Window], outputs: Shape) -> Iterator[tuple[tuple, tuple]]:
    """For each tap: its index in a weight, and what it reads of a padded input."""
    places = [np.unique_inverse(each).inverse_indices for each in map(_positions, windows, outputs)]
    for tap in np.ndindex(*(window.size for window in windows)):
        reads = np.ix_(*(axis[index] for axis, index in zip(places, tap, strict=True)))
        yield (..., *tap), (..., *reads)
