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
from numbaconv.cpu.runtime.kernel import Flat, Part, Table, parallel, share_of
from numbaconv.cpu.runtime.launch import Launch, flat_operand, new_flags, unless


@parallel
def find_non_finite(part: Part, values: Flat, is_found: Table, like: Flat, _: tuple) -> None:
    """`value - value` is zero, unless the value is not finite."""
    simd.keep_small()
    total, lanes = simd.double_width(like), 2 * simd.lanes_of(like)
    first, stop = share_of(part, len(values))
    for start in range(first, stop, lanes):
        vector = simd.load(total, values, start, min(lanes, stop - start))
        total += vector - vector
    if simd.sum_of(total) != 0:
        is_found[0] = 1


@lru_cache
def _launch(dtype: np.dtype, parts: int) -> Launch:
    return Launch(find_non_finite, np.empty(0, arrays.sum_dtype(dtype)), parts)


def has_non_finite(weight: np.ndarray, threads: int) -> np.ndarray:
    """A flag, for `unless`."""
    flag = new_flags(weight)
    if arrays.is_float(weight.dtype):
        _launch(weight.dtype, limits.parts_for(4 * weight.size, threads))(
            flat_operand(weight), flag
        )
    return flag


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

    def run_fallback(*given: np.ndarray, extras: Extras) -> None:
        if fallback().fuses_epilogue or not extras.epilogue:
            fallback().run(*given, extras=extras)
        else:  # `usual` has promised one, which the fallback cannot fuse
            fallback().run(*given, extras=extras._replace(epilogue=NO_EPILOGUE))
            apply_with_numpy(extras.epilogue, given[-1])

    def run(*given: np.ndarray, extras: Extras) -> None:
        flag = extras.cached("has non-finite", lambda: has_non_finite(given[1], threads))
        unless(flag, lambda: usual.run(*given, extras=extras), run_fallback, *given, extras=extras)

    return usual._replace(run=run)
