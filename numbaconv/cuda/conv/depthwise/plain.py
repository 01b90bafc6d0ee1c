"""Depthwise convolution with any window, four channels to a thread.

    for output, four channels:                  # a thread each
        for tap:
            y[output, channels] += x[pixel under the tap, channels] * weight[tap, channels]

    for tap, split, four channels:              # the weight gradient, by split-K: a thread each
        for each output of the split:
            partial_sums[split, tap, channels] += x[pixel under the tap, ...] * dy[output, ...]

Threads follow the source's memory order, so that a warp's loads coalesce.
"""

from functools import cache
from typing import NamedTuple

from numbaconv.core.task import Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda.common import limits
from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod
from numbaconv.cuda.common.intrinsics import read_vec4, write_vec4, zero_for
from numbaconv.cuda.common.vectors import add_products, load_scalars, load_vec4, round_up, splat
from numbaconv.cuda.conv.phases import forward_conv, plan_phases
from numbaconv.cuda.conv.plain_conv import PlainConv, locate_output, result_offset, source_offset
from numbaconv.cuda.conv.results import PlainArrays, load_bias, store_result
from numbaconv.cuda.conv.split_k import GradientArrays, SplitLayout, plan_split_gradient
from numbaconv.cuda.runtime.aliases import KernelFunction
from numbaconv.cuda.runtime.compiler import cuda, device_function, int32, named_kernel, uint32
from numbaconv.cuda.runtime.launch import GpuLaunch, as_int32


class ThreadOrder(NamedTuple):
    """How a thread's number counts through fours of channels, and through other items."""

    fastest: FastDivmod  # how many there are of whichever changes fastest
    channels_fastest: int

    @classmethod
    def of(cls, conv: PlainConv, items: int) -> "ThreadOrder":
        channels_fastest = conv.source.channel == 1
        fastest = conv.padded_filters // 4 if channels_fastest else items
        return cls(FastDivmod.of(fastest), channels_fastest)


@device_function
def own_work(order: ThreadOrder, thread: int) -> tuple[int, int]:
    """A thread's item, and the first of its four channels."""
    slow, fast = fast_divmod(thread, order.fastest)
    return (slow, int32(4 * fast)) if order.channels_fastest else (fast, int32(4 * slow))


def as_one_group(conv: PlainConv) -> PlainConv:
    """Count the groups as the channels of one group, so that four can be accessed together."""
    channels = conv.groups
    stores_vec4 = conv.result.channel == 1 and channels % 4 == 0
    conv = conv._replace(groups=1, channels=channels, filters=channels)
    return conv._replace(padded_filters=round_up(channels), stores_vec4=stores_vec4)


@cache
def forward_kernel(loads_vec4: bool) -> KernelFunction:
    """It serves the input gradient too. The weights are packed as `[tap, channel]`."""
    load = load_vec4 if loads_vec4 else load_scalars

    @named_kernel(f"depthwise_{'vec4' if loads_vec4 else 'scalar'}")
    def depthwise(given: PlainArrays, count: int, conv: PlainConv, order: ThreadOrder) -> None:
        thread, step, zero = cuda.grid(1), conv.source.channel, zero_for(given.weights)
        if thread >= count:
            return
        number, c = own_work(order, thread)
        output, channels = locate_output(conv, number), int32(conv.channels - c)
        sums = load_bias(given.epilogue, conv, 0, c, zero)
        for tap in range(conv.taps):
            offset, is_inside = source_offset(conv, output, tap)
            values = load(given.source, int32(offset + c * step), step, channels, is_inside, zero)
            weights = read_vec4(given.weights, uint32(tap * conv.padded_filters + c))
            sums = add_products(sums, values, weights)
        store_result(given, conv, result_offset(conv, output), 0, c, sums)

    return depthwise


def plan(task: Task, multiprocessors: int) -> Plan:
    def launch_for(conv: PlainConv, splits: int) -> GpuLaunch:
        conv = as_one_group(conv)
        count, order = conv.outputs * conv.padded_filters // 4, ThreadOrder.of(conv, conv.outputs)
        return GpuLaunch.for_each(count, forward_kernel(conv.loads_vec4), *as_int32((conv, order)))

    return plan_phases(task, launch_for, lambda axes: [*axes.taps, axes.group.padded()])


@cache
def weight_gradient_kernel(loads_vec4: bool) -> KernelFunction:
    load = load_vec4 if loads_vec4 else load_scalars

    @named_kernel(f"depthwise_weight_{'vec4' if loads_vec4 else 'scalar'}")
    def weight_gradient(
        given: GradientArrays, count: int, conv: PlainConv, order: ThreadOrder, splits: FastDivmod
    ) -> None:
        """The splits interleave: each takes every so many outputs."""
        thread, zero = cuda.grid(1), zero_for(given.partial_sums)
        if thread >= count:
            return
        item, c = own_work(order, thread)
        tap, split = fast_divmod(item, splits)
        x_step, dy_step = conv.source.channel, conv.result.channel
        sums, number, channels = splat(zero), uint32(split), int32(conv.channels - c)
        while number < uint32(conv.outputs):
            output = locate_output(conv, number)
            offset, is_inside = source_offset(conv, output, tap)
            x = load(given.source, int32(offset + c * x_step), x_step, channels, is_inside, zero)
            offset = int32(result_offset(conv, output) + c * dy_step)
            dy = load(given.dy, offset, dy_step, channels, True, zero)
            sums, number = add_products(sums, x, dy), uint32(number + splits.value)
        offset = (split * conv.taps + tap) * conv.padded_filters + c
        write_vec4(given.partial_sums, uint32(offset), sums)

    return weight_gradient


def plan_weight_gradient(task: Task, multiprocessors: int) -> Plan:
    conv = as_one_group(forward_conv(task))
    size = conv.taps * conv.padded_filters
    splits = limits.thread_splits(conv.outputs, size // 4, multiprocessors)
    splits = max(splits, ceil_div(conv.outputs, limits.LONGEST_SUM))
    constants = conv, ThreadOrder.of(conv, conv.taps * splits), FastDivmod.of(splits)
    function = weight_gradient_kernel(conv.loads_vec4 and conv.stores_vec4)
    launch = GpuLaunch.for_each(splits * size // 4, function, *as_int32(constants))
    parts = SplitLayout(splits, size, group_step=1, tap_step=conv.padded_filters)
    return plan_split_gradient(task, launch, parts)
