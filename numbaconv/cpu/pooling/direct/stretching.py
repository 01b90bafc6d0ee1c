"""An adaptive pool with far more outputs than pixels: pool each distinct window once, and copy.

Along such an axis, a window is one pixel, or the two on either side of a border. A pool to
`2 * length - 1` outputs has each of those once: pixel 0, pixels 0 and 1, pixel 1, and so on.

    for each distinct window, shared out among the threads:
        for each output that has this window:
            target[outer, output, :] = source[outer, window, :]
"""

from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.problem import PoolProblem
from numbaconv.core.task import Extras, Plan, Planner, Task
from numbaconv.core.window import AdaptiveWindow
from numbaconv.cpu import simd
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.kernel import Flat, Part, inlined, parallel, share_of
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result

MANY_OUTPUTS = 16  # for each pixel


class Axis(NamedTuple):
    length: int  # in pixels
    outputs: int
    inner: int  # the elements between two neighbours along it


@inlined
def first_output(axis: Axis, window: int) -> int:
    border = (window + 1) // 2 * axis.outputs
    straddles_border = window % 2
    return border // axis.length if straddles_border else -(-border // axis.length)


@parallel
def stretch(part: Part, source: Flat, target: Flat, axis: Axis, _: tuple) -> None:
    windows, inner = 2 * axis.length - 1, axis.inner
    first, stop = share_of(part, len(source) // inner)
    for item in range(first, stop):
        outer, window = divmod(item, windows)
        for output in range(first_output(axis, window), first_output(axis, window + 1)):
            place = (outer * axis.outputs + output) * inner
            for index in range(inner):
                simd.write(target, place + index, simd.read(source, item * inner + index))


def with_stretching(planner: Planner) -> Planner:
    """It takes one axis at a time."""

    def plan(task: Task, threads: int) -> Plan:
        problem: PoolProblem = task.problem
        for number, window in enumerate(problem.windows):
            length = problem.lengths[number]
            if isinstance(window, AdaptiveWindow) and window.outputs > MANY_OUTPUTS * length:
                return _plan_axis(number, task, threads, plan)
        return planner(task, threads)

    return plan


def _plan_axis(number: int, task: Task, threads: int, planner: Planner) -> Plan:
    problem: PoolProblem = task.problem
    length, windows = problem.lengths[number], [*problem.windows]
    windows[number] = AdaptiveWindow(2 * length - 1)
    distinct = replace(problem, windows=tuple(windows))
    pool, shape = planner(task._replace(problem=distinct), threads), distinct.output_shape

    steps = arrays.dense_steps(shape, task.results[0].channels_last)
    axis = Axis(length, problem.output_shape[2 + number], steps[2 + number])
    parts = limits.parts_for(prod(problem.output_shape) * limits.MOVE_COST, threads)
    launch = Launch(stretch, axis, parts)

    def run(x: np.ndarray, *results: np.ndarray, extras: Extras) -> None:
        sources = [arrays.empty_beside(x, shape, form) for form in task.results]
        pool.run(x, *sources, extras=extras)
        for source, target in zip(sources, results, strict=True):
            launch(flat_operand(source), flat_result(target))

    return pool.wrapped(run, sum(prod(shape) * form.dtype.itemsize for form in task.results))
