"""Run a formula on every cell: to store its results, or to add them up by channel."""

from collections.abc import Callable
from functools import cache
from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.formulas import Formula
from numbaconv.core.problem import ElementwiseProblem
from numbaconv.core.task import Extras, Pass, Plan, Planner, Task
from numbaconv.core.window import ceil_div
from numbaconv.cpu import limits, simd
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.limits import BURST
from numbaconv.cpu.threads import flat_operand, flat_result, parallel

PLAIN_ROW = 1024  # the length of a row where no coefficients set it
LOOKAHEAD = 1024  # values


@cache
def applying(formula: Formula) -> Callable[..., None]:
    evaluate = compiled(formula, forceinline=True)

    def apply(
        part: int,
        like: np.ndarray,
        operands: tuple,
        coefficients: tuple,
        results: tuple,
        row_length: int,
        share: int,
    ) -> None:
        simd.keep_small()
        lanes, size = simd.lanes_of(like), len(results[0])
        for start in range(part * share, min((part + 1) * share, size), row_length):
            length = min(row_length, size - start)
            for column in range(0, length, lanes):
                count = min(lanes, length - column)
                simd.prefetch(operands + results, start + column + LOOKAHEAD)
                values = simd.load_each(like, operands, start + column, count)
                arguments = values + simd.load_each(like, coefficients, column, count)
                simd.store_each(evaluate(*arguments), results, start + column, count)

    return parallel(apply, formula.__name__)


@cache
def summing(formula: Formula) -> Callable[..., None]:
    evaluate = compiled(formula, forceinline=True)

    def add_up(
        part: int,
        like: np.ndarray,
        operands: tuple,
        coefficients: tuple,
        sums: np.ndarray,
        channels: int,
        share: int,
    ) -> None:
        """The formula has one result or two: `first` and `last` may be the same."""
        simd.keep_small()
        lanes, stop = simd.lanes_of(like), min((part + 1) * share, len(operands[0]))
        for start in range(part * share, stop, BURST * channels):
            ahead = start + max(BURST * channels, LOOKAHEAD)  # the next rows are fetched in order
            for channel in range(0, channels, lanes):
                count = min(lanes, channels - channel)
                constants = simd.load_each(like, coefficients, channel, count)
                first = last = simd.splat(like, 0)
                for row in range(start, min(start + BURST * channels, stop), channels):
                    simd.prefetch(operands, ahead)
                    ahead += count
                    arguments = simd.load_each(like, operands, row + channel, count) + constants
                    terms = evaluate(*arguments)
                    first, last = first + terms[0], last + terms[-1]
                simd.add_to(first, sums[part, 0], channel, count)
                simd.add_to(last, sums[part, 1], channel, count)

    return parallel(add_up, f"sum_{formula.__name__}")


def _split(task: Task, threads: int) -> tuple[int, int, int]:
    """The number of parts, the length of a row, and the whole rows' cells that fall to a part."""
    problem: ElementwiseProblem = task.problem
    size, row_length = prod(problem.shape), problem.period or PLAIN_ROW
    parts = limits.parts_for(size * problem.operands * limits.MOVE_COST // 2, threads)
    return parts, row_length, ceil_div(size, row_length * parts) * row_length


def _flat(task: Task, given: tuple[np.ndarray, ...]) -> tuple[np.ndarray, tuple, tuple]:
    """An array of the type to compute in, the operands, and the coefficients."""
    inputs = tuple(map(flat_operand, given[: len(task.operands)]))
    like = np.empty(0, arrays.sum_dtype(task.results[0].dtype))
    return like, inputs[: task.problem.operands], inputs[task.problem.operands :]


def plan_apply(task: Task, threads: int) -> Plan:
    kernel, (parts, *sizes) = applying(task.problem.formula), _split(task, threads)

    def run(*given: np.ndarray, extras: Extras) -> None:
        results = tuple(map(flat_result, given[len(task.operands) :]))
        kernel(parts, *_flat(task, given), results, *sizes)

    return Plan(run, 0)


def plan_sums(task: Task, threads: int) -> Plan:
    kernel, (parts, channels, share) = summing(task.problem.formula), _split(task, threads)
    shape = parts, 2, channels + arrays.CACHE_LINE  # so that two threads share no line

    @np.errstate(invalid="ignore", over="ignore")
    def run(*given: np.ndarray, extras: Extras) -> None:
        sums = np.zeros(shape)
        kernel(parts, *_flat(task, given), sums, channels, share)
        for result, total in zip(given[len(task.operands) :], sums.sum(axis=0), strict=False):
            result[:] = total[:channels]

    return Plan(run, 8 * prod(shape))


PLANNERS: dict[Pass, Planner] = {Pass.APPLY: plan_apply, Pass.FORMULA_SUM: plan_sums}
