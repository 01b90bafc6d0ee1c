"""Plan the pools that run as plain loops."""

from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.indexing import pool_axes
from numbaconv.core.problem import PoolProblem
from numbaconv.core.task import Extras, Pass, Plan, Planner, Task
from numbaconv.cpu.common.blocking import BlockGrid, largest_box
from numbaconv.cpu.pooling.direct import backward, forward
from numbaconv.cpu.pooling.direct.stretching import with_stretching
from numbaconv.cpu.pooling.strays import StrayCheck
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result, table
from numbaconv.cpu.runtime.workspace import Buffer, Workspace

NO_INDICES = np.empty(0, np.int64)


def _channels_and_parts(task: Task, threads: int) -> tuple[int, int]:
    problem: PoolProblem = task.problem
    work = (problem.reads + prod(problem.input_shape)) * limits.MOVE_COST
    return problem.channels if task.results[0].channels_last else 1, limits.parts_for(work, threads)


def plan_forward(task: Task, threads: int) -> Plan:
    problem: PoolProblem = task.problem
    (channels, parts), dtype = _channels_and_parts(task, threads), task.operands[0].dtype
    is_max, is_short = task.pass_ is Pass.MAX, arrays.is_float(dtype) and dtype.itemsize == 2
    values = Buffer(channels, (np.float32 if is_short else dtype) if is_max else np.float64)
    winners = Buffer(channels * is_max, task.results[1].dtype if task.results[1:] else np.int64)
    workspace = Workspace(forward.Buffers, parts, values=values, winners=winners)
    outputs = prod(problem.output_shape)
    geometry = forward.Geometry(
        table(pool_axes(problem)), outputs // channels, channels, problem.divisor or 0
    )
    launch = Launch(forward.maximum if is_max else forward.average, geometry, workspace)

    def run(
        x: np.ndarray, y: np.ndarray, indices: np.ndarray = NO_INDICES, *, extras: Extras
    ) -> None:
        launch(flat_operand(x), *map(flat_result, (y, indices) if is_max else (y,)))

    return Plan(run, workspace.bytes)


def plan_backward(task: Task, threads: int) -> Plan:
    """An average's gradient, or a maximum's by its indices."""
    problem: PoolProblem = task.problem
    (channels, parts), axes = _channels_and_parts(task, threads), pool_axes(problem)
    lengths = problem.batch * problem.channels // channels, *(axis.length for axis in axes)
    most_pixels = min(limits.BLOCK_BYTES // (16 * channels), prod(lengths) // parts)
    grid = BlockGrid.over(lengths, largest_box(lengths, lambda box: prod(box) <= most_pixels))
    sums = Buffer(prod(grid.box) * channels + 1, np.float64)
    workspace = Workspace(backward.Buffers, parts, sums=sums, arrivals=Buffer(1, np.float64))
    is_max = task.pass_ is Pass.MAX_ROUTE
    bounds = grid.even_bounds(workspace.parts)
    geometry = backward.Geometry(table(axes), grid.blocks, bounds, channels, problem.divisor or 0)
    launch = Launch(backward.route if is_max else backward.spread, geometry, workspace)
    strays = StrayCheck(problem, workspace)

    def run(*given: np.ndarray, extras: Extras) -> None:
        *operands, dx = given
        memory = launch(*map(flat_operand, operands), flat_result(dx))
        if is_max:
            strays.run(memory, operands[1])

    return Plan(run, workspace.bytes)


def searching_again(plan_search: Planner) -> Planner:
    """A maximum's gradient from `x`: find the indices again, and then go by those."""

    def plan(task: Task, threads: int) -> Plan:
        size, (dy, x) = prod(task.problem.output_shape), task.operands
        index_form = x._replace(dtype=task.problem.index_dtype)
        search = plan_search(Task(Pass.MAX, task.problem, (x,), (x, index_form)), threads)
        deliver = plan_backward(
            Task(Pass.MAX_ROUTE, task.problem, (dy, index_form), task.results), threads
        )

        def run(dy: np.ndarray, x: np.ndarray, dx: np.ndarray, *, extras: Extras) -> None:
            indices = arrays.empty_beside(dy, (size,), index_form)
            search.run(x, np.empty(0, x.dtype), indices, extras=extras)
            deliver.run(dy, indices, dx, extras=extras)

        scratch_bytes = max(search.workspace_bytes, deliver.workspace_bytes)
        return Plan(run, size * index_form.dtype.itemsize + scratch_bytes)

    return plan


PLANNERS: dict[Pass, Planner] = {
    Pass.MAX: with_stretching(plan_forward),
    Pass.MAX_INPUT: searching_again(plan_forward),
    Pass.MAX_ROUTE: plan_backward,
    Pass.AVERAGE: with_stretching(plan_forward),
    Pass.AVERAGE_INPUT: plan_backward,
}
