"""A packed copy as a matrix in tiles. Its inner axes make the columns, and the others the rows.

The axes along which the array is contiguous go to the rows. A tile is then read down its columns
and written along its rows, and both accesses coalesce.
"""

from collections.abc import Sequence
from math import lcm, prod
from typing import NamedTuple

from numbaconv.core.window import ceil_div
from numbaconv.cuda.common.coalescing import SECTOR, WARP
from numbaconv.cuda.common.fast_divmod import FastDivmod
from numbaconv.cuda.common.vectors import round_up

SIDE_AXES = 3  # the most that make up the rows, or the columns


class PackedAxis(NamedTuple):
    """An axis of the copy. Its first `filled` entries lie `step` apart; the rest are zero."""

    length: FastDivmod
    filled: int
    step: int

    @classmethod
    def of(cls, filled: int, step: int, multiple: int = 1) -> "PackedAxis":
        return cls(FastDivmod.of(round_up(filled, multiple)), filled, step)

    def padded(self, multiple: int = 4) -> "PackedAxis":
        return self.of(self.filled, self.step, multiple)


def count_elements(axes: Sequence[PackedAxis]) -> int:
    return prod(axis.length.value for axis in axes)


class Side(NamedTuple):
    """The rows or the columns. Their numbers count through these axes, the last one fastest."""

    axes: tuple[PackedAxis, ...]
    copy_steps: tuple[int, ...]
    total: int
    per_tile: int

    @classmethod
    def of(cls, axes: Sequence[PackedAxis], chosen: Sequence[int], per_tile: int) -> "Side":
        own, missing = [axes[each] for each in chosen], SIDE_AXES - len(chosen)
        steps = (0,) * missing + tuple(count_elements(axes[each + 1 :]) for each in chosen)
        return cls((*[PackedAxis.of(1, 0)] * missing, *own), steps, count_elements(own), per_tile)

    @property
    def tiles(self) -> int:
        return ceil_div(self.total, self.per_tile)


class Walk(NamedTuple):
    """An order in which threads take a tile's elements: line by line, of rows or of columns."""

    line: FastDivmod  # the elements of one line
    line_pitch: int  # in shared memory, skew included; only for lines that are a warp long
    element_pitch: int


class Tiling(NamedTuple):
    rows: Side
    columns: Side
    tiles_across: FastDivmod
    reads_down: int  # whether the lines that are read are columns
    reading: Walk
    writing: Walk
    skew: FastDivmod  # shared memory skips a word after so many, against bank conflicts

    @classmethod
    def of(cls, axes: Sequence[PackedAxis], row_axes: int) -> "Tiling":
        """For up to four axes, of which the first `row_axes` must go to the rows."""
        row_axes = sum(axis.length.value > 1 for axis in axes[:row_axes])
        axes = [axis for axis in axes if axis.length.value > 1]
        if len(axes) == row_axes:  # the columns need an axis too
            axes = [*axes, PackedAxis.of(1, 0)]
        run, most_rows = _contiguous_run(axes)
        fewest = max(row_axes, len(axes) - SIDE_AXES, *(each + 1 for each in run))
        most = len(axes) - 1 if most_rows == WARP else fewest  # few rows need many columns
        options = [
            cls._split(axes, split, bool(run), most_rows) for split in range(fewest, most + 1)
        ]
        return min(options, key=lambda option: option.rows.tiles * option.columns.tiles)

    @classmethod
    def _split(
        cls, axes: Sequence[PackedAxis], split: int, reads_down: bool, most_rows: int
    ) -> "Tiling":
        """One side of a tile is always a warp long, so that no warp has idle threads."""
        width = min(count_elements(axes[split:]), WARP)
        height = WARP if width < WARP else min(count_elements(axes[:split]), most_rows)
        rows = Side.of(axes, _by_step(axes, range(split))[::-1], height)
        columns = Side.of(axes, range(split, len(axes)), width)
        # In shared memory, the tile lies in lines along its shorter side, or else in rows.
        side = min(height, width) if reads_down else width
        along, against = Walk(FastDivmod.of(side), side + 1, 1), Walk(FastDivmod.of(WARP), 1, side)
        if not reads_down:
            walks = along, along
        else:
            walks = (along, against) if height < width else (against, along)
        skew = FastDivmod.of(lcm(side, WARP))
        return cls(rows, columns, FastDivmod.of(columns.tiles), reads_down, *walks, skew)


def _by_step(axes: Sequence[PackedAxis], numbers: range) -> list[int]:
    """The array's innermost axis first. An axis with one entry is nowhere, and comes last."""
    return sorted(numbers, key=lambda each: (axes[each].filled == 1, axes[each].step))


def _contiguous_run(axes: Sequence[PackedAxis]) -> tuple[list[int], int]:
    """The array's innermost axes, as many as coalescing needs, and the most rows for a tile.

    The copy's innermost axis must stay with the columns. If the run goes on into it, as from a
    filter's nine taps into its channels, a tile takes just the nine: its columns then adjoin.
    """
    run: list[int] = []
    for each in _by_step(axes, range(len(axes))):
        length = count_elements([axes[number] for number in run])
        if length >= WARP or length % SECTOR == 0:
            break
        if each == len(axes) - 1:
            return run, length if run else WARP
        run.append(each)
    return run, WARP
