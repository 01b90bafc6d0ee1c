"""The one matrix product behind all three passes.

    c[c_rows[i] + column] = bias[column] + sum over j of a[a_rows[i] + depth[j]] * b[j, column]

Rank, stride, dilation and memory order are all in the three offset tables. `b` is a panel: its
rows are exactly as wide as the register tile, and follow one another in memory.
"""

from typing import NamedTuple

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.simd import MAX_VECTORS
from numbaconv.window import ceil_div

# So many rows of `b` stay in the second-level cache while every row of `a` uses them. Cutting a
# long sum into such blocks also keeps it accurate.
DEPTH_BLOCK = 1024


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
def multiply_tiles(vectors: int, operands: tuple) -> None:
    a, a_rows, depth, b, c, c_rows, bias = operands
    simd.keep_small()
    height, width = simd.shape_of(simd.zeros(b, vectors))
    blocks = len(depth) // (DEPTH_BLOCK + 1) + 1
    for block in range(blocks):
        start, stop = len(depth) * block // blocks, len(depth) * (block + 1) // blocks
        for row in range(0, len(a_rows), height):
            tile = simd.zeros(b, vectors)
            for step in range(start, stop):
                tile = simd.add_outer(tile, a, a_rows, row, simd.read(depth, step), b, step * width)
            if block > 0 or len(bias) == 0:
                tile = simd.add_rows(tile, c, c_rows, row)
            else:
                tile = simd.add_row(tile, bias)
            simd.store_rows(tile, c, c_rows, row)


@compiled
def multiply(vectors: int, *operands: np.ndarray) -> None:
    """`multiply(vectors, a, a_rows, depth, b, c, c_rows, bias)`. With an empty bias, add to `c`."""
    # Numba compiles `multiply_tiles` once for each constant, which fixes the shape of its tile.
    if vectors == 1:
        multiply_tiles(1, operands)
    elif vectors == 2:
        multiply_tiles(2, operands)
    elif MAX_VECTORS > 2:
        if vectors == 3:
            multiply_tiles(3, operands)
        else:
            multiply_tiles(4, operands)
