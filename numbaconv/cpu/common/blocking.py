"""Cache blocking: cut the outputs into boxes, and the boxes into jobs for the threads.

Every problem here has four axes: the batch, then depth, height and width. A lower rank has axes of
length one in front.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np

from numbaconv.core.arrays import Format
from numbaconv.core.problem import Shape
from numbaconv.core.task import Pass, Task
from numbaconv.core.window import ceil_div
from numbaconv.cpu.runtime.kernel import compiled
from numbaconv.cpu.runtime.launch import table

Item = TypeVar("Item")
AXES = 4


def four_axes(batch: Item, spatial: Sequence[Item], filler: Item) -> tuple[Item, ...]:
    return (batch, *[filler] * (AXES - 1 - len(spatial)), *spatial)


def source_and_target(task: Task) -> tuple[Shape, Shape]:
    """The shapes of the array that a pass slides its windows over, and of the other one."""
    x, y = task.problem.input_shape, task.problem.output_shape
    return (y, x) if task.pass_ is Pass.CONV_INPUT else (x, y)


def steps_of(shape: Shape, form: Format) -> tuple[Shape, int]:
    """An array's steps along the four axes, and between its channels."""
    batch_step, channel_step, *spatial = form.steps(shape)
    return four_axes(batch_step, spatial, 0), channel_step


def largest_box(lengths: Shape, fits: Callable[[Shape], bool]) -> Shape:
    """The largest box that `fits` and is a run of consecutive pixels."""
    box = [1] * len(lengths)
    for axis in reversed(range(len(lengths))):
        sizes = range(1, lengths[axis] + 1)
        outer, inner = box[:axis], box[axis + 1 :]
        if len(sizes) == 1 or fits((*outer, lengths[axis], *inner)):
            box[axis] = lengths[axis]
            continue
        size = max(bisect_right(sizes, False, key=lambda size: not fits((*outer, size, *inner))), 1)
        box[axis] = _evened(lengths[axis], size)
        break
    return tuple(box)


def compact_box(
    lengths: Shape, fits: Callable[[Shape], bool], cost: Callable[[Shape], int]
) -> Shape:
    """A box that `fits`, grown along whichever axis gives the most pixels for its `cost`."""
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


class BlockAxis(NamedTuple):
    start: int  # of the pixels that are covered
    stop: int
    size: int  # of a block
    blocks: int
    blocks_inside: int  # those of all later axes together


Blocks = Sequence[BlockAxis]  # a `BlockGrid` as kernels take it


class BlockGrid:
    """Ranges of pixels, cut into blocks of the size `box` and numbered along the last axis first.

    Where each block is several items of work, such as its panels, those are numbered innermost.
    """

    def __init__(self, ranges: Sequence[range], box: Shape) -> None:
        self.lengths, self.box = tuple(map(len, ranges)), box
        self.counts = tuple(map(ceil_div, self.lengths, box))
        self.total = prod(self.counts)
        self.blocks: Blocks = table(
            BlockAxis(
                own.start, own.stop, box[axis], self.counts[axis], prod(self.counts[axis + 1 :])
            )
            for axis, own in enumerate(ranges)
        )

    @classmethod
    def over(cls, lengths: Shape, box: Shape) -> "BlockGrid":
        return cls([*map(range, lengths)], box)

    def even_bounds(self, parts: int) -> np.ndarray:
        """Bounds that cut the blocks into runs of near-equal work."""
        return self._bounds([part / parts for part in range(parts)], 1)

    def job_bounds(self, parts: int, items_per_block: int) -> np.ndarray:
        """Bounds that cut each part's share of the items into ever shorter jobs.

        This is guided scheduling: the short ones let a part that is done help with the rest.
        """
        starts = [1 - 0.5**job for job in range(6 if parts > 1 else 1)]
        shares = [(part + start) / parts for part in range(parts) for start in starts]
        return self._bounds(shares, items_per_block)

    def _bounds(self, shares: list[float], items_per_block: int) -> np.ndarray:
        bounds = [self._item_after(share, items_per_block) for share in shares]
        return np.array([*bounds, self.total * items_per_block], np.int64)

    def _item_after(self, share: float, items_per_block: int) -> int:
        """The item that starts nearest to this share of the work. Edge blocks count for less."""
        remaining, block, pixels = int(prod(self.lengths) * items_per_block * share), 0, 1
        for axis, (length, size) in enumerate(zip(self.lengths, self.box, strict=True)):
            work = pixels * size * prod(self.lengths[axis + 1 :]) * items_per_block
            number, remaining = divmod(remaining, work)
            block = block * self.counts[axis] + number
            pixels *= min(size, length - number * size)
        return block * items_per_block + round(remaining / pixels)


@compiled
def block_range(axis: BlockAxis, block: int) -> tuple[int, int]:
    """Where a block starts and stops along one axis."""
    start = axis.start + block // axis.blocks_inside % axis.blocks * axis.size
    return start, min(start + axis.size, axis.stop)


@compiled
def share_before(blocks: Blocks, block: int) -> float:
    """The share of all pixels that come before a block's first."""
    share = 0.0
    for number in range(AXES - 1, -1, -1):
        axis = blocks[number]
        share = (share + block_range(axis, block)[0] - axis.start) / (axis.stop - axis.start)
    return share
