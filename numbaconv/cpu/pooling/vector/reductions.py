"""What is done to one window, for a strip of channels: two vectors of them.

`cells[cell * pitch + shift]` is the strip's first channel, and `count` its number of channels. Cell
numbers are kept as floats, so that they fit in the same vectors as the values.
"""

from typing import Any, NamedTuple

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.pooling.windows import counted, tap_steps, window_within

inlined = compiled(forceinline=True)


class Window(NamedTuple):
    corner: int  # its first cell
    layers: int
    rows: int
    columns: int
    steps: tuple[int, int, int]  # between those


@inlined
def line_of_windows(axes: np.ndarray, box: Any, layer: int, row: int) -> Window:
    """What the windows of one line of outputs have in common, within a box of inputs."""
    front, layers = window_within(axes[1], layer, box.layer, box.layer_stop)
    top, rows = window_within(axes[2], row, box.row, box.row_stop)
    return Window((front * axes[2].length + top) * axes[3].length, layers, rows, 0, tap_steps(axes))


@inlined
def window_of(line: Window, axes: np.ndarray, box: Any, column: int) -> Window:
    left, columns = window_within(axes[3], column, box.column, box.column_stop)
    return Window(line.corner + left, line.layers, line.rows, columns, line.steps)


@inlined
def divisor_of(sizes: Any, axes: np.ndarray, layer: int, row: int, column: int) -> int:
    """What a window's sum is divided by. A product with its reciprocal would not be exact."""
    cells = counted(axes[1], layer) * counted(axes[2], row) * counted(axes[3], column)
    return sizes.divisor or cells


@inlined
def total(zero: Any, cells: np.ndarray, pitch: int, shift: int, window: Window, count: int) -> Any:
    result = zero
    for layer in range(window.layers):
        for row in range(window.rows):
            cell = window.corner + layer * window.steps[0] + row * window.steps[1]
            for _ in range(window.columns):
                result += simd.load(zero, cells, cell * pitch + shift, count)
                cell += window.steps[2]
    return result


@inlined
def search(zero: Any, cells: np.ndarray, pitch: int, shift: int, window: Window, count: int) -> Any:
    """The maxima, and the cells that hold them."""
    best, winner = simd.splat(zero, -np.inf), simd.splat(zero, window.corner)
    for layer in range(window.layers):
        for row in range(window.rows):
            cell = window.corner + layer * window.steps[0] + row * window.steps[1]
            for _ in range(window.columns):
                value = simd.load(zero, cells, cell * pitch + shift, count)
                wins = (value > best) | (value != value)  # a NaN beats everything
                best = simd.where(wins, value, best)
                winner = simd.where(wins, simd.splat(zero, cell), winner)
                cell += window.steps[2]
    return best, winner


@inlined
def deliver(
    gradient: tuple, cells: np.ndarray, pitch: int, shift: int, window: Window, count: int
) -> Any:
    """Give each lane's share to every cell, or to its winner. Return 1 where a winner was found.

    Unless windows overlap or leave gaps, the cells need not be read.
    """
    shares, winner, to_all, adds = gradient
    found = zero = simd.splat(shares, 0)
    for layer in range(window.layers):
        for row in range(window.rows):
            cell = window.corner + layer * window.steps[0] + row * window.steps[1]
            for _ in range(window.columns):
                index, share = cell * pitch + shift, shares
                if not to_all:
                    is_winner = winner == cell
                    share = simd.where(is_winner, shares, zero)
                    found = simd.where(is_winner, simd.splat(zero, 1), found)
                if adds:
                    share += simd.load(zero, cells, index, count)
                simd.store(share, cells, index, count)
                cell += window.steps[2]
    return simd.first_lanes(found, count)
