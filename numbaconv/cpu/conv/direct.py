"""Convolution as plain loops: the definition, written out. It is here to be read and compared."""

from math import prod

import numpy as np

from numbaconv.core import indexing
from numbaconv.core.arrays import dense_steps
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Pass, Plan, Planner, Task
from numbaconv.core.window import ceil_div
from numbaconv.cpu import limits
from numbaconv.cpu.blocks import records
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.simd import read, write
from numbaconv.cpu.threads import flat_operand, flat_result, parallel

source_index = compiled(indexing.source_index)


@compiled
def input_cell(axes: np.ndarray, output: int, tap: int) -> int:
    """The cell that a tap of an output reads, or -1 for a zero. All three are flat indices."""
    cell, step = 0, 1
    for number in range(len(axes) - 1, -1, -1):
        axis = axes[number]
        position = output % axis.outputs * axis.stride + tap % axis.taps * axis.dilation
        index = source_index(position - axis.before, axis.length, axis.mode)
        if index < 0:
            return -1
        cell += index * step
        output, tap, step = output // axis.outputs, tap // axis.taps, step * axis.length
    return cell


@compiled
def at(steps: np.ndarray, outer: int, channel: int, cell: int) -> int:
    """Where an element lies in an array of either memory order."""
    return outer * steps[0] + channel * steps[1] + cell * steps[2]


@parallel
def forward(
    part: int,
    x: np.ndarray,
    weight: np.ndarray,
    y: np.ndarray,
    bias: np.ndarray,
    table: np.ndarray,
    axes: np.ndarray,
    steps: np.ndarray,
) -> None:
    sizes = table[0]
    for item in range(part, sizes.batch * sizes.out_channels, sizes.parts):
        image, out_channel = divmod(item, sizes.out_channels)
        first_channel = out_channel // sizes.group_outputs * sizes.group_inputs
        for output in range(sizes.outputs):
            total = bias[out_channel]
            for tap in range(sizes.taps):
                cell = input_cell(axes, output, tap)
                for channel in range(sizes.group_inputs):
                    index = at(steps[0], image, first_channel + channel, cell)
                    value = np.float64(read(x, index)) if cell >= 0 else 0.0
                    total += value * read(weight, at(steps[1], out_channel, channel, tap))
            write(y, at(steps[2], image, out_channel, output), total)


@parallel
def input_gradient(
    part: int,
    dy: np.ndarray,
    weight: np.ndarray,
    dx: np.ndarray,
    bias: np.ndarray,
    scratch: np.ndarray,
    table: np.ndarray,
    axes: np.ndarray,
    steps: np.ndarray,
) -> None:
    sizes, totals = table[0], scratch[part]
    for item in range(part, sizes.batch * sizes.in_channels, sizes.parts):
        image, in_channel = divmod(item, sizes.in_channels)
        group, channel = divmod(in_channel, sizes.group_inputs)
        first_output = group * sizes.group_outputs
        for start in range(0, sizes.inputs, len(totals)):  # once, unless the plane is huge
            stop = min(start + len(totals), sizes.inputs)
            totals[:] = bias[in_channel]
            for output in range(sizes.outputs):
                for tap in range(sizes.taps):
                    cell = input_cell(axes, output, tap)
                    if not start <= cell < stop:
                        continue
                    for out_channel in range(first_output, first_output + sizes.group_outputs):
                        value = np.float64(read(dy, at(steps[0], image, out_channel, output)))
                        factor = read(weight, at(steps[1], out_channel, channel, tap))
                        totals[cell - start] += value * factor
            for cell in range(start, stop):
                write(dx, at(steps[2], image, in_channel, cell), totals[cell - start])


@parallel
def weight_gradient(
    part: int,
    x: np.ndarray,
    dy: np.ndarray,
    dweight: np.ndarray,
    table: np.ndarray,
    axes: np.ndarray,
    steps: np.ndarray,
) -> None:
    sizes = table[0]
    for item in range(part, sizes.out_channels * sizes.group_inputs, sizes.parts):
        out_channel, channel = divmod(item, sizes.group_inputs)
        in_channel = out_channel // sizes.group_outputs * sizes.group_inputs + channel
        for tap in range(sizes.taps):
            total = 0.0
            for output in range(sizes.outputs):
                cell = input_cell(axes, output, tap)
                for image in range(sizes.batch):
                    value = read(x, at(steps[0], image, in_channel, cell)) if cell >= 0 else 0.0
                    total += np.float64(value) * read(dy, at(steps[1], image, out_channel, output))
            write(dweight, at(steps[2], out_channel, channel, tap), total)


def plan(task: Task, threads: int) -> Plan:
    problem: ConvProblem = task.problem
    x_shape, weight_shape, y_shape = problem.input_shape, problem.weight_shape, problem.output_shape
    parts = limits.parts_for(problem.macs * limits.MOVE_COST, threads)
    totals = 0
    if task.pass_ is Pass.CONV_INPUT:  # the parts' float64 totals take no more room than the result
        room = max(prod(x_shape) * task.results[0].dtype.itemsize, limits.SCRATCH_BYTES)
        totals = min(prod(problem.lengths), ceil_div(room, 8))
        parts = min(parts, ceil_div(room, 8) // totals)
    sizes = {
        "parts": parts,
        "batch": problem.batch,
        "in_channels": problem.in_channels,
        "out_channels": problem.out_channels,
        "group_inputs": problem.in_channels // problem.groups,
        "group_outputs": problem.out_channels // problem.groups,
        "inputs": prod(problem.lengths),
        "outputs": prod(y_shape[2:]),
        "taps": prod(weight_shape[2:]),
    }
    axes = [axis._asdict() for axis in map(indexing.ConvAxis.of, problem.windows, problem.lengths)]
    shapes = {
        Pass.CONV: (x_shape, weight_shape, y_shape),
        Pass.CONV_INPUT: (y_shape, weight_shape, x_shape),
        Pass.CONV_WEIGHT: (x_shape, y_shape, weight_shape),
    }[task.pass_]
    formats = *task.operands[:2], *task.results
    steps = [
        dense_steps(shape, form.channels_last) for shape, form in zip(shapes, formats, strict=True)
    ]
    tables = records(sizes), records(*axes), np.array([(*step[:2], step[-1]) for step in steps])
    scratch_shape = parts, totals

    def run(
        first: np.ndarray, second: np.ndarray, *bias_and_result: np.ndarray, extras: Extras
    ) -> None:
        *given_bias, result = bias_and_result
        flat = flat_operand(first), flat_operand(second), flat_result(result)
        bias = given_bias[0].astype(np.float64) if given_bias else np.zeros(result.shape[1])
        if task.pass_ is Pass.CONV:
            forward(parts, *flat, bias, *tables)
        elif task.pass_ is Pass.CONV_INPUT:
            input_gradient(parts, *flat, bias, np.empty(scratch_shape), *tables)
        else:
            weight_gradient(parts, *flat, *tables)

    return Plan(run, 8 * prod(scratch_shape))


PLANNERS: dict[Pass, Planner] = dict.fromkeys((Pass.CONV, Pass.CONV_INPUT, Pass.CONV_WEIGHT), plan)
