"""The first rung: direct convolution, with one thread for each result.

    for n, k, o, p, q:                  # image, filter and output pixel: a thread each
        for t, r, s, c:                 # tap and channel
            y[n, k, o, p, q] += x[n, c, d, h, w] * weight[k, c, t, r, s]

The input pixel `d, h, w` lies under tap `t, r, s` of output `o, p, q`. The two gradients are the
same loops in another order, so that each thread owns the result that it adds to. A 1-D or 2-D
convolution has axes of length one in front.

It accepts everything: its indices have 64 bits, and its sums are compensated (Kahan summation).
Nothing is shared between threads, so every multiply-add costs two loads from global memory.
"""

from math import prod

from numbaconv.core.indexing import ConvAxis
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.cuda.common.intrinsics import index_at, is_given
from numbaconv.cuda.common.layout import Tensor
from numbaconv.cuda.common.reduction import CompensatedSum, start_sum, value_of
from numbaconv.cuda.conv.geometry import ConvAxes, copy_from, pixel_at
from numbaconv.cuda.conv.operands import ConvArrays, ConvTensors
from numbaconv.cuda.runtime.aliases import Scalar
from numbaconv.cuda.runtime.compiler import cuda, device_function, kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, Runtime


@device_function
def pixel_under(axis: ConvAxis, output: int, tap: int) -> int:
    """The input pixel under a tap of an output, or -1 for a zero of the padding."""
    return pixel_at(axis, output * axis.stride + tap * axis.dilation)


@kernel
def forward(x: Tensor, weight: Tensor, y: Tensor, bias: Tensor, count: int, conv: ConvAxes) -> None:
    thread = cuda.grid(1)
    if thread >= count:
        return
    n, k, o, p, q = index_at(y, thread)
    channels = weight.shape[1]
    first = k // conv.filters * channels  # the first input channel of this filter's group

    total = start_sum(bias[k] if is_given(bias.data) else y.zero)
    for t in range(conv.depth.taps):
        d = pixel_under(conv.depth, o, t)
        for r in range(conv.height.taps):
            h = pixel_under(conv.height, p, r)
            for s in range(conv.width.taps):
                w = pixel_under(conv.width, q, s)
                for c in range(channels):
                    value = x[n, first + c, d, h, w] if min(d, h, w) >= 0 else x.zero
                    total += value * weight[k, c, t, r, s]
    y[n, k, o, p, q] = value_of(total)


@kernel
def weight_gradient(x: Tensor, dy: Tensor, dweight: Tensor, count: int, conv: ConvAxes) -> None:
    thread = cuda.grid(1)
    if thread >= count:
        return
    k, c, t, r, s = index_at(dweight, thread)
    first = k // conv.filters * dweight.shape[1]

    total = start_sum(dweight.zero)
    for o in range(conv.depth.outputs):
        d = pixel_under(conv.depth, o, t)
        for p in range(conv.height.outputs):
            h = pixel_under(conv.height, p, r)
            for q in range(conv.width.outputs):
                w = pixel_under(conv.width, q, s)
                for n in range(x.shape[0]):
                    value = x[n, first + c, d, h, w] if min(d, h, w) >= 0 else x.zero
                    total += value * dy[n, k, o, p, q]
    dweight[k, c, t, r, s] = value_of(total)


@device_function
def outputs_over(axis: ConvAxis, position: int) -> tuple[int, int]:
    """The range of outputs whose windows span a position of the padded input."""
    reach = position - (axis.taps - 1) * axis.dilation
    return max(-(-reach // axis.stride), 0), min(position // axis.stride + 1, axis.outputs)


@device_function
def tap_on(axis: ConvAxis, output: int, position: int) -> int:
    """The tap of such an output that lies on the position, or -1 if that is between two taps."""
    tap, beyond = divmod(position - output * axis.stride, axis.dilation)
    return -1 if beyond else tap


@device_function
def add_outputs_over(
    total: CompensatedSum, dy: Tensor, weight: Tensor, conv: ConvAxes, index: tuple[int, ...]
) -> CompensatedSum:
    """Add the terms of every output that has a tap on one element of the padded input."""
    n, channel, layer, row, column = index
    group, c = divmod(channel, weight.shape[1])
    for o in range(*outputs_over(conv.depth, layer)):
        t = tap_on(conv.depth, o, layer)
        for p in range(*outputs_over(conv.height, row)):
            r = tap_on(conv.height, p, row)
            for q in range(*outputs_over(conv.width, column)):
                s = tap_on(conv.width, q, column)
                if min(t, r, s) >= 0:
                    for k in range(group * conv.filters, (group + 1) * conv.filters):
                        total += dy[n, k, o, p, q] * weight[k, c, t, r, s]
    return total


@device_function
def input_gradient_at(
    dy: Tensor, weight: Tensor, conv: ConvAxes, index: tuple[int, ...], bias: Scalar
) -> Scalar:
    """One element of `dx`. With zero padding, a pixel has one position, and each loop one turn."""
    n, c, d, h, w = index
    total = start_sum(bias)
    layer = copy_from(conv.depth, d, 0)
    while layer >= 0:
        row = copy_from(conv.height, h, 0)
        while row >= 0:
            column = copy_from(conv.width, w, 0)
            while column >= 0:
                total = add_outputs_over(total, dy, weight, conv, (n, c, layer, row, column))
                column = copy_from(conv.width, w, column + 1)
            row = copy_from(conv.height, h, row + 1)
        layer = copy_from(conv.depth, d, layer + 1)
    return value_of(total)


@kernel
def input_gradient(
    dy: Tensor, weight: Tensor, dx: Tensor, bias: Tensor, count: int, conv: ConvAxes
) -> None:
    """With a bias, this is the transposed convolution."""
    thread = cuda.grid(1)
    if thread >= count:
        return
    n, c, d, h, w = index_at(dx, thread)
    start = bias[c] if is_given(bias.data) else dx.zero
    dx[n, c, d, h, w] = input_gradient_at(dy, weight, conv, (n, c, d, h, w), start)


KERNELS = {Pass.CONV: forward, Pass.CONV_INPUT: input_gradient, Pass.CONV_WEIGHT: weight_gradient}


def plan(task: Task, multiprocessors: int) -> Plan:
    tensors, geometry = ConvTensors.of(task), ConvAxes.of(task.problem)
    bias = tensors.result._replace(steps=(1,), shape=())
    launch = GpuLaunch.for_each(prod(tensors.result.shape), KERNELS[task.pass_], geometry)

    def run(runtime: Runtime, given: ConvArrays, extras: Extras) -> None:
        biases = [] if task.pass_ is Pass.CONV_WEIGHT else [bias.over(given.bias)]
        runtime.launch(launch, *tensors.over(given), *biases)

    return Plan(run, 0)
