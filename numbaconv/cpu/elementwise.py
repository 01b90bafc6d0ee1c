"""Run a formula on every element: to store its results, or to add them up by channel.

The arrays are read as rows, which have one element for each of a coefficient's values:

    for each row of this thread's share, and each vector of it:
        results[row, vector] = formula(*operands[row, vector], *coefficients[vector])
"""

from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.formulas import Formula
from numbaconv.core.problem import ElementwiseProblem
from numbaconv.core.task import Extras, Pass, Plan, Planner, Task
from numbaconv.core.window import ceil_div
from numbaconv.cpu import simd
from numbaconv.cpu.common.totals import Terms, Totals
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.kernel import Flat, Kernel, Part, inlined, parallel
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result
from numbaconv.cpu.runtime.limits import BURST
from numbaconv.cpu.runtime.workspace import Buffer, Workspace

PLAIN_ROW = 1024  # the length of a row where no coefficients set it
LOOKAHEAD = 1024  # values

Arrays = tuple[np.ndarray, ...]


class Rows(NamedTuple):
    length: int
    share: int  # the elements that fall to a part: whole rows
    like: Flat  # empty, of the dtype to compute in


class Sums(NamedTuple):
    """A formula that is summed has one result or two, so these may be the same."""

    first: Flat  # [channel], in float64
    last: Flat


@cache
def applying(formula: Formula) -> Kernel:
    evaluate = inlined(formula)

    def apply(
        part: Part, operands: Arrays, coefficients: Arrays, results: Arrays, rows: Rows, _: tuple
    ) -> None:
        simd.keep_small()
        like, lanes, size = rows.like, simd.lanes_of(rows.like), len(results[0])
        for start in range(
            part.number * rows.share, min((part.number + 1) * rows.share, size), rows.length
        ):
            length = min(rows.length, size - start)
            for column in range(0, length, lanes):
                count = min(lanes, length - column)
                simd.prefetch(operands + results, start + column + LOOKAHEAD)
                values = simd.load_each(like, operands, start + column, count)
                arguments = values + simd.load_each(like, coefficients, column, count)
                simd.store_each(evaluate(*arguments), results, start + column, count)

    return parallel(apply, formula.__name__)


@cache
def summing(formula: Formula) -> Kernel:
    evaluate = inlined(formula)

    def add_up(part: Part, operands: Arrays, coefficients: Arrays, rows: Rows, sums: Sums) -> None:
        simd.keep_small()
        like, lanes, channels = rows.like, simd.lanes_of(rows.like), rows.length
        stop = min((part.number + 1) * rows.share, len(operands[0]))
        for start in range(part.number * rows.share, stop, BURST * channels):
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
                simd.add_to(first, sums.first, channel, count)
                simd.add_to(last, sums.last, channel, count)

    return parallel(add_up, f"sum_{formula.__name__}")


def plan(task: Task, threads: int) -> Plan:
    problem: ElementwiseProblem = task.problem
    size, length, inputs = prod(problem.shape), problem.period or PLAIN_ROW, len(task.operands)
    is_sum = task.pass_ is Pass.FORMULA_SUM
    parts = limits.parts_for(size * problem.operands * limits.MOVE_COST // 2, threads)
    totals = Buffer(length * is_sum, np.float64, is_zeroed=True)
    workspace = Workspace(Sums, parts, first=totals, last=totals)
    like = np.empty(0, arrays.sum_dtype(task.results[0].dtype))
    rows = Rows(length, ceil_div(size, length * workspace.parts) * length, like)
    launch = Launch((summing if is_sum else applying)(problem.formula), rows, workspace)
    sums = [Totals(Terms(workspace.starts(name), length)) for name in Sums._fields if is_sum]

    def run(*given: np.ndarray, extras: Extras) -> None:
        flat, results = tuple(map(flat_operand, given[:inputs])), given[inputs:]
        operands, coefficients = flat[: problem.operands], flat[problem.operands :]
        if is_sum:
            memory = launch(operands, coefficients)
            for each, result in zip(sums, results, strict=False):
                each.store(memory, result)
        else:
            launch(operands, coefficients, tuple(map(flat_result, results)))

    return Plan(run, workspace.bytes)


PLANNERS: dict[Pass, Planner] = {Pass.APPLY: plan, Pass.FORMULA_SUM: plan}
