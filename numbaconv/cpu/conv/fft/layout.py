"""Choose the length of the transforms, and the box of outputs that fits one."""

from collections.abc import Iterator
from itertools import product
from math import log2, prod
from typing import NamedTuple

from numbaconv.core.problem import Shape
from numbaconv.core.task import Task
from numbaconv.core.window import ceil_div
from numbaconv.cpu.common.blocking import four_axes, source_and_target
from numbaconv.cpu.runtime import limits

# Measured, in multiply-adds of the other algorithms: for each value of a transform and each of its
# levels, for packing or storing one, and for each product of two spectra.
LEVEL_COST, MOVE_COST, PRODUCT_COST = 8, 120, 30
CACHED_LENGTH = 2**14  # each doubling beyond this adds to the cost, as if it were three levels
SHORTEST, LONGEST = 2**6, 2**19
MOST_BYTES = 40 * 2**20  # for one thread's buffers


class Layout(NamedTuple):
    """Shapes here are of the depth, height and width. Blocks cover the target, or `dy`."""

    length: int
    box: Shape  # of a block's outputs
    taps: Shape
    outputs: Shape  # with the batch in front
    groups: int
    channels: int  # of the source, in a group
    filters: int  # the same of the target

    @property
    def halo(self) -> Shape:
        return tuple(size + taps - 1 for size, taps in zip(self.box, self.taps, strict=True))

    @property
    def pairs(self) -> int:
        """Of blocks, in one group."""
        return ceil_div(prod(map(ceil_div, self.outputs, (1, *self.box))), 2)

    @property
    def bytes(self) -> int:
        """A bound on one thread's buffers."""
        weights = self.channels * self.filters
        signals = 2 * self.channels + weights + 2 * self.filters - 1
        return 16 * self.length * signals + 16 * weights * prod(self.taps)

    @property
    def is_affordable(self) -> bool:
        return self.length <= LONGEST and self.bytes <= MOST_BYTES

    @property
    def macs(self) -> int:
        """By the usual count for radix 4, and four for each product of two spectra."""
        each = (self.channels + self.filters) * 2 * log2(
            self.length
        ) + 4 * self.channels * self.filters
        return round(self.groups * self.pairs * self.length * each)

    def cost(self, threads: int) -> float:
        """That of the busiest thread."""
        threads, weights = min(threads, limits.affordable(self.bytes)), self.channels * self.filters
        transform = LEVEL_COST * (log2(self.length) + 3 * max(log2(self.length / CACHED_LENGTH), 0))
        pair = (self.channels + self.filters) * (transform + MOVE_COST) + PRODUCT_COST * weights
        pairs = ceil_div(self.groups * self.pairs, threads)
        return self.length * (pairs * pair + ceil_div(pairs, self.pairs) * weights * transform)


def smallest_layout(task: Task) -> Layout | None:
    """`None` if even that would take too much memory."""
    (source, target), groups = source_and_target(task), task.problem.groups
    taps, outputs = (
        four_axes(1, task.problem.weight_shape[2:], 1)[1:],
        four_axes(target[0], target[2:], 1),
    )
    length = max(1 << (prod(taps) - 1).bit_length(), SHORTEST)
    layout = Layout(
        length, (1, 1, 1), taps, outputs, groups, source[1] // groups, target[1] // groups
    )
    return layout if layout.is_affordable else None


def best_layout(task: Task, threads: int) -> Layout:
    smallest = smallest_layout(task)
    assert smallest is not None
    layouts = (
        smallest._replace(length=length, box=box)
        for length in (smallest.length << doublings for doublings in range(8))
        for box in _boxes(length, smallest.taps, smallest.outputs[1:])
    )
    return min(
        (each for each in layouts if each.is_affordable), key=lambda each: each.cost(threads)
    )


def _boxes(length: int, taps: Shape, outputs: Shape) -> Iterator[Shape]:
    """A few sizes along the inner axes. The outermost gets whatever room those leave."""
    outer = next((axis for axis in range(2) if taps[axis] * outputs[axis] > 1), 2)
    choices = (
        {
            ceil_div(whole, ceil_div(whole, size * factor))
            for factor in (1, 2, 3, 4, 5, 6, 8, 12, 16)
        }
        | {1, whole}
        for size, whole in zip(taps[outer + 1 :], outputs[outer + 1 :], strict=True)
    )
    for inner in product(*map(sorted, choices)):
        line = prod(size + own - 1 for size, own in zip(inner, taps[outer + 1 :], strict=True))
        if (size := min(length // line - taps[outer] + 1, outputs[outer])) > 0:
            yield *[1] * outer, size, *inner
