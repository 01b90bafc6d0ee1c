"""Padding modes: which cell a position copies, and which positions copy a cell."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

from numbaconv.core import arrays, indexing
from numbaconv.core.indexing import CIRCULAR, REPLICATE, SYMMETRIC, ZEROS, ConvAxis
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import NO_EXTRAS, Extras, Pass, Plan, Planner, Task
from numbaconv.core.window import Window
from numbaconv.cuda.intrinsics import like, read, write, zero_for
from numbaconv.cuda.launch import Launch, Runtime
from numbaconv.cuda.layout import Layout, element_at, offset_of
from numbaconv.cuda.sums import add, value_of
from numbaconv.cuda.toolchain import cuda, device_function, kernel

Axes = tuple[ConvAxis, ConvAxis, ConvAxis]

source_index = device_function(indexing.source_index)


def conv_axes(problem: ConvProblem) -> Axes:
    """Depth, height and width; a lower rank has axes of length one in front."""
    axes = [*map(ConvAxis.of, problem.windows, problem.lengths)]
    depth, height, width = [ConvAxis.of(Window(), 1)] * (3 - len(axes)) + axes
    return depth, height, width


@device_function
def input_cell(axes: Axes, layer: int, row: int, column: int) -> int:
    """The cell that a position in the padded input stands for, or -1 for a zero."""
    depth, height, width = axes
    layer = source_index(layer - depth.before, depth.length, depth.mode)
    row = source_index(row - height.before, height.length, height.mode)
    column = source_index(column - width.before, width.length, width.mode)
    return (
        -1 if min(layer, row, column) < 0 else (layer * height.length + row) * width.length + column
    )


@device_function
def padded_length(axis: ConvAxis) -> int:
    return axis.before + axis.length + axis.after


@device_function
def next_copy(axis: ConvAxis, index: int, start: int) -> int:
    """The first padded position from `start` on that stands for cell `index`; if none, the end."""
    position, last = start - axis.before, axis.length - 1
    if axis.mode == ZEROS:
        skip = index - position
    elif axis.mode == REPLICATE or last == 0:
        is_copy = (index == 0 and position < 0) or (index == last and position > last)
        skip = 0 if is_copy else index - position
    elif axis.mode == CIRCULAR:
        skip = (index - position) % axis.length
    else:
        repeats_end = 1 if axis.mode == SYMMETRIC else 0
        period = 2 * (last + repeats_end)
        skip = min((index - position) % period, (-repeats_end - index - position) % period)
    return start + skip if skip >= 0 else padded_length(axis)


def over_copies(term: Callable[..., Any]) -> Any:
    """A device function that adds `term(running, position, operands)` for each copy of a cell."""

    @device_function
    def add_copies(running: Any, axes: Axes, cell: int, operands: tuple) -> Any:
        depth, height, width = axes
        line, column = divmod(cell, width.length)
        layer, row = divmod(line, height.length)
        z = next_copy(depth, layer, 0)
        while z < padded_length(depth):
            y = next_copy(height, row, 0)
            while y < padded_length(height):
                x = next_copy(width, column, 0)
                while x < padded_length(width):
                    running = term(running, (z, y, x), operands)
                    x = next_copy(width, column, x + 1)
                y = next_copy(height, row, y + 1)
            z = next_copy(depth, layer, z + 1)
        return running

    return add_copies


@kernel
def pad(x: Any, padded: Any, count: int, axes: Axes, x_at: Layout, padded_at: Layout) -> None:
    index = cuda.grid(1)
    if index < count:
        image, channel, position = element_at(padded_at, index)
        line, column = divmod(position, padded_length(axes[2]))
        layer, row = divmod(line, padded_length(axes[1]))
        cell, zero = input_cell(axes, layer, row, column), zero_for(padded)
        value = like(zero, read(x, offset_of(x_at, image, channel, cell))) if cell >= 0 else zero
        write(padded, index, value)


@over_copies
@device_function
def add_padded(running: Any, position: tuple[int, int, int], operands: tuple) -> Any:
    padded, padded_at, axes, image, channel = operands
    layer, row, column = position
    cell = (layer * padded_length(axes[1]) + row) * padded_length(axes[2]) + column
    return add(running, read(padded, offset_of(padded_at, image, channel, cell)))


@kernel
def fold(
    padded: Any,
    bias: Any,
    dx: Any,
    count: int,
    has_bias: int,
    axes: Axes,
    dx_at: Layout,
    padded_at: Layout,
) -> None:
    """The adjoint of `pad`, as a gather: each cell adds up its own copies."""
    index = cuda.grid(1)
    if index < count:
        image, channel, cell = element_at(dx_at, index)
        zero = zero_for(dx)
        running = like(zero, read(bias, channel)) if has_bias else zero, zero
        running = add_padded(running, axes, cell, (padded, padded_at, axes, image, channel))
        write(dx, index, value_of(running))


def padded_lengths(problem: ConvProblem) -> Shape:
    pairs = zip(problem.windows, problem.lengths, strict=True)
    return tuple(window.before + length + window.after for window, length in pairs)


def without_padding(problem: ConvProblem) -> ConvProblem:
    """The same convolution, of an input that has been padded already."""
    windows = tuple(Window(each.size, each.stride, each.dilation) for each in problem.windows)
    return replace(problem, lengths=padded_lengths(problem), windows=windows)


def with_any_mode(planner: Planner) -> Planner:
    """Let a planner that pads only with zeros serve the other modes, through a padded copy."""

    def plan(task: Task, multiprocessors: int) -> Plan:
        problem: ConvProblem = task.problem
        if problem.pads_with_zeros:
            return planner(task, multiprocessors)
        inner, dtype = without_padding(problem), arrays.sum_dtype(task.results[0].dtype)
        is_gradient = task.pass_ is Pass.CONV_INPUT
        form = task.results[0] if is_gradient else task.operands[0]
        padded_form, size = form._replace(dtype=dtype), prod(inner.input_shape)
        layouts = Layout.of(problem.input_shape, form), Layout.of(inner.input_shape, form)
        if is_gradient:
            padded_task = Task(task.pass_, inner, task.operands[:2], (padded_form,))
            constants = len(task.operands) > 2, conv_axes(problem), *layouts
            launch = Launch.for_each(prod(problem.input_shape), fold, *constants)
        else:
            padded_task = Task(task.pass_, inner, (padded_form, *task.operands[1:]), task.results)
            launch = Launch.for_each(size, pad, conv_axes(problem), *layouts)
        convolve = planner(padded_task, multiprocessors)

        def run(runtime: Runtime, source: Any, *others: Any, extras: Extras) -> None:
            padded = runtime.empty(size, dtype)
            if is_gradient:
                convolve.run(runtime, source, others[0], padded, extras=NO_EXTRAS)
                runtime.launch(launch, padded, *others[-2:])  # with no bias, the weight stands in
            else:
                runtime.launch(launch, source, padded)
                convolve.run(runtime, padded, *others, extras=NO_EXTRAS)

        return Plan(run, convolve.workspace_bytes + size * dtype.itemsize)

    return plan
