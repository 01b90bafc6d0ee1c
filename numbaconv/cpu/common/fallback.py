"""Leave to the plain product the calls that a transform cannot make exact, or causal.

Integer operands must give exact results, and a causal or masked filter must not let a later input
change a single bit. No guard can do that: each result has a rounding error from its whole tile.
A sample of the operands can prove that neither is the case. If it does not, the plain product runs.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cpu import simd
from numbaconv.cpu.runtime.kernel import Flat, Part, Table, compiled, parallel
from numbaconv.cpu.runtime.launch import Launch, flat_operand, new_flags, unless

SAMPLED_VALUES, SAMPLED_CHANNELS = 256, 8


class Sample(NamedTuple):
    """Offsets in the weights. For the weight gradient, which has no mask, both are empty."""

    taps: Table
    filters: Table  # of a few pairs of channels


@compiled
def has_fractions(array: Flat) -> bool:
    simd.keep_small()
    step = len(array) // SAMPLED_VALUES | 1  # an odd one, or it might stay in one channel
    for index in range(0, len(array), step):
        value = np.float64(simd.read(array, index))
        if value - np.floor(value) > 0:
            return True
    return False


@parallel
def inspect(
    part: Part, first: Flat, second: Flat, is_unfit: Table, sample: Sample, _: tuple
) -> None:
    simd.keep_small()
    is_unfit[0] = not (has_fractions(first) or has_fractions(second))
    for tap in sample.taps:
        is_used = False
        for start in sample.filters:
            is_used |= simd.read(second, start + tap) != 0
        is_unfit[0] |= not is_used


def must_be_causal(task: Task) -> bool:
    return task.pass_ is not Pass.CONV_WEIGHT and task.problem.is_causal


def with_fallback(task: Task, attempt: Plan, plain: Plan) -> Plan:
    is_weight = task.pass_ is Pass.CONV_WEIGHT
    launch = Launch(inspect, Sample(np.arange(0), np.arange(0)) if is_weight else _sample(task), 1)

    def is_unfit(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """For the weight gradient these are `x` and `dy`. Otherwise only the weight counts."""
        flag = new_flags(second)
        launch(flat_operand(first if is_weight else second), flat_operand(second), flag)
        return flag

    def run(*given: np.ndarray, extras: Extras) -> None:
        flag = extras.cached("needs the plain product", lambda: is_unfit(*given[:2]))
        unless(flag, lambda: attempt.run(*given, extras=extras), plain.run, *given, extras=extras)

    return attempt._replace(
        run=run,
        fuses_epilogue=attempt.fuses_epilogue and plain.fuses_epilogue,
        takes_pitch=attempt.takes_pitch and plain.takes_pitch,
        sums_bias=attempt.sums_bias and plain.sums_bias,
    )


def _sample(task: Task) -> Sample:
    shape = task.problem.weight_shape
    steps = arrays.dense_steps(shape, task.operands[1].channels_last)
    channels = (
        np.arange(0, size, ceil_div(size, SAMPLED_CHANNELS)) * step
        for size, step in zip(shape[:2], steps, strict=False)
    )
    return Sample(np.arange(prod(shape[2:])) * steps[-1], np.add.outer(*channels).ravel())
