"""The one matrix product behind all three passes.

    c[c_rows[i] + column] = bias[column] + sum over j of a[a_rows[i] + depth[j]] * b[j, column]

Rank, stride, dilation and memory order are all in the three offset tables. `b` is a panel: its
rows are exactly as wide as the register tile, and follow one another in memory.
"""

from typing import NamedTuple

import numpy as np

from numbaconv.core.arrays import CACHE_LINE
from numbaconv.core.window import ceil_div
from numbaconv.cpu import simd
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.simd import MAX_VECTORS

# So many rows of `b` stay in the second-level cache while every row of `a` uses them. Cutting a
# long sum into such blocks also keeps it accurate.
DEPTH_BLOCK = 1024
ANY_HEIGHT = 32
PREFETCHES = simd.TARGET.prefetches


class Panels(NamedTuple):
    """The columns of each group, cut into panels of `vectors` vectors."""

    groups: int
    columns: int
    vectors: int
    width: int

    @classmethod
    def fit(cls, groups: int, columns: int, dtype: np.dtype) -> "Panels":
        lanes = simd.lanes(dtype.itemsize)

        def cost(vectors: int) -> float:
            # A narrow tile loads more for each multiply-add.
            return ceil_div(columns, vectors * lanes) * (vectors + 0.25)

        vectors = min(range(1, MAX_VECTORS + 1), key=cost)
        return cls(groups, columns, vectors, vectors * lanes)

    @property
    def per_group(self) -> int:
        return ceil_div(self.columns, self.width)

    @property
    def total(self) -> int:
        return self.groups * self.per_group

    @property
    def ragged(self) -> bool:
        return self.columns % self.width != 0

    @property
    def sizes(self) -> dict[str, int]:
        """The fields that kernels need, for `locate_panel` among others."""
        return {**self._asdict(), "panels_per_group": self.per_group, "panels": self.total}


@compiled
def locate_panel(sizes: np.record, panel: int) -> tuple[int, int, int]:
    """A panel's group, its first column within that group, and how many columns it has."""
    group = panel // sizes.panels_per_group
    column = panel % sizes.panels_per_group * sizes.width
    return group, column, min(sizes.width, sizes.columns - column)


@compiled
def multiply_tiles(vectors: int, most_rows: int, operands: tuple) -> None:
    a, a_rows, depth, b, c, c_rows, bias, upcoming = operands
    simd.keep_small()
    height, width = simd.shape_of(simd.zeros(b, vectors, most_rows))
    # Each step fetches a line of `upcoming`, and one of what follows `b`: often the next `b`.
    ahead, line, b_size = 0, CACHE_LINE // b.itemsize, len(depth) * width
    for row in range(0, len(a_rows), height):
        tile = simd.zeros(b, vectors, most_rows)
        for step in range(len(depth)):
            if PREFETCHES and ahead < b_size:
                simd.prefetch(b, b_size + ahead)
            if PREFETCHES and ahead < len(upcoming):
                simd.prefetch(upcoming, ahead)
            ahead += line
            tile = simd.add_outer(tile, a, a_rows, row, simd.read(depth, step), b, step * width)
        tile = simd.add_row(tile, bias) if len(bias) else simd.add_rows(tile, c, c_rows, row)
        simd.store_rows(tile, c, c_rows, row)


@compiled
def multiply(
    vectors: int,
    a: np.ndarray,
    a_rows: np.ndarray,
    depth: np.ndarray,
    b: np.ndarray,
    c: np.ndarray,
    c_rows: np.ndarray,
    bias: np.ndarray,
    upcoming: np.ndarray,
) -> None:
    """The product above. With an empty bias, add to `c`. `upcoming` is fetched into the cache."""
    simd.keep_small()
    blocks, width = len(depth) // (DEPTH_BLOCK + 1) + 1, vectors * simd.lanes_of(b)
    for block in range(blocks):
        start, stop = len(depth) * block // blocks, len(depth) * (block + 1) // blocks
        steps, rows_of_b, first = depth[start:stop], b[start * width :], bias[:0] if block else bias
        operands = a, a_rows, steps, rows_of_b, c, c_rows, first, upcoming
        # Numba compiles `multiply_tiles` for each pair of constants, which fix its tile's shape.
        if vectors == MAX_VECTORS:
            # The widest tile is six rows high. One or two tiles of four make up the count.
            tall = max(len(a_rows) - (0, 7, 8, 3, 4, 0)[len(a_rows) % 6], 0)
            tall_rows = a, a_rows[:tall], steps, rows_of_b, c, c_rows[:tall], first, upcoming
            multiply_tiles(MAX_VECTORS, ANY_HEIGHT, tall_rows)
            short_rows = a, a_rows[tall:], steps, rows_of_b, c, c_rows[tall:], first, upcoming[:0]
            multiply_tiles(MAX_VECTORS, 4, short_rows)
        elif vectors == 1:
            multiply_tiles(1, ANY_HEIGHT, operands)
        elif MAX_VECTORS > 2:
            if vectors == 2:
                multiply_tiles(2, ANY_HEIGHT, operands)
            else:
                multiply_tiles(3, ANY_HEIGHT, operands)
