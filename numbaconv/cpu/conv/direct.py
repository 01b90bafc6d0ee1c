"""Direct convolution: the definition, written out. It is here to be read and compared.

    y[n, k, o, p, q] = bias[k] + sum over c, t, r, s of x[n, c, d, h, w] * weight[k, c, t, r, s]

`n` is an image, `k` an output channel and `c` an input channel of its group. `(o, p, q)` is an
output pixel, `(t, r, s)` a tap, and `(d, h, w)` the input pixel under that tap. A 2-D convolution
has a depth of one. All sums are in float64.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import indexing
from numbaconv.core.indexing import ConvAxis
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.core.window import Window, ceil_div
from numbaconv.cpu.common.blocking import four_axes
from numbaconv.cpu.common.tensor import Tensor, tensor
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.kernel import Flat, Part, compiled, parallel, share_of
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result, table
from numbaconv.cpu.runtime.workspace import Buffer, Workspace

source_index = compiled(indexing.source_index)


class Geometry(NamedTuple):
    axes: Sequence[ConvAxis]  # depth, height and width
    filters: int  # output channels in a group


class Buffers(NamedTuple):
    totals: Flat  # [pixel]: a plane of the input gradient, or a stretch of a huge one


@compiled
def under(axis: ConvAxis, output: int, tap: int) -> int:
    """The input pixel under a tap of an output, along one axis. It is -1 for zero padding."""
    position = output * axis.stride + tap * axis.dilation - axis.before
    return source_index(position, axis.length, axis.mode)


@parallel
def forward(
    part: Part, x: Tensor, weight: Tensor, bias: Flat, y: Tensor, geometry: Geometry, _: Buffers
) -> None:
    (depth, height, width), channels = geometry.axes, weight.shape[1]
    for item in range(*share_of(part, y.shape[0] * y.shape[1])):
        n, k = divmod(item, y.shape[1])
        first_channel = k // geometry.filters * channels
        for o, p, q in np.ndindex(y.shape[2:]):
            total = bias[k]
            for t, r, s in np.ndindex(weight.shape[2:]):
                d, h, w = under(depth, o, t), under(height, p, r), under(width, q, s)
                for c in range(channels):
                    value = x[n, first_channel + c, d, h, w] if min(d, h, w) >= 0 else 0.0
                    total += value * weight[k, c, t, r, s]
            y[n, k, o, p, q] = total


@parallel
def input_gradient(
    part: Part,
    dy: Tensor,
    weight: Tensor,
    bias: Flat,
    dx: Tensor,
    geometry: Geometry,
    buffers: Buffers,
) -> None:
    """Each term of the forward pass goes back to the pixel that it came from."""
    (depth, height, width), totals = geometry.axes, buffers.totals
    (images, channels, pixels) = dx.shape
    for item in range(*share_of(part, images * channels)):
        n, channel = divmod(item, channels)
        group, c = divmod(channel, weight.shape[1])
        for start in range(0, pixels, len(totals)):  # once, unless the plane is huge
            stop = min(start + len(totals), pixels)
            totals[:] = bias[channel]
            for o, p, q, t, r, s in np.ndindex(dy.shape[2:] + weight.shape[2:]):
                d, h, w = under(depth, o, t), under(height, p, r), under(width, q, s)
                pixel = (d * height.length + h) * width.length + w
                if min(d, h, w) >= 0 and start <= pixel < stop:
                    for k in range(group * geometry.filters, (group + 1) * geometry.filters):
                        totals[pixel - start] += dy[n, k, o, p, q] * weight[k, c, t, r, s]
            for pixel in range(start, stop):
                dx[n, channel, pixel] = totals[pixel - start]


@parallel
def weight_gradient(
    part: Part, x: Tensor, dy: Tensor, dweight: Tensor, geometry: Geometry, _: Buffers
) -> None:
    (depth, height, width), channels = geometry.axes, dweight.shape[1]
    for item in range(*share_of(part, dweight.shape[0] * channels)):
        k, c = divmod(item, channels)
        first_channel = k // geometry.filters * channels
        for t, r, s in np.ndindex(dweight.shape[2:]):
            total = 0.0
            for o, p, q in np.ndindex(dy.shape[2:]):
                d, h, w = under(depth, o, t), under(height, p, r), under(width, q, s)
                for n in range(dy.shape[0]):
                    value = x[n, first_channel + c, d, h, w] if min(d, h, w) >= 0 else 0.0
                    total += value * dy[n, k, o, p, q]
            dweight[k, c, t, r, s] = total


def plan(task: Task, threads: int) -> Plan:
    problem: ConvProblem = task.problem
    x_shape, weight_shape, y_shape = problem.input_shape, problem.weight_shape, problem.output_shape
    kernel, shapes = {
        Pass.CONV: (forward, (x_shape, weight_shape, y_shape)),
        Pass.CONV_INPUT: (input_gradient, (y_shape, weight_shape, x_shape)),
        Pass.CONV_WEIGHT: (weight_gradient, (x_shape, y_shape, weight_shape)),
    }[task.pass_]
    parts, totals = limits.parts_for(problem.macs * limits.MOVE_COST, threads), 0
    if kernel is input_gradient:  # the parts' float64 totals take no more room than the result
        room = max(prod(x_shape) * task.results[0].dtype.itemsize, limits.SCRATCH_BYTES)
        totals = min(prod(problem.lengths), ceil_div(room, 8))
    workspace = Workspace(Buffers, parts, totals=Buffer(totals, np.float64))
    windows = four_axes(Window(), problem.windows, Window())
    lengths = four_axes(1, problem.lengths, 1)
    geometry = Geometry(
        table(map(ConvAxis.of, windows, lengths))[1:], problem.out_channels // problem.groups
    )
    launch = Launch(kernel, geometry, workspace)

    def run(first: np.ndarray, second: np.ndarray, *others: np.ndarray, extras: Extras) -> None:
        *given_bias, result = others
        operands = map(tensor, map(flat_operand, (first, second)), shapes, task.operands, (3, 3))
        target = tensor(flat_result(result), shapes[2], task.results[0], 1 if totals else 3)
        bias = given_bias[0].astype(np.float64) if given_bias else np.zeros(result.shape[1])
        launch(*operands, *([] if kernel is weight_gradient else [bias]), target)

    return Plan(run, workspace.bytes)
