"""Give an infinite or NaN weight what the definition gives, at the edges too.

The definition multiplies weights by the zeros of the padding, and has no term for an output that
does not exist. A kernel may skip the former, or fill in zeros for the latter, since with finite
weights that changes nothing.
"""

from collections.abc import Callable
from functools import cache, lru_cache

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.task import NO_EPILOGUE, Extras, Pass, Plan, Planner, Task
from numbaconv.cpu import simd
from numbaconv.cpu.common.epilogue import apply_with_numpy
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.kernel import Flat, Part, parallel, share_of
from numbaconv.cpu.runtime.launch import Launch, flat_operand


@parallel
def sum_differences(part: Part, values: Flat, sums: Flat, _: None, __: tuple) -> None:
    """Sum `value - value` over a part's share. That is zero, unless a value is not finite."""
    simd.keep_small()
    total, lanes = simd.double_width(sums), 2 * simd.lanes_of(sums)
    first, stop = share_of(part, len(values))
    for start in range(first, stop, lanes):
        vector = simd.load(total, values, start, min(lanes, stop - start))
        total += vector - vector
    sums[part.number] = simd.sum_of(total)


_launch = lru_cache(lambda parts: Launch(sum_differences, None, parts))


def is_finite(weight: np.ndarray, threads: int) -> bool:
    if not arrays.is_float(weight.dtype):
        return True
    sums = np.empty(limits.parts_for(4 * weight.size, threads), arrays.sum_dtype(weight.dtype))
    _launch(len(sums))(flat_operand(weight), sums)
    return not any(sums.tolist())


def with_any_weights(planner: Planner, fallback: Planner) -> Planner:
    """Leave weights that are not finite to another planner, if the edges could matter."""

    def plan(task: Task, threads: int) -> Plan:
        usual, problem = planner(task, threads), task.problem
        is_forward = task.pass_ is Pass.CONV
        if problem.has_taps_on_zeros if is_forward else problem.has_taps_without_output:
            return if_finite(usual, lambda: fallback(task, threads), threads)
        return usual

    return plan


def if_finite(usual: Plan, plan_fallback: Callable[[], Plan], threads: int) -> Plan:
    """The fallback is planned only when it is first needed."""
    fallback = cache(plan_fallback)

    def run(source: np.ndarray, weight: np.ndarray, *others: np.ndarray, extras: Extras) -> None:
        plan = (
            usual if extras.cached("is finite", lambda: is_finite(weight, threads)) else fallback()
        )
        if plan.fuses_epilogue or not extras.epilogue:
            plan.run(source, weight, *others, extras=extras)
        else:  # `usual` has promised one, which the fallback cannot fuse
            plan.run(source, weight, *others, extras=extras._replace(epilogue=NO_EPILOGUE))
            apply_with_numpy(extras.epilogue, others[-1])

    return usual.wrapped(run)
