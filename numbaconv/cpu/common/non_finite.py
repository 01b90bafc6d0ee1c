"""Give an infinite or NaN weight what the definition gives, at the edges too.

The definition multiplies weights by the zeros of the padding, and has no term for an output that
does not exist. A kernel may skip the former, or fill in zeros for the latter, since with finite
weights that changes nothing.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.device import Algorithm
from numbaconv.core.task import Extras, Pass, Plan, Planner, Task
from numbaconv.cpu import limits, simd
from numbaconv.cpu.threads import flat_operand, parallel


@parallel
def sum_differences(part: int, values: np.ndarray, sums: np.ndarray) -> None:
    """Sum `value - value` over a part's share. That is zero, unless a value is not finite."""
    simd.keep_small()
    total = simd.double_width(sums)
    lanes, stop = 2 * simd.lanes_of(sums), len(values) * (part + 1) // len(sums)
    for start in range(len(values) * part // len(sums), stop, lanes):
        vector = simd.load(total, values, start, min(lanes, stop - start))
        total += vector - vector
    sums[part] = simd.sum_of(total)


def is_finite(weight: np.ndarray, threads: int) -> bool:
    if not arrays.is_float(weight.dtype):
        return True
    sums = np.empty(limits.parts_for(4 * weight.size, threads), arrays.sum_dtype(weight.dtype))
    sum_differences(len(sums), flat_operand(weight), sums)
    return not any(sums.tolist())


def with_any_weights(planner: Planner, other: Algorithm) -> Planner:
    """Leave weights that are not finite to another algorithm, if the edges could matter."""

    def plan(task: Task, threads: int) -> Plan:
        usual, problem = planner(task, threads), task.problem
        is_forward = task.pass_ is Pass.CONV
        if problem.has_taps_on_zeros if is_forward else problem.has_taps_without_output:
            return checked(usual, lambda: other.planners[task.pass_](task, threads), threads)
        return usual

    return plan


def checked(usual: Plan, plan_literally: Callable[[], Plan], threads: int) -> Plan:
    literal = cache(plan_literally)

    def run(source: np.ndarray, weight: np.ndarray, *others: np.ndarray, extras: Extras) -> None:
        is_usual = extras.cached("is finite", lambda: is_finite(weight, threads))
        (usual if is_usual else literal()).run(source, weight, *others, extras=extras)

    return usual._replace(run=run)
