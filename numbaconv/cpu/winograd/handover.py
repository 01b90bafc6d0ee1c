"""Leave to the plain product the calls that Winograd cannot make exact, or causal, or fast.

No guard helps with the first two: every result of a tile has a rounding error from all its inputs.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import numpy as np

from numbaconv import arrays
from numbaconv.algorithm import Pass, Plan, Task, kept
from numbaconv.cpu.winograd.alarms import Abandoned
from numbaconv.problem import ConvProblem

LONGEST_SCAN = 2**16  # values at a time


def must_be_causal(task: Task) -> bool:
    """Whether this is a signal, even as an image of one line, or has an axis padded causally."""
    problem: ConvProblem = task.problem
    is_signal = sum(length > 1 for length in problem.lengths) <= 1
    is_causal = any(each.before >= each.span - 1 > 0 >= each.after for each in problem.windows)
    return task.pass_ is not Pass.CONV_WEIGHT and (is_signal or is_causal)


def with_handover(task: Task, attempt: Plan, plain: Plan) -> Plan:
    def suits(first: np.ndarray, second: np.ndarray) -> bool:
        if task.pass_ is Pass.CONV_WEIGHT:
            return _has_fractions(first, second)
        return _has_fractions(second) and not _is_masked(second)

    def run(*given: np.ndarray, **extras: Any) -> None:
        if kept(extras.get("store"), "suits winograd", lambda: suits(*given[:2])):
            with suppress(Abandoned):
                return attempt.run(*given, **extras)
        return plain.run(*given, **extras)

    extras = [name for name in attempt.extras if name in plain.extras]
    return Plan(run, max(attempt.workspace_bytes, plain.workspace_bytes), attempt.macs, extras)


def _has_fractions(*operands: np.ndarray) -> bool:
    scans = (_in_steps(array.ravel("K")) for array in operands if arrays.is_float(array.dtype))
    with np.errstate(invalid="ignore"):
        return any(
            values is not None and (np.floor(values) < values).any()
            for step in zip_longest(*scans)
            for values in step
        )


def _is_masked(weight: np.ndarray) -> bool:
    """Whether some tap is zero in every filter."""
    if weight[0, 0].all():
        return False
    taps = (weight[:, :, *tap] for tap in np.argwhere(weight[0, 0] == 0))
    return any(not any(map(np.any, _in_steps(tap, first=1))) for tap in taps)


def _in_steps(array: np.ndarray, first: int = 64) -> Iterator[np.ndarray]:
    """Ever longer slices. On ordinary data a search ends in the first."""
    start, length = 0, first
    while start < len(array):
        yield array[start : start + length]
        start, length = start + length, min(4 * length, LONGEST_SCAN)
