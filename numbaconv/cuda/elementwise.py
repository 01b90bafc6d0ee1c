"""Run a formula on every cell: to store its results, or to add them up by channel."""

from functools import cache
from math import prod
from typing import Any

from numbaconv.core import arrays
from numbaconv.core.formulas import Formula
from numbaconv.core.problem import ElementwiseProblem
from numbaconv.core.task import Extras, Pass, Plan, Planner, Task
from numbaconv.cuda import limits
from numbaconv.cuda.intrinsics import read_each, write, write_each, zero_for
from numbaconv.cuda.launch import Launch, Runtime, named
from numbaconv.cuda.layout import Layout, element_at, offset_of
from numbaconv.cuda.sums import SliceSum, add, value_of
from numbaconv.cuda.toolchain import cuda, device_function, kernel


@cache
def applying(formula: Formula) -> Any:
    evaluate = device_function(formula)

    @kernel
    @named(formula.__name__)
    def apply(operands: tuple, coefficients: tuple, results: tuple, size: int, period: int) -> None:
        index, zero = cuda.grid(1), zero_for(results[0])
        if index < size:
            values = read_each(zero, operands, index)
            arguments = values + read_each(zero, coefficients, index % period)
            write_each(results, index, evaluate(*arguments))

    return apply


@cache
def summing(formula: Formula) -> Any:
    evaluate = device_function(formula)

    @kernel
    @named(f"sum_{formula.__name__}")
    def add_up(
        operands: tuple,
        coefficients: tuple,
        sums: tuple,
        count: int,
        cells: int,
        layout: Layout,
        threads: Layout,
    ) -> None:
        """Slices interleave, and threads are in the operands' order, so a warp reads side by side.

        The formula has one result or two: `first` and `last` may be the same.
        """
        index = cuda.grid(1)
        if index >= count:
            return
        _, channel, piece = element_at(threads, index)
        zero = zero_for(sums[0])
        constants = read_each(zero, coefficients, channel)
        first = last = zero, zero
        for position in range(piece, cells, threads.cells):
            image, cell = divmod(position, layout.cells)
            values = read_each(zero, operands, offset_of(layout, image, channel, cell))
            arguments = values + constants
            terms = evaluate(*arguments)
            first, last = add(first, terms[0]), add(last, terms[-1])
        write(sums[0], piece * threads.channels + channel, value_of(first))
        if len(sums) > 1:
            write(sums[-1], piece * threads.channels + channel, value_of(last))

    return add_up


def _sort(task: Task, given: tuple) -> tuple[tuple, tuple, tuple]:
    """The operands, the coefficients and the results."""
    operands, inputs = task.problem.operands, len(task.operands)
    return given[:operands], given[operands:inputs], given[inputs:]


def plan_apply(task: Task, multiprocessors: int) -> Plan:
    problem: ElementwiseProblem = task.problem
    launch = Launch.for_each(prod(problem.shape), applying(problem.formula), problem.period or 1)
    return Plan(lambda runtime, *given, extras: runtime.launch(launch, *_sort(task, given)), 0)


def plan_sums(task: Task, multiprocessors: int) -> Plan:
    problem: ElementwiseProblem = task.problem
    channels, form = problem.shape[1], task.operands[0]
    shape = problem.shape[0], channels, prod(problem.shape[2:])
    dtype, cells = arrays.sum_dtype(task.results[0].dtype), prod(shape) // channels
    slices = limits.thread_slices(cells, channels, multiprocessors)
    layouts = Layout.of(shape, form), Layout.of((1, channels, slices), form)
    launch = Launch.for_each(slices * channels, summing(problem.formula), cells, *layouts)
    total = SliceSum(slices, channels, dtype)

    def run(runtime: Runtime, *given: Any, extras: Extras) -> None:
        operands, coefficients, results = _sort(task, given)
        sums = tuple(runtime.empty(slices * channels, dtype) for _ in results)
        runtime.launch(launch, operands, coefficients, sums)
        for partial_sums, result in zip(sums, results, strict=True):
            total.run(runtime, partial_sums, result)

    sums_bytes = len(task.results) * slices * channels * dtype.itemsize
    return Plan(run, sums_bytes + total.workspace_bytes)


PLANNERS: dict[Pass, Planner] = {
    Pass.APPLY: plan_apply,
    Pass.FORMULA_SUM: plan_sums,
    Pass.CHANNEL_SUM: plan_sums,
}
