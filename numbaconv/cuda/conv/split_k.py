"""Split-K: share out the terms of long sums, when there are too few results to fill the GPU.

    for split:                          # side by side, in one launch
        partial_sums[split] = the sum over that split's terms
    result = partial_sums[0] + partial_sums[1] + ...     # a second launch, in a fixed order

This file has the second step. A weight gradient is nearly always split: it has few results, and
each sums over every output of every image.
"""

from typing import NamedTuple

from numbaconv.core import arrays
from numbaconv.core.task import Extras, Plan, Task
from numbaconv.cuda.common.epilogue import KernelEpilogue, apply_epilogue, bias_of
from numbaconv.cuda.common.intrinsics import index_at, like, read, write
from numbaconv.cuda.common.layout import Tensor, with_flat_pixels
from numbaconv.cuda.common.reduction import SumTree
from numbaconv.cuda.conv.operands import ConvArrays
from numbaconv.cuda.conv.packing import PackedAxis, PackedCopy
from numbaconv.cuda.runtime.aliases import Pointer
from numbaconv.cuda.runtime.compiler import cuda, kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, Runtime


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


@kernel
def finish_splits(
    partial_sums: Pointer, result: Tensor, then: KernelEpilogue, count: int, splits: int
) -> None:
    """The end of a forward pass or an input gradient. Each split is laid out as the result is."""
    offset, zero = cuda.grid(1), result.zero
    if offset < count:
        value = bias_of(then, index_at(result, offset)[1], zero)
        for split in range(splits):
            value += like(zero, read(partial_sums, split * count + offset))
        write(result.data, offset, apply_epilogue(then, offset, value))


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
