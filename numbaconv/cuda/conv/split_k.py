"""Split-K: share out the terms of long sums, when there are too few results to fill the GPU.

    for split:                          # side by side, in one launch
        partial_sums[split] = the sum over that split's terms
    result = partial_sums[0] + partial_sums[1] + ...     # a second launch, in a fixed order

This file has the second step. A weight gradient is nearly always split: it has few results, and
each sums over every output of every image.
"""

from math import prod
from typing import NamedTuple

from numbaconv.core import arrays
from numbaconv.core.task import Extras, Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda.common.epilogue import KernelEpilogue, apply_epilogue, bias_of
from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod
from numbaconv.cuda.common.intrinsics import like, read, write, zero_for
from numbaconv.cuda.common.layout import Tensor, with_flat_pixels
from numbaconv.cuda.common.reduction import SumTree
from numbaconv.cuda.conv.operands import ConvArrays
from numbaconv.cuda.conv.packing import PackedAxis, PackedCopy
from numbaconv.cuda.runtime.aliases import Pointer
from numbaconv.cuda.runtime.compiler import THREADS, cuda, int32, kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, Runtime, as_int32

FINISHED_BY_BLOCK = 2 * THREADS


class GradientArrays(NamedTuple):
    """The arrays of a tuned kernel for the weight gradient."""

    source: Pointer  # x: [image, group and channel, pixel], with the steps `conv.source`
    dy: Pointer  # [image, group and filter, pixel], with the steps `conv.result`
    partial_sums: Pointer  # laid out as a `SplitLayout` says


class SplitLayout(NamedTuple):
    """A weight gradient's partial sums: so many splits of `size` elements, with these steps."""

    splits: int
    size: int
    group_step: int
    tap_step: int
    filter_step: int = 0  # none is needed if a group has one filter
    channel_step: int = 0


class SplitResult(NamedTuple):
    """The result of a forward pass or an input gradient. Each split is laid out as it is."""

    size: int
    splits: int
    channel_step: FastDivmod
    channels: FastDivmod


@kernel
def finish_splits(
    partial_sums: Pointer, result: Pointer, then: KernelEpilogue, shape: SplitResult
) -> None:
    """A block finishes `FINISHED_BY_BLOCK` consecutive elements."""
    start, zero = int32(cuda.blockIdx.x * FINISHED_BY_BLOCK), zero_for(result)
    offset, stop = (
        int32(start + cuda.threadIdx.x),
        min(int32(start + FINISHED_BY_BLOCK), shape.size),
    )
    while offset < stop:
        _, channel = fast_divmod(fast_divmod(offset, shape.channel_step)[0], shape.channels)
        value, place = bias_of(then, channel, zero), offset
        while place < int32(shape.splits * shape.size):
            value += like(zero, read(partial_sums, place))
            place = int32(place + shape.size)
        write(result, offset, apply_epilogue(then, offset, value))
        offset = int32(offset + THREADS)


def finish_launch(result: Tensor, splits: int) -> GpuLaunch:
    """Its arrays are the partial sums, the result and a `KernelEpilogue`."""
    size, step, channels = prod(result.shape), result.steps[1], result.shape[1]
    shape = SplitResult(size, splits, FastDivmod.of(step), FastDivmod.of(channels))
    return GpuLaunch(finish_splits, ceil_div(size, FINISHED_BY_BLOCK), THREADS, as_int32((shape,)))


def plan_split_gradient(task: Task, launch: GpuLaunch, parts: SplitLayout) -> Plan:
    """Run a kernel on `GradientArrays`, add up its splits, and unpack the sums as a weight."""
    (form,), groups = task.results, task.problem.groups
    out_channels, channels, taps = with_flat_pixels(task.problem.weight_shape)
    group = PackedAxis.of(groups, parts.group_step)
    filter_ = PackedAxis.of(out_channels // groups, parts.filter_step)
    channel, tap = PackedAxis.of(channels, parts.channel_step), PackedAxis.of(taps, parts.tap_step)
    inner = (tap, channel) if form.channels_last else (channel, tap)
    unpack = PackedCopy((group, filter_, *inner), form.dtype)
    tree = SumTree(parts.splits, parts.size, arrays.sum_dtype(form.dtype))

    def run(runtime: Runtime, given: ConvArrays, extras: Extras) -> None:
        sums = partial_sums = tree.empty_parts(runtime)
        runtime.launch(launch, GradientArrays(given.source, given.factor, partial_sums))
        if parts.splits > 1:
            sums = runtime.empty(parts.size, tree.dtype)
            tree.run(runtime, partial_sums, sums)
        runtime.launch(unpack.launch, sums, given.result)

    sums_bytes = parts.size * tree.dtype.itemsize if parts.splits > 1 else 0
    return Plan(run, tree.workspace_bytes + sums_bytes)
