"""Find the tiles that Winograd must not compute.

The transforms mix all of a tile's cells, and only cancellation keeps an output free of those
outside its window. A NaN never cancels, and a huge value leaves a huge rounding error. So a tile is
safe only if its cells are of like size. A cell's size is the largest exponent among its channels;
zero has 0.

A set of a tile's cells is an integer here, with a byte for each row.
"""

from typing import Any

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.jit import compiled

# Sizes may differ by 2 ** 12: far below a no-data mark's million, and rarely reached by real data.
WIDEST_RANGE = 12
UNSAFE = -1


@compiled
def measure_cells(buffer: np.ndarray, pitch: int, channels: int, sizes: np.ndarray) -> None:
    simd.keep_small()
    lanes = simd.lanes_of(buffer)
    for cell in range(len(sizes)):
        size = simd.splat(buffer, 0)
        for channel in range(0, channels, lanes):
            count = min(lanes, channels - channel)
            size = simd.larger_size(size, simd.load(buffer, buffer, cell * pitch + channel, count))
        simd.write(sizes, cell, simd.largest_exponent(size))


@compiled(forceinline=True)
def filled_cells(sizes: np.ndarray, corner: int, shape: Any, steps: Any, limit: int) -> int:
    """The set of a tile's cells that are not zero, or `UNSAFE` if those are unlike in size."""
    largest, smallest, filled = 0, limit, 0
    for row in range(shape[0]):
        for column in range(shape[1]):
            size = simd.read(sizes, corner + row * steps[0] + column * steps[1])
            largest, smallest = max(largest, size), min(smallest, size if size else limit)
            filled |= (size > 0) << (8 * row + column)
    return filled if largest < limit and largest - smallest <= WIDEST_RANGE else UNSAFE


@compiled(forceinline=True)
def rectangle(rows: int, columns: int) -> int:
    return (0x0101010101010101 & ((1 << 8 * rows) - 1)) * ((1 << columns) - 1)


@compiled(forceinline=True)
def no_window_is_empty(filled: int, window: Any, places: Any) -> bool:
    """Whether a window meets a filled cell wherever it is placed."""
    met = 0
    for row in range(window[0]):
        for column in range(window[1]):
            met |= filled >> (8 * row + column)
    wanted = rectangle(places[0], places[1])
    return filled == 0 or met & wanted == wanted


@compiled(forceinline=True)
def is_safe(
    cell_sizes: np.ndarray,
    sizes: Any,
    tile: Any,
    layers: np.ndarray,
    shape: Any,
    window: Any,
    places: Any,
) -> bool:
    """Next to zeros anything is huge, so a window of nothing but zeros is unsafe too."""
    steps = sizes.cell_row, sizes.cell_column
    for layer in layers:
        corner = tile.cell + (layer // sizes.pitch if layer else 0)
        filled = filled_cells(cell_sizes, corner, shape, steps, sizes.safe_exponent)
        if filled == UNSAFE or not no_window_is_empty(filled, window, places):
            return False
    return True
