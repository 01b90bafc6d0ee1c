"""What is done to one window, for a strip of channels: two vectors of them.

A window is its first cell, its numbers of layers, rows and columns, and the steps between those.
`cells[cell * pitch + shift]` is the strip's first channel. Cell numbers are kept as floats, so that
they fit in the same vectors as the values.
"""

from typing import Any

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.jit import compiled

inlined = compiled(forceinline=True)


@inlined
def total(zero: Any, cells: np.ndarray, pitch: int, shift: int, window: Any, count: int) -> Any:
    corner, (layers, rows, columns), steps = window
    result = zero
    for layer in range(layers):
        for row in range(rows):
            cell = corner + layer * steps[0] + row * steps[1]
            for _ in range(columns):
                result += simd.load(zero, cells, cell * pitch + shift, count)
                cell += steps[2]
    return result


@inlined
def search(zero: Any, cells: np.ndarray, pitch: int, shift: int, window: Any, count: int) -> Any:
    """The maxima, and the cells that hold them."""
    corner, (layers, rows, columns), steps = window
    best, winner = simd.splat(zero, -np.inf), simd.splat(zero, corner)
    for layer in range(layers):
        for row in range(rows):
            cell = corner + layer * steps[0] + row * steps[1]
            for _ in range(columns):
                value = simd.load(zero, cells, cell * pitch + shift, count)
                wins = (value > best) | (value != value)  # a NaN beats everything
                best = simd.where(wins, value, best)
                winner = simd.where(wins, simd.splat(zero, cell), winner)
                cell += steps[2]
    return best, winner


@inlined
def deliver(
    shares: Any,
    winner: Any,
    cells: np.ndarray,
    pitch: int,
    shift: int,
    window: Any,
    count: int,
    to_all: bool,
    adds: bool,
) -> Any:
    """Give each lane's share to every cell, or to its winner. Return 1 in the lanes that found it."""
    corner, (layers, rows, columns), steps = window
    found = zero = simd.splat(shares, 0)
    for layer in range(layers):
        for row in range(rows):
            cell = corner + layer * steps[0] + row * steps[1]
            for _ in range(columns):
                index, share = cell * pitch + shift, shares
                if not to_all:
                    is_winner = winner == cell
                    share = simd.where(is_winner, shares, zero)
                    found = simd.where(is_winner, simd.splat(zero, 1), found)
                if adds:
                    share += simd.load(zero, cells, index, count)
                simd.store(share, cells, index, count)
                cell += steps[2]
    return found
