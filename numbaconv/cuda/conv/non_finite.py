"""Keep an infinite weight from making NaNs at the edges of an input gradient.

The tuned kernels read zeros beyond the edge of `dy`, where the definition has no term at all, and
zero times infinity is NaN. Looking at the weights from the host would mean waiting for the GPU, so
a second kernel looks:

    for each channel of dx:             # one block or more each
        if any of the channel's weights is not finite:
            compute the channel again, by the definition
"""

import math
from functools import cache

from numbaconv.core.task import Extras, Pass, Plan, Planner, Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda.common.coalescing import WARP
from numbaconv.cuda.common.epilogue import KernelEpilogue, apply_epilogue, bias_of
from numbaconv.cuda.common.intrinsics import write
from numbaconv.cuda.common.layout import Tensor, unravel
from numbaconv.cuda.conv.geometry import ConvAxes
from numbaconv.cuda.conv.operands import ConvArrays, ConvTensors
from numbaconv.cuda.runtime.aliases import DeviceFunction, KernelFunction
from numbaconv.cuda.runtime.compiler import THREADS, cuda, named_kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, Runtime

WEIGHTS_FOR_THREAD = 4


@cache
def redo_kernel(input_gradient_at: DeviceFunction) -> KernelFunction:
    @named_kernel("redo_non_finite")
    def redo(dy: Tensor, weight: Tensor, dx: Tensor, then: KernelEpilogue, conv: ConvAxes) -> None:
        images, channels, depth, height, width = dx.shape
        share, channel = divmod(cuda.blockIdx.x, channels)
        group, c = divmod(channel, weight.shape[1])
        taps, non_finite = conv.depth.taps * conv.height.taps * conv.width.taps, 0
        k, tap = divmod(cuda.threadIdx.x, taps)
        more_filters, more_taps = divmod(cuda.blockDim.x, taps)
        while k < conv.filters:
            # The taps lie evenly spaced, so the last index can run through them all.
            non_finite += not math.isfinite(weight[group * conv.filters + k, c, 0, 0, tap])
            k, tap = k + more_filters, tap + more_taps
            if tap >= taps:
                k, tap = k + 1, tap - taps
        if not cuda.syncthreads_or(min(non_finite, 1)):
            return

        pixels, threads = depth * height * width, cuda.gridDim.x // channels * cuda.blockDim.x
        for number in range(share * cuda.blockDim.x + cuda.threadIdx.x, images * pixels, threads):
            n, pixel = divmod(number, pixels)
            d, h, w = unravel(pixel, height, width)
            bias = bias_of(then, channel, dx.zero)
            value = input_gradient_at(dy, weight, conv, (n, channel, d, h, w), bias)
            offset = n * dx.steps[0] + channel * dx.steps[1] + pixel * dx.steps[-1]
            write(dx.data, offset, apply_epilogue(then, offset, value))

    return redo


def with_any_weights(planner: Planner, input_gradient_at: DeviceFunction) -> Planner:
    """`input_gradient_at(dy, weight, geometry, index, bias)` is one element, by the definition."""

    def plan(task: Task, multiprocessors: int) -> Plan:
        inner, problem = planner(task, multiprocessors), task.problem
        if task.pass_ is not Pass.CONV_INPUT or not problem.has_taps_without_output:
            return inner
        tensors, pixels = ConvTensors.of(task), problem.batch * math.prod(problem.lengths)
        shares = max(min(multiprocessors // problem.in_channels, pixels // THREADS), 1)
        blocks, geometry = problem.in_channels * shares, ConvAxes.of(problem)
        # Nearly always a block only looks, so a thread gets several weights to look at.
        weights = math.prod(problem.weight_shape) // problem.in_channels
        threads = min(WARP * ceil_div(weights, WARP * WEIGHTS_FOR_THREAD), THREADS)
        launch = GpuLaunch(redo_kernel(input_gradient_at), blocks, threads, (geometry,))

        def run(runtime: Runtime, given: ConvArrays, extras: Extras) -> None:
            inner.run(runtime, given, extras)
            epilogue = KernelEpilogue.of(given.result, given.bias, extras.epilogue)
            runtime.launch(launch, *tensors.over(given), epilogue)

        return inner.wrapped(run)

    return plan
