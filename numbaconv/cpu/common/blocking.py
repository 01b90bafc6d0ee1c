"""Cut a grid of cells into cache-sized boxes, and deal the boxes out to threads.

Every problem here has four axes: the batch, then depth, height and width. A lower rank has axes of
length one in front.
"""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from math import prod
from typing import Any, TypeVar

import numpy as np

from numbaconv.core.arrays import CACHE_LINE
from numbaconv.core.problem import Shape
from numbaconv.core.window import ceil_div
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.simd import take_ticket

Item = TypeVar("Item")
AXES = 4


def four_axes(batch: Item, spatial: Sequence[Item], filler: Item) -> tuple[Item, ...]:
    return (batch, *[filler] * (AXES - 1 - len(spatial)), *spatial)


def records(*rows: Mapping[str, float]) -> np.ndarray:
    """Named numbers, in a form that is quick to pass to a kernel: `table[row].name`."""
    fields = tuple(
        (name, "f8" if type(value) is float else "i8") for name, value in rows[0].items()
    )
    return np.array([tuple(row.values()) for row in rows], _record_dtype(fields))


@cache  # Numba remembers every dtype object that it meets
def _record_dtype(fields: tuple[tuple[str, str], ...]) -> np.dtype:
    return np.dtype(list(fields))


def largest_box(lengths: Shape, fits: Callable[[Shape], bool]) -> Shape:
    """The largest box that `fits` and is a run of consecutive cells."""
    box = [1] * len(lengths)
    for axis in reversed(range(len(lengths))):
        sizes = range(1, lengths[axis] + 1)
        outer, inner = box[:axis], box[axis + 1 :]
        size = max(bisect_right(sizes, False, key=lambda size: not fits((*outer, size, *inner))), 1)
        box[axis] = _evened(lengths[axis], size)
        if size < lengths[axis]:
            break
    return tuple(box)


def compact_box(
    lengths: Shape, fits: Callable[[Shape], bool], cost: Callable[[Shape], int]
) -> Shape:
    """A box that `fits`, grown along whichever axis gives the most cells for its `cost`."""
    box = (1,) * len(lengths)
    while True:
        grown = [
            (*box[:axis], min(size + size // 2 + 1, length), *box[axis + 1 :])
            for axis, (size, length) in enumerate(zip(box, lengths, strict=True))
            if size < length
        ]
        if not (candidates := [*filter(fits, reversed(grown))]):
            return tuple(map(_evened, lengths, box))
        box = max(candidates, key=lambda box: prod(box) / cost(box))


def _evened(length: int, size: int) -> int:
    """A size that takes as many boxes, but leaves no sliver at the end."""
    return ceil_div(length, ceil_div(length, size))


class Grid:
    """Ranges of cells, cut into blocks of the size `box` and numbered along the last axis first."""

    def __init__(self, ranges: Sequence[range], box: Shape) -> None:
        self.lengths, self.box = tuple(map(len, ranges)), box
        self.counts = tuple(map(ceil_div, self.lengths, box))
        self.cells, self.blocks = prod(self.lengths), prod(self.counts)
        self.table = records(
            *(
                {
                    "start": cells.start,
                    "stop": cells.stop,
                    "box": box[axis],
                    "blocks": self.counts[axis],
                    "blocks_inside": prod(self.counts[axis + 1 :]),
                }
                for axis, cells in enumerate(ranges)
            )
        )

    def split(self, parts: int) -> np.ndarray:
        """Bounds that cut the blocks into runs of near-equal work."""
        return self._cut([part / parts for part in range(parts)], 1)

    def taper(self, threads: int, items_per_block: int) -> np.ndarray:
        """Each thread's share of the items, in ever shorter runs so that others can help out."""
        starts = [1 - 0.5**run for run in range(6 if threads > 1 else 1)]
        shares = [(thread + start) / threads for thread in range(threads) for start in starts]
        return self._cut(shares, items_per_block)

    def _cut(self, shares: list[float], items_per_block: int) -> np.ndarray:
        bounds = [self._item_after(share, items_per_block) for share in shares]
        return np.array([*bounds, self.blocks * items_per_block], np.int64)

    def _item_after(self, share: float, items_per_block: int) -> int:
        """The item that starts nearest to this share of the work. Edge blocks count for less."""
        remaining, block, cells = int(self.cells * items_per_block * share), 0, 1
        for axis, (length, size) in enumerate(zip(self.lengths, self.box, strict=True)):
            slab = cells * size * prod(self.lengths[axis + 1 :]) * items_per_block
            number, remaining = divmod(remaining, slab)
            block = block * self.counts[axis] + number
            cells *= min(size, length - number * size)
        return block * items_per_block + round(remaining / cells)


@compiled
def block_range(axis: Any, block: int) -> tuple[int, int]:
    """Where a block starts and stops along one axis of a grid's table."""
    start = axis.start + block // axis.blocks_inside % axis.blocks * axis.box
    return start, min(start + axis.box, axis.stop)


@compiled
def position_of(grid: np.ndarray, block: int) -> float:
    """The share of a grid's cells that come before a block's first."""
    share = 0.0
    for axis in range(len(grid) - 1, -1, -1):
        start, _ = block_range(grid[axis], block)
        share = (share + start - grid[axis].start) / (grid[axis].stop - grid[axis].start)
    return share


def new_tickets(parts: int) -> np.ndarray:
    """A counter for each part, each on cache lines of its own."""
    return np.zeros((parts, 2 * CACHE_LINE // 8), np.int64)


@compiled
def take_job(tickets: np.ndarray, part: int, jobs: int) -> int:
    """The next job of a part's own share, or else of another's; -1 when none is left.

    Own jobs come first because their data tends to be in that core's caches, from the last call.
    """
    parts = len(tickets)
    for turn in range(parts):
        owner = (part + turn) % parts
        job = jobs * owner // parts + take_ticket(tickets[owner])
        if job < jobs * (owner + 1) // parts:
            return job
    return -1
