"""The tuned algorithms for pools. They take floats, and index in 32 bits."""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from numbaconv.core.device import Algorithm
from numbaconv.core.problem import PoolProblem
from numbaconv.core.task import Extras, Pass, Plan, Planner, Task
from numbaconv.cuda.common import limits
from numbaconv.cuda.pooling import adaptive, patches, searching_again
from numbaconv.cuda.pooling.windows import PoolArrays
from numbaconv.cuda.runtime.aliases import DeviceArray
from numbaconv.cuda.runtime.launch import GpuLaunch, NullPointer, Runtime

# Every kernel's first argument is a `PoolArrays`. For `MAX_INPUT`, it follows the search.
Launcher = Callable[[Task, int], GpuLaunch]


def _plan(launch_for: Launcher, task: Task, multiprocessors: int) -> Plan:
    launch = launch_for(task, multiprocessors)
    no_result, no_indices = NullPointer(task.results[0].dtype), NullPointer(np.dtype(np.int64))

    def run(runtime: Runtime, *given: DeviceArray, extras: Extras) -> None:
        if task.pass_ in (Pass.MAX_ROUTE, Pass.MAX_INPUT):
            source, indices, result = given
        else:
            source, result, indices, *_ = *given, no_indices
        runtime.launch(launch, PoolArrays(source, no_result if result is None else result, indices))

    return Plan(run, 0)


def _algorithm(
    name: str, launch_for: Launcher, rejection: Callable[[PoolProblem], str | None]
) -> Algorithm:
    def plan_search(task: Task, multiprocessors: int) -> Plan:
        results = *task.results, task.results[0]._replace(dtype=task.problem.index_dtype)
        search = Task(Pass.MAX, task.problem, task.operands[1:], results)
        return _plan(launch_for, search, multiprocessors)

    def rejects(task: Task) -> str | None:
        problem: PoolProblem = task.problem
        values = task.operands[:1] if task.pass_ is Pass.MAX_ROUTE else task.operands
        if any(form.dtype.kind in "biu" for form in values):
            return "it needs floating-point arrays"
        if max(prod(problem.input_shape), prod(problem.output_shape)) > limits.MOST_ELEMENTS:
            return "the arrays are too large for 32-bit indices"
        return rejection(problem)

    passes = Pass.MAX, Pass.MAX_ROUTE, Pass.AVERAGE, Pass.AVERAGE_INPUT
    planners: dict[Pass, Planner] = dict.fromkeys(passes, partial(_plan, launch_for))
    planners[Pass.MAX_INPUT] = searching_again(plan_search, partial(_plan, launch_for))
    return Algorithm(name, planners, rejects)


ALGORITHMS = (
    _algorithm("patch", patches.launch_for, patches.rejection),
    _algorithm("adaptive", adaptive.launch_for, adaptive.rejection),
)
