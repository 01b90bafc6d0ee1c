"""Tap groups: sets of taps that serve the same outputs. Each group is one matrix product.

- A forward pass is usually one group, with every tap.
- A strided input gradient has a group for each stride phase. Pixels `i` with the same `i % stride`
  get terms from the same taps, so no zeros need be inserted into `dy`.
- Where much of the work would fall on zero padding, as on a 7x7 image, each tap is a group. It
  covers just the outputs for which that tap lies inside the image.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.cpu import simd
from numbaconv.cpu.common.blocking import AXES, block_range
from numbaconv.cpu.common.indirection import BlockView, repeat
from numbaconv.cpu.common.microkernel import KC
from numbaconv.cpu.common.views import Access
from numbaconv.cpu.runtime.kernel import Table, compiled
from numbaconv.cpu.runtime.launch import row_dtype

EVERYWHERE = -(2**61), 2**61


class ServedOutputs(NamedTuple):
    """Along one axis, a group serves the outputs `start <= o < stop` of one stride phase."""

    phase: int
    start: int
    stop: int


class TapGroups(NamedTuple):
    outputs: Sequence[Sequence[ServedOutputs]]  # [group, axis]
    tap_order: Table  # the taps, group by group: the order in which K must list them
    k_bounds: Table  # [group + 1]: where each group starts along K
    accumulate: bool  # whether some output is in no group, or in several


def by_phase(accesses: Sequence[Access], channels: int) -> TapGroups:
    if all(access.phases == 1 for access in accesses):  # the usual case, which is quick to plan
        taps = prod(len(access.shifts) for access in accesses)
        outputs = _table(np.zeros((1, AXES)), *EVERYWHERE)
        return TapGroups(outputs, np.arange(taps), np.array([0, taps * channels]), False)
    phases = _for_each_tap([access.phase_of_tap for access in accesses])
    order = np.lexsort(phases.T[::-1])
    phases = phases[order]
    firsts = np.flatnonzero(np.r_[True, (phases[1:] != phases[:-1]).any(axis=1)])
    has_gaps = len(firsts) < prod(access.phases for access in accesses)
    k_bounds = np.r_[firsts, len(order)] * channels
    return TapGroups(_table(phases[firsts], *EVERYWHERE), order, k_bounds, has_gaps)


def by_tap(accesses: Sequence[Access], channels: int, source_lengths: Shape) -> TapGroups:
    phases = _for_each_tap([access.phase_of_tap for access in accesses])
    starts, stops = zip(*map(_outputs_inside, accesses, source_lengths), strict=True)
    outputs = _table(phases, _for_each_tap(starts), _for_each_tap(stops))
    return TapGroups(outputs, np.arange(len(phases)), np.arange(len(phases) + 1) * channels, True)


def can_skip_padding(problem: ConvProblem) -> bool:
    """Whether `by_tap` may be used. Groups add up in turn, so too many would lose accuracy."""
    return problem.pads_with_zeros and prod(problem.weight_shape[2:]) <= KC


def useful_share(accesses: Sequence[Access], source_lengths: Shape, target_lengths: Shape) -> float:
    """The share of all taps of all outputs that do not fall on padding."""
    share = 1.0
    for access, source_length, length in zip(accesses, source_lengths, target_lengths, strict=True):
        if not access.stays_inside(source_length, length):
            starts, stops = np.minimum(
                np.maximum(_outputs_inside(access, source_length), 0), length
            )
            share *= int((stops - starts).sum()) / (len(starts) * length)
    return share


@compiled
def list_rows(
    source: BlockView,
    target: BlockView,
    block: int,
    served: Sequence[ServedOutputs],
    a_rows: Table,
    c_rows: Table,
) -> int:
    """For each output of a block that a group serves, list where its window starts and where its
    result goes. Return how many there are. The tables are outer sums, as in `indirection.py`.
    """
    simd.keep_small()
    a_rows[0], c_rows[0], length = 0, 0, 1
    for number in range(AXES - 1, -1, -1):
        phases = source.axes[number].phases
        (start, stop) = block_range(source.blocks[number], block)
        first, stop = max(start, served[number].start), min(stop, served[number].stop)
        first += (served[number].phase - first) % phases
        if first >= stop:
            return 0
        # A buffer starts at the block's corner; an array that is used in place starts at zero.
        window = first // phases - (0 if source.in_place else start // phases)
        output = first - (0 if target.in_place else start)
        count = (stop - 1 - first) // phases + 1
        for copy in range(count - 1, -1, -1):
            repeat(a_rows, length, copy, (window + copy) * source.axes[number].window_step)
            repeat(c_rows, length, copy, (output + copy * phases) * target.axes[number].window_step)
        length *= count
    return length


def _outputs_inside(access: Access, source_length: int) -> tuple[np.ndarray, np.ndarray]:
    """For each tap, the range of outputs for which it lies inside the source."""
    first = -(access.shifts // access.stride)
    last = (source_length - 1 - access.shifts) // access.stride
    return first * access.phases, (last + 1) * access.phases


def _for_each_tap(by_axis: Sequence[np.ndarray]) -> np.ndarray:
    """From a value for each tap of each axis, to `[tap, axis]` over the whole kernel."""
    return np.stack([values.ravel() for values in np.meshgrid(*by_axis, indexing="ij")], axis=1)


def _table(phases: np.ndarray, starts: ArrayLike, stops: ArrayLike) -> Sequence:
    table = np.empty(phases.shape, row_dtype(ServedOutputs))
    table["phase"], table["start"], table["stop"] = phases, starts, stops
    return cast(Sequence, table)
