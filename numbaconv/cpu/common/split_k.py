"""Split-K, for weight gradients: their sums run over all outputs, and their results are few.

    for each split of the outputs, side by side:
        partial_sums[split] = its blocks' products, as panels
    dweight = the partial sums, added up in order

The splits depend only on the sizes and the thread count, so a call always gives the same bits.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Task
from numbaconv.core.window import ceil_div
from numbaconv.cpu import simd
from numbaconv.cpu.common.blocking import BlockGrid
from numbaconv.cpu.common.panels import WeightPacking
from numbaconv.cpu.common.totals import Terms, Totals
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.kernel import Flat, Table, compiled
from numbaconv.cpu.runtime.launch import table
from numbaconv.cpu.runtime.limits import BURST

# Rounding errors grow with the length of a running sum, so splits are kept to about this length.
LONGEST_SPLIT = 2**18
# From this length on, adding a split's sums to the rest costs next to nothing, if they are cached.
CHEAP_SPLIT = 1500


class Job(NamedTuple):
    """Some panels of one split's partial sums."""

    split: int
    first_block: int
    block_stop: int
    first_panel: int
    panel_stop: int


class PartialSums(NamedTuple):
    weights: np.ndarray  # flat [split, panel, row, column]
    bias: np.ndarray  # [split, output channel] in float64; it has no rows if it is not wanted


def count_splits(task: Task, packing: WeightPacking, parts: int, effort: float = 1) -> int:
    """More splits mean more sums to add up; fewer, that several threads pack the same input.

    `effort` is the kernel's share of the definition's multiply-adds.
    """
    problem: ConvProblem = task.problem
    outputs, panels = prod(problem.output_shape) // problem.out_channels, packing.panels.total

    def time(splits: int) -> float:
        macs = ceil_div(splits * panels, parts) * packing.size / panels * outputs / splits
        moves = 2 * splits * packing.size + ceil_div(parts, splits) * prod(problem.input_shape)
        return effort * macs + limits.MOVE_COST * moves / parts

    split_bytes = packing.size * arrays.sum_dtype(task.results[0].dtype).itemsize
    most, cached = limits.affordable(split_bytes), limits.BLOCK_BYTES // split_bytes
    splits = min(range(1, min(parts, most) + 1), key=time)
    # Where they are cheap, many splits let a fast thread take over from a slow one.
    multiple = (
        min(outputs // (splits * CHEAP_SPLIT), cached, most // splits, 16) if parts > 1 else 1
    )
    # Long sums get more splits still, for accuracy. Those may also take a quarter of dy's size.
    multiple = max(multiple, ceil_div(min(outputs, 2**30), splits * LONGEST_SPLIT))
    most += prod(problem.output_shape) // (4 * packing.size)
    return splits * min(multiple, most // splits)


def list_jobs(grid: BlockGrid, splits: int, panels: int, parts: int) -> Sequence[Job]:
    """Whole splits if there are enough to go round; otherwise their panels, shared out evenly."""
    bounds = np.unique(grid.even_bounds(splits)).tolist()
    splits = len(bounds) - 1
    cuts = {panels * split for split in range(splits + 1)}
    if splits < parts:
        cuts |= {splits * panels * part // parts for part in range(parts)}
    jobs = []
    for start, stop in pairwise(sorted(cuts)):
        split, panel = divmod(start, panels)
        jobs.append(Job(split, bounds[split], bounds[split + 1], panel, panel + stop - start))
    return table(jobs)


class Splits:
    """The partial sums of some jobs: before a kernel fills them, and after."""

    def __init__(self, task: Task, packing: WeightPacking, jobs: Sequence[Job]) -> None:
        splits, channels = int(Job(*jobs[-1]).split) + 1, task.problem.out_channels
        self._packing, self._shape = packing, (splits, channels)
        self._form = Format(arrays.sum_dtype(task.results[0].dtype))
        self._bias_totals = Totals(Terms(np.arange(splits) * channels, channels))
        self.bytes = splits * (packing.size * self._form.dtype.itemsize + 8 * channels)

    def allocate(self, neighbour: np.ndarray, extras: Extras) -> PartialSums:
        splits, channels = self._shape
        bias_shape = 0 if extras.dbias is None else splits, channels
        bias = arrays.empty_beside(neighbour, bias_shape, Format(np.dtype(np.float64)))
        bias[...] = 0
        return PartialSums(
            arrays.empty_beside(neighbour, (splits * self._packing.size,), self._form), bias
        )

    def add_up(self, sums: PartialSums, dweight: np.ndarray, extras: Extras) -> None:
        self._packing.unpack(sums.weights, dweight)
        if extras.dbias is not None:
            self._bias_totals.store(sums.bias, extras.dbias)


@compiled
def add_columns(totals: Flat, buffer: Flat, slots: Table) -> None:
    """Add the rows that start at `slots` to the float64 `totals`: a share of the bias gradient."""
    simd.keep_small()
    lanes = simd.lanes_of(buffer)
    for first in range(0, len(slots), BURST):
        for column in range(0, len(totals), lanes):
            width, total = min(lanes, len(totals) - column), simd.splat(buffer, 0)
            for row in range(first, min(first + BURST, len(slots))):
                total += simd.load(buffer, buffer, simd.read(slots, row) + column, width)
            simd.add_to(total, totals, column, width)
