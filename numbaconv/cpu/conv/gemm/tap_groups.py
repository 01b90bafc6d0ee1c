"""Divide a convolution's taps into sweeps: sets of taps that serve the same outputs.

A forward pass can be one sweep. A strided input gradient needs one for each phase. And with a sweep
for each tap, outputs whose tap falls on zero padding are simply left out of it.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.cpu.gemm.product import DEPTH_BLOCK
from numbaconv.cpu.gemm.views import Reach

# Along each axis, the outputs `start <= o < stop` of one phase; and a range of the depth table.
SWEEP = np.dtype(
    [(name, np.int64) for name in ("phase", "start", "stop", "first_step", "last_step")]
)
EVERYWHERE = -(2**61), 2**61


class Sweeps(NamedTuple):
    table: np.ndarray  # of SWEEP, indexed by [sweep, axis]
    tap_order: np.ndarray  # the order in which the depth table must list the taps
    accumulate: bool  # whether some output is in no sweep, or in several


def by_phase(reaches: Sequence[Reach], channels: int) -> Sweeps:
    phases = _for_each_tap([reach.phases() for reach in reaches])
    order = np.lexsort(phases.T[::-1])
    phases = phases[order]
    firsts = np.flatnonzero(np.r_[True, (phases[1:] != phases[:-1]).any(axis=1)])
    table = _table(phases[firsts], *EVERYWHERE, np.r_[firsts, len(order)] * channels)
    return Sweeps(table, order, len(table) < prod(reach.spread for reach in reaches))


def by_tap(reaches: Sequence[Reach], channels: int, source_lengths: Shape) -> Sweeps:
    phases = _for_each_tap([reach.phases() for reach in reaches])
    starts, stops = zip(*map(_in_range, reaches, source_lengths), strict=True)
    steps = np.arange(len(phases) + 1) * channels
    table = _table(phases, _for_each_tap(starts), _for_each_tap(stops), steps)
    return Sweeps(table, np.arange(len(phases)), True)


def can_skip_padding(problem: ConvProblem) -> bool:
    """Whether `by_tap` may be used. Sweeps add up in turn, so too many would lose accuracy."""
    return problem.pads_with_zeros and prod(problem.weight_shape[2:]) <= DEPTH_BLOCK


def useful_share(reaches: Sequence[Reach], source_lengths: Shape, target_lengths: Shape) -> float:
    """The share of all taps of all outputs that do not fall on padding."""
    share = 1.0
    for reach, source_length, length in zip(reaches, source_lengths, target_lengths, strict=True):
        starts, stops = np.clip(_in_range(reach, source_length), 0, length)
        share *= float(np.mean(stops - starts)) / length
    return share


def _in_range(reach: Reach, source_length: int) -> tuple[np.ndarray, np.ndarray]:
    """For each tap, the range of outputs for which it lies inside the source."""
    shifts = reach.shift(np.arange(reach.taps))
    first, last = -(shifts // reach.stride), (source_length - 1 - shifts) // reach.stride
    return first * reach.spread - reach.lead, (last + 1) * reach.spread - reach.lead


def _for_each_tap(by_axis: Sequence[np.ndarray]) -> np.ndarray:
    """From a value for each tap of each axis, to `[tap, axis]` over the whole kernel."""
    return np.stack([values.ravel() for values in np.meshgrid(*by_axis, indexing="ij")], axis=1)


def _table(
    phases: np.ndarray, starts: ArrayLike, stops: ArrayLike, steps: np.ndarray
) -> np.ndarray:
    table = np.empty(phases.shape, SWEEP)
    table["phase"], table["start"], table["stop"] = phases, starts, stops
    table["first_step"], table["last_step"] = steps[:-1, None], steps[1:, None]
    return table
