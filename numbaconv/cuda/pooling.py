"""Pooling: one thread for each result. The gradients gather, so no two threads write one cell."""

from math import nan, prod
from typing import Any

import numpy as np

from numbaconv.core import arrays, indexing
from numbaconv.core.problem import PoolProblem
from numbaconv.core.task import NO_EXTRAS, Extras, Pass, Plan, Planner, Task
from numbaconv.cuda.intrinsics import like, read, write, zero_for
from numbaconv.cuda.launch import THREADS, Launch, Runtime
from numbaconv.cuda.layout import Layout, element_at, offset_of
from numbaconv.cuda.sums import add, value_of
from numbaconv.cuda.toolchain import cuda, kernel
from numbaconv.cuda.wide_windows import wide_average, wide_maximum
from numbaconv.cuda.windows import (
    Axes,
    covers,
    divisor_at,
    divisor_of,
    has_tap,
    outputs_over,
    window_of,
)

# A window of so many cells gets a block of threads.
WIDE_WINDOW = 1024


@kernel
def maximum(
    x: Any,
    y: Any,
    indices: Any,
    count: int,
    wants: tuple[int, int],
    axes: Axes,
    x_at: Layout,
    y_at: Layout,
) -> None:
    """`wants` says whether to write `y`, and whether to write `indices`."""
    index = cuda.grid(1)
    if index >= count:
        return
    image, channel, output = element_at(y_at, index)
    corner, shape, steps = window_of(axes, output)
    best, where = read(x, offset_of(x_at, image, channel, corner)), corner
    for layer in range(shape[0]):
        for row in range(shape[1]):
            for column in range(shape[2]):
                cell = corner + layer * steps[0] + row * steps[1] + column * steps[2]
                value = read(x, offset_of(x_at, image, channel, cell))
                if value > best or value != value:  # a NaN beats everything
                    best, where = value, cell
    if wants[0]:
        write(y, index, best)
    if wants[1]:
        write(indices, index, where)


@kernel
def average(
    x: Any, y: Any, count: int, divisor: int, axes: Axes, x_at: Layout, y_at: Layout
) -> None:
    index = cuda.grid(1)
    if index >= count:
        return
    image, channel, output = element_at(y_at, index)
    corner, shape, steps = window_of(axes, output)
    zero = zero_for(y)
    running = zero, zero
    for layer in range(shape[0]):
        for row in range(shape[1]):
            for column in range(shape[2]):
                cell = corner + layer * steps[0] + row * steps[1] + column * steps[2]
                running = add(running, like(zero, read(x, offset_of(x_at, image, channel, cell))))
    write(y, index, value_of(running) / like(zero, divisor or divisor_at(axes, output)))


@kernel
def route(
    dy: Any, indices: Any, dx: Any, count: int, checks: int, axes: Axes, x_at: Layout, y_at: Layout
) -> None:
    """If it `checks`, an index outside its window gives NaN, since a kernel cannot raise."""
    index = cuda.grid(1)
    if index >= count:
        return
    image, channel, cell = element_at(x_at, index)
    _, (layers, rows, columns) = outputs_over(axes, cell)
    zero = zero_for(dx)
    running = zero, zero
    for layer in range(*layers):
        for row in range(*rows):
            for column in range(*columns):
                output = (layer * axes[1].outputs + row) * axes[2].outputs + column
                offset = offset_of(y_at, image, channel, output)
                winner = like(cell, read(indices, offset))
                if checks and not covers(axes, (layer, row, column), winner):
                    running = add(running, like(zero, nan))
                elif winner == cell:
                    running = add(running, like(zero, read(dy, offset)))
    write(dx, index, value_of(running))


@kernel
def spread(
    dy: Any, dx: Any, count: int, divisor: int, axes: Axes, x_at: Layout, y_at: Layout
) -> None:
    index = cuda.grid(1)
    if index >= count:
        return
    depth, height, width = axes
    image, channel, cell = element_at(x_at, index)
    (z, y, x), (layers, rows, columns) = outputs_over(axes, cell)
    zero = zero_for(dx)
    running = zero, zero
    for layer in range(*layers):
        for row in range(*rows):
            for column in range(*columns):
                if (
                    has_tap(depth, layer, z)
                    and has_tap(height, row, y)
                    and has_tap(width, column, x)
                ):
                    output = (layer * height.outputs + row) * width.outputs + column
                    share = like(zero, read(dy, offset_of(y_at, image, channel, output)))
                    cells = divisor or divisor_of(axes, layer, row, column)
                    running = add(running, share / like(zero, cells))
    write(dx, index, value_of(running))


def _geometry(task: Task) -> tuple:
    problem: PoolProblem = task.problem
    shapes = problem.input_shape, problem.output_shape
    return indexing.pool_axes(problem), *(Layout.of(shape, task.results[0]) for shape in shapes)


def _over_outputs(task: Task, by_thread: Any, by_block: Any, option: Any) -> Launch:
    count, constants = prod(task.problem.output_shape), (option, *_geometry(task))
    if task.problem.reads < count * WIDE_WINDOW:
        return Launch.for_each(count, by_thread, *constants)
    return Launch(by_block, count, THREADS, constants)


def _one_launch(launch: Launch) -> Plan:
    return Plan(lambda runtime, *given, extras: runtime.launch(launch, *given), 0)


def plan_maximum(task: Task, multiprocessors: int) -> Plan:
    wants = True, len(task.results) > 1
    launch = _over_outputs(task, maximum, wide_maximum, wants)

    def run(runtime: Runtime, x: Any, y: Any, indices: Any = None, *, extras: Extras) -> None:
        runtime.launch(
            launch, x, y, runtime.empty(1, np.dtype(np.int64)) if indices is None else indices
        )

    return Plan(run, 0)


def plan_average(task: Task, multiprocessors: int) -> Plan:
    by_block = wide_average(arrays.sum_dtype(task.results[0].dtype))
    return _one_launch(_over_outputs(task, average, by_block, task.problem.divisor or 0))


def plan_spread(task: Task, multiprocessors: int) -> Plan:
    count, divisor = prod(task.problem.input_shape), task.problem.divisor or 0
    return _one_launch(Launch.for_each(count, spread, divisor, *_geometry(task)))


def plan_route(task: Task, multiprocessors: int) -> Plan:
    count, are_given = prod(task.problem.input_shape), task.pass_ is Pass.MAX_ROUTE
    return _one_launch(Launch.for_each(count, route, are_given, *_geometry(task)))


def plan_search_and_route(task: Task, multiprocessors: int) -> Plan:
    size, index_type = prod(task.problem.output_shape), task.problem.index_dtype
    search = _over_outputs(task, maximum, wide_maximum, (False, True))
    deliver = plan_route(task, multiprocessors)

    def run(runtime: Runtime, dy: Any, x: Any, dx: Any, *, extras: Extras) -> None:
        indices = runtime.empty(size, index_type)
        runtime.launch(search, x, x, indices)
        deliver.run(runtime, dy, indices, dx, extras=NO_EXTRAS)

    return Plan(run, size * index_type.itemsize)


PLANNERS: dict[Pass, Planner] = {
    Pass.MAX: plan_maximum,
    Pass.MAX_INPUT: plan_search_and_route,
    Pass.MAX_ROUTE: plan_route,
    Pass.AVERAGE: plan_average,
    Pass.AVERAGE_INPUT: plan_spread,
}
