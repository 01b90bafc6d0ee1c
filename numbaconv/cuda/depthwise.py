"""Convolutions in which each channel has a filter of its own.

With no sum over channels there is no matrix product, and memory is the limit. A thread takes four
channels, and threads follow the source's memory order, so that a warp's loads coalesce.
"""

from functools import cache
from typing import Any, NamedTuple

from numbaconv.core.task import Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda import limits
from numbaconv.cuda.intrinsics import read_quad, write_quad, zero_for
from numbaconv.cuda.launch import Launch, as_int32, named
from numbaconv.cuda.quads import (
    Divisor,
    add_products,
    divide,
    four,
    int32,
    load_apart,
    load_together,
    uint32,
)
from numbaconv.cuda.slices import forward_sweep, sum_and_unpack
from numbaconv.cuda.sweeps import (
    Sweep,
    bias_quad,
    locate_output,
    source_offset,
    store_output,
    target_offset,
    whole_quads,
)
from numbaconv.cuda.toolchain import cuda, device_function, kernel


class Order(NamedTuple):
    """How a thread's number counts through quads of channels, and through other items."""

    fastest: Divisor
    quads_first: int

    @classmethod
    def of(cls, sweep: Sweep, items: int) -> "Order":
        quads_first = sweep.source.channel_step == 1
        return cls(Divisor.of(sweep.padded_columns // 4 if quads_first else items), quads_first)


@device_function
def own_work(order: Order, index: int) -> tuple[int, int]:
    """A thread's item, and the first of its four channels."""
    slow, fast = divide(index, order.fastest)
    return (slow, int32(4 * fast)) if order.quads_first else (fast, int32(4 * slow))


def as_one_group(sweep: Sweep) -> Sweep:
    channels = sweep.groups
    stores_quads = sweep.target.channel_step == 1 and channels % 4 == 0
    sweep = sweep._replace(groups=1, channels=channels, columns=channels)
    return sweep._replace(padded_columns=whole_quads(channels), stores_quads=stores_quads)


@cache
def correlation_kernel(loads_quads: bool) -> Any:
    load = load_together if loads_quads else load_apart

    @kernel
    @named(f"depthwise_{'quads' if loads_quads else 'singles'}")
    def correlate(
        source: Any,
        packed: Any,
        bias: Any,
        target: tuple,
        count: int,
        sweep: Sweep,
        order: Order,
        taps: int,
    ) -> None:
        index = cuda.grid(1)
        if index >= count:
            return
        output, channel = own_work(order, index)
        place, step, zero = (
            locate_output(sweep, output),
            sweep.source.channel_step,
            zero_for(packed),
        )
        sums, channels = bias_quad(bias, sweep, 0, channel, zero), int32(sweep.channels - channel)
        for tap in range(taps):
            offset, is_inside = source_offset(sweep, place, tap)
            values = load(source, int32(offset + channel * step), step, channels, is_inside, zero)
            sums = add_products(
                sums, values, read_quad(packed, uint32(tap * sweep.padded_columns + channel))
            )
        store_output(target, sweep, target_offset(sweep, place), 0, channel, sums)

    return correlate


def launch_for(sweep: Sweep, task: Task, multiprocessors: int) -> Launch:
    sweep = as_one_group(sweep)
    constants = as_int32((sweep, Order.of(sweep, sweep.outputs), sweep.taps))
    count = sweep.outputs * sweep.padded_columns // 4
    return Launch.for_each(count, correlation_kernel(sweep.loads_quads), *constants)


@cache
def weight_gradient_kernel(loads_quads: bool) -> Any:
    load = load_together if loads_quads else load_apart

    @kernel
    @named(f"depthwise_weight_{'quads' if loads_quads else 'singles'}")
    def sum_slices(
        x: Any,
        dy: Any,
        partial_sums: Any,
        count: int,
        sweep: Sweep,
        order: Order,
        slices: Divisor,
        taps: int,
    ) -> None:
        """A thread sums one tap over one slice: every so many outputs."""
        index = cuda.grid(1)
        if index >= count:
            return
        item, channel = own_work(order, index)
        tap, piece = divide(item, slices)
        x_step, dy_step = sweep.source.channel_step, sweep.target.channel_step
        channels, zero = int32(sweep.channels - channel), zero_for(partial_sums)
        sums, output = four(zero), uint32(piece)
        while output < uint32(sweep.outputs):
            place = locate_output(sweep, output)
            offset, is_inside = source_offset(sweep, place, tap)
            values = load(
                x,
                int32(offset + channel * x_step),
                x_step,
                channels,
                is_inside,
                zero,
            )
            factors = load(
                dy,
                int32(target_offset(sweep, place) + channel * dy_step),
                dy_step,
                channels,
                True,
                zero,
            )
            sums, output = add_products(sums, values, factors), uint32(output + slices.value)
        write_quad(
            partial_sums, uint32((piece * taps + tap) * sweep.padded_columns + channel), sums
        )

    return sum_slices


def plan_weight_gradient(task: Task, multiprocessors: int) -> Plan:
    sweep = as_one_group(forward_sweep(task))
    size = sweep.taps * sweep.padded_columns
    slices = limits.thread_slices(sweep.outputs, size // 4, multiprocessors)
    slices = max(slices, ceil_div(sweep.outputs, limits.LONGEST_SUM))
    constants = sweep, Order.of(sweep, sweep.taps * slices), Divisor.of(slices), sweep.taps
    function = weight_gradient_kernel(sweep.loads_quads and sweep.stores_quads)
    launch = Launch.for_each(slices * size // 4, function, *as_int32(constants))
    return sum_and_unpack(task, launch, slices, size, (1, 0, 0, sweep.padded_columns))
