"""Pooling: one thread for each result. The gradients gather, so no two threads write one cell."""

from math import prod
from typing import Any

import numpy as np

from numbaconv import indexing
from numbaconv.algorithm import Pass, Plan, Planner, Task
from numbaconv.cuda.intrinsics import like, read, write, zero_for
from numbaconv.cuda.launch import Launch, Runtime
from numbaconv.cuda.layout import Layout, element_at, offset_of
from numbaconv.cuda.sums import add, value_of
from numbaconv.cuda.toolchain import cuda, device_function, kernel
from numbaconv.indexing import PoolAxis
from numbaconv.problem import PoolProblem

Axes = tuple[PoolAxis, PoolAxis, PoolAxis]
Triple = tuple[int, int, int]

window_within = device_function(indexing.window_within)
outputs_reaching = device_function(indexing.outputs_reaching)


@device_function
def window_of(axes: Axes, output: int) -> tuple[int, Triple, Triple]:
    """An output's first input cell, how many layers, rows and columns follow, and their steps."""
    depth, height, width = axes
    line, column = divmod(output, width.outputs)
    layer, row = divmod(line, height.outputs)
    front, layers = window_within(depth, layer, 0, depth.length)
    top, rows = window_within(height, row, 0, height.length)
    left, columns = window_within(width, column, 0, width.length)
    steps = (
        depth.dilation * height.length * width.length,
        height.dilation * width.length,
        width.dilation,
    )
    return (front * height.length + top) * width.length + left, (layers, rows, columns), steps


@device_function
def divisor_of(axes: Axes, layer: int, row: int, column: int) -> int:
    depth, height, width = axes
    layers = window_within(depth, layer, depth.counted_start, depth.counted_stop)[1]
    rows = window_within(height, row, height.counted_start, height.counted_stop)[1]
    return layers * rows * window_within(width, column, width.counted_start, width.counted_stop)[1]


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
    line, column = divmod(output, axes[2].outputs)
    layer, row = divmod(line, axes[1].outputs)
    write(y, index, value_of(running) / like(zero, divisor or divisor_of(axes, layer, row, column)))


@device_function
def outputs_over(axes: Axes, cell: int) -> tuple[Triple, tuple]:
    """A cell's layer, row and column, and along each the range of outputs that reach it."""
    depth, height, width = axes
    line, column = divmod(cell, width.length)
    layer, row = divmod(line, height.length)
    return (layer, row, column), (
        outputs_reaching(depth, (layer, layer + 1)),
        outputs_reaching(height, (row, row + 1)),
        outputs_reaching(width, (column, column + 1)),
    )


@kernel
def route(
    dy: Any, indices: Any, dx: Any, count: int, axes: Axes, x_at: Layout, y_at: Layout
) -> None:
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
                if like(cell, read(indices, offset)) == cell:
                    running = add(running, like(zero, read(dy, offset)))
    write(dx, index, value_of(running))


@device_function
def has_tap(axis: PoolAxis, output: int, position: int) -> bool:
    return window_within(axis, output, position, position + 1)[1] > 0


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


def _one_launch(launch: Launch) -> Plan:
    return Plan(lambda runtime, *arrays: runtime.launch(launch, *arrays), 0)


def plan_maximum(task: Task, multiprocessors: int) -> Plan:
    wants = True, len(task.results) > 1
    launch = Launch.for_each(prod(task.problem.output_shape), maximum, wants, *_geometry(task))

    def run(runtime: Runtime, x: Any, y: Any, indices: Any = None) -> None:
        runtime.launch(
            launch, x, y, runtime.empty(1, np.dtype(np.int64)) if indices is None else indices
        )

    return Plan(run, 0)


def plan_average(task: Task, multiprocessors: int) -> Plan:
    count, divisor = prod(task.problem.output_shape), task.problem.divisor or 0
    return _one_launch(Launch.for_each(count, average, divisor, *_geometry(task)))


def plan_spread(task: Task, multiprocessors: int) -> Plan:
    count, divisor = prod(task.problem.input_shape), task.problem.divisor or 0
    return _one_launch(Launch.for_each(count, spread, divisor, *_geometry(task)))


def plan_route(task: Task, multiprocessors: int) -> Plan:
    return _one_launch(Launch.for_each(prod(task.problem.input_shape), route, *_geometry(task)))


def plan_search_and_route(task: Task, multiprocessors: int) -> Plan:
    size, index_type = prod(task.problem.output_shape), task.problem.index_dtype
    search = Launch.for_each(size, maximum, (False, True), *_geometry(task))
    deliver = plan_route(task, multiprocessors)

    def run(runtime: Runtime, dy: Any, x: Any, dx: Any) -> None:
        indices = runtime.empty(size, index_type)
        runtime.launch(search, x, x, indices)
        deliver.run(runtime, dy, indices, dx)

    return Plan(run, size * index_type.itemsize)


PLANNERS: dict[Pass, Planner] = {
    Pass.MAX: plan_maximum,
    Pass.MAX_INPUT: plan_search_and_route,
    Pass.MAX_ROUTE: plan_route,
    Pass.AVERAGE: plan_average,
    Pass.AVERAGE_INPUT: plan_spread,
}
