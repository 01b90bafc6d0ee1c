"""The first rung: one thread for each result, which reads all that it needs from global memory.

It accepts everything, and its indices have 64 bits. Nothing is shared between threads, so every
multiply-add costs two loads.
"""

from math import prod
from typing import Any

from numbaconv.core.indexing import ConvAxis
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.cuda.intrinsics import like, read, write, zero_for
from numbaconv.cuda.launch import Launch, Runtime
from numbaconv.cuda.layout import Layout, element_at, offset_of
from numbaconv.cuda.padding import Axes, conv_axes, input_cell, over_copies
from numbaconv.cuda.sums import add, value_of
from numbaconv.cuda.toolchain import cuda, device_function, kernel

Layouts = tuple[Layout, Layout, Layout]  # of x, the weight and y


@device_function
def cell_under(axes: Axes, output: int, tap: int) -> int:
    """The input cell under a tap of an output, or -1 for a zero. All three are flat indices."""
    depth, height, width = axes
    line, column = divmod(output, width.outputs)
    layer, row = divmod(line, height.outputs)
    tap_line, tap_column = divmod(tap, width.taps)
    tap_layer, tap_row = divmod(tap_line, height.taps)
    return input_cell(
        axes,
        layer * depth.stride + tap_layer * depth.dilation,
        row * height.stride + tap_row * height.dilation,
        column * width.stride + tap_column * width.dilation,
    )


@kernel
def forward(
    x: Any,
    weight: Any,
    bias: Any,
    y: Any,
    count: int,
    has_bias: int,
    filters: int,
    axes: Axes,
    layouts: Layouts,
) -> None:
    index = cuda.grid(1)
    if index >= count:
        return
    x_at, weight_at, y_at = layouts
    image, out_channel, output = element_at(y_at, index)
    first_channel, zero = out_channel // filters * weight_at.channels, zero_for(y)
    running = like(zero, read(bias, out_channel)) if has_bias else zero, zero
    for tap in range(weight_at.cells):
        cell = cell_under(axes, output, tap)
        for channel in range(weight_at.channels):
            offset = offset_of(x_at, image, first_channel + channel, cell)
            value = like(zero, read(x, offset)) if cell >= 0 else zero
            factor = read(weight, offset_of(weight_at, out_channel, channel, tap))
            running = add(running, value * like(zero, factor))
    write(y, index, value_of(running))


@device_function
def outputs_over(axis: ConvAxis, position: int) -> tuple[int, int]:
    """The range of outputs whose windows span a padded position."""
    reach = position - (axis.taps - 1) * axis.dilation
    return max(-(-reach // axis.stride), 0), min(position // axis.stride + 1, axis.outputs)


@over_copies
@device_function
def add_gradients(running: Any, position: tuple[int, int, int], operands: tuple) -> Any:
    """Add the share of every output that has a tap on this position."""
    dy, weight, (depth, height, width), (_, weight_at, y_at), image, channel, filters = operands
    group, channel = divmod(channel, weight_at.channels)
    zero = running[0]
    for layer in range(*outputs_over(depth, position[0])):
        tap_layer, off_layer = divmod(position[0] - layer * depth.stride, depth.dilation)
        for row in range(*outputs_over(height, position[1])):
            tap_row, off_row = divmod(position[1] - row * height.stride, height.dilation)
            for column in range(*outputs_over(width, position[2])):
                tap_column, off_column = divmod(position[2] - column * width.stride, width.dilation)
                if off_layer or off_row or off_column:  # between two taps
                    continue
                output = (layer * height.outputs + row) * width.outputs + column
                tap = (tap_layer * height.taps + tap_row) * width.taps + tap_column
                for out_channel in range(group * filters, (group + 1) * filters):
                    value = read(dy, offset_of(y_at, image, out_channel, output))
                    factor = read(weight, offset_of(weight_at, out_channel, channel, tap))
                    running = add(running, like(zero, value) * like(zero, factor))
    return running


@kernel
def input_gradient(
    dy: Any,
    weight: Any,
    bias: Any,
    dx: Any,
    count: int,
    has_bias: int,
    filters: int,
    axes: Axes,
    layouts: Layouts,
) -> None:
    index = cuda.grid(1)
    if index >= count:
        return
    image, channel, cell = element_at(layouts[0], index)
    zero = zero_for(dx)
    running = like(zero, read(bias, channel)) if has_bias else zero, zero
    running = add_gradients(
        running, axes, cell, (dy, weight, axes, layouts, image, channel, filters)
    )
    write(dx, index, value_of(running))


@kernel
def weight_gradient(
    x: Any,
    dy: Any,
    dweight: Any,
    count: int,
    batch: int,
    filters: int,
    axes: Axes,
    layouts: Layouts,
) -> None:
    index = cuda.grid(1)
    if index >= count:
        return
    x_at, weight_at, y_at = layouts
    out_channel, channel, tap = element_at(weight_at, index)
    in_channel, zero = out_channel // filters * weight_at.channels + channel, zero_for(dweight)
    running = zero, zero
    for output in range(y_at.cells):
        cell = cell_under(axes, output, tap)
        for image in range(batch):
            value = (
                like(zero, read(x, offset_of(x_at, image, in_channel, cell))) if cell >= 0 else zero
            )
            factor = read(dy, offset_of(y_at, image, out_channel, output))
            running = add(running, value * like(zero, factor))
    write(dweight, index, value_of(running))


def plan(task: Task, multiprocessors: int) -> Plan:
    problem: ConvProblem = task.problem
    (first, second, *bias), (result,) = task.operands, task.results
    shapes = problem.input_shape, problem.weight_shape, problem.output_shape
    function, formats, result_shape, option = {
        Pass.CONV: (forward, (first, second, result), shapes[2], len(bias)),
        Pass.CONV_INPUT: (input_gradient, (result, second, first), shapes[0], len(bias)),
        Pass.CONV_WEIGHT: (weight_gradient, (first, result, second), shapes[1], problem.batch),
    }[task.pass_]
    geometry = conv_axes(problem), tuple(map(Layout.of, shapes, formats))
    filters = problem.out_channels // problem.groups
    launch = Launch.for_each(prod(result_shape), function, option, filters, *geometry)

    def run(runtime: Runtime, first: Any, second: Any, *rest: Any, extras: Extras) -> None:
        stand_in = [] if bias or function is weight_gradient else [second]
        runtime.launch(launch, first, second, *stand_in, *rest)

    return Plan(run, 0)
