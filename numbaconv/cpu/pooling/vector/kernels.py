"""Pooling kernels, vectorised over the channels.

    for each item, shared out among the threads, and each of its outputs:
        for each two vectors of channels:
            forward:   y = the maximum, or the mean, of the window's pixels
            backward:  add dy to the window's winner, or a share of it to every pixel

Going backward, an item owns a run of `dx` and visits every output whose window reaches it. No two
threads touch one pixel, so nothing is atomic.
"""

from functools import cache
from typing import NamedTuple

from numbaconv.core.task import Pass
from numbaconv.cpu import simd
from numbaconv.cpu.common.channelwise.items import Items, PixelBox
from numbaconv.cpu.common.channelwise.runs import PixelRun, look_ahead, run_functions
from numbaconv.cpu.common.epilogue import FlatEpilogue, finish_in_place
from numbaconv.cpu.pooling.vector.reductions import (
    channels_of,
    deliver,
    load,
    maximum,
    search,
    store,
    total,
)
from numbaconv.cpu.pooling.windows import PoolWindow, line_of_windows, window_of
from numbaconv.cpu.runtime.kernel import (
    Flat,
    Kernel,
    Part,
    compiled,
    inlined,
    parallel,
    share_of,
    take_jobs,
)


class Geometry(NamedTuple):
    items: Items
    divisor: int  # of every average, or 0 for each window's own. A reciprocal would not be exact.
    adds: bool  # whether windows overlap or leave gaps. If not, `dx` is written without being read.


class Buffers(NamedTuple):
    """The runs, transposed. They are empty if channels are innermost."""

    source: Flat  # x or dy
    target: Flat  # y or dx
    indices: Flat  # or x, where the winners are searched for again
    arrivals: Flat  # [lane] in float64: how many gradients have found their winner


@inlined
def line_within(items: Items, box: PixelBox, layer: int, row: int) -> PoolWindow:
    return line_of_windows(
        items.axes, layer, row, (box.layer, box.layer_stop), (box.row, box.row_stop)
    )


def _name(pass_: Pass, is_planar: bool) -> str:
    return f"{pass_.name.lower()}_{'planes' if is_planar else 'vectors'}"


@cache
def forward_kernel(pass_: Pass, is_planar: bool) -> Kernel:
    (open_run, pack, unpack), is_max = run_functions(is_planar), pass_ is Pass.MAX

    def pool(
        part: Part, x: Flat, y: Flat, indices: Flat, geometry: Geometry, buffers: Buffers
    ) -> None:
        """`indices` is empty, unless they are wanted."""
        simd.keep_small()
        items, pitch, width = geometry.items, geometry.items.own.pitch, geometry.items.axes[2]
        divisor = float(geometry.divisor)
        zero, lanes = simd.double_width(buffers.source), 2 * simd.lanes_of(buffers.source)
        for item in take_jobs(part, items.total):
            source = open_run(x, buffers.source, items, items.inputs, item)
            values = open_run(y, buffers.target, items, items.outputs, item)
            winners = open_run(indices, buffers.indices, items, items.outputs, item)
            pack(source)
            inputs, outputs, output = source.box, values.box, values.box.first
            for layer in range(outputs.layer, outputs.layer_stop):
                for row in range(outputs.row, outputs.row_stop):
                    line = line_within(items, inputs, layer, row)
                    for column in range(outputs.column, outputs.column_stop):
                        if not is_planar and inputs.prefetch_rate:
                            look_ahead(source, (output - outputs.first) * pitch, pitch)
                            look_ahead(values, (output - outputs.first) * pitch, pitch)
                        window = window_of(line, width, column, (inputs.column, inputs.column_stop))
                        for channel in range(0, source.channels, lanes):
                            size = min(lanes, source.channels - channel)
                            own = channels_of(source, channel, size)
                            if not is_max:
                                value = total(zero, own, window) / (divisor or window.counted)
                            elif len(indices):
                                value, winner = search(zero, own, window)
                                store(winner, channels_of(winners, channel, size), output)
                            else:
                                value = maximum(zero, own, window)
                            store(value, channels_of(values, channel, size), output)
                        output += 1
            unpack(values)
            unpack(winners)

    return parallel(pool, _name(pass_, is_planar))


@cache
def backward_kernel(pass_: Pass, is_planar: bool) -> Kernel:
    open_run, pack, unpack = run_functions(is_planar)
    is_average, searches = pass_ is Pass.AVERAGE_INPUT, pass_ is Pass.MAX_INPUT

    @compiled
    def deliver_line(
        geometry: Geometry, dy: PixelRun, guide: PixelRun, dx: PixelRun, layer: int, row: int
    ) -> simd.Vector:
        """Deliver the gradients of one line of outputs. Count those that found their winner."""
        simd.keep_small()
        items, outputs, searched, own, pitch = geometry.items, dy.box, guide.box, dx.box, dx.pitch
        found = zero = simd.double_width(dx.values)
        divisor = float(geometry.divisor)
        lanes, width, adds = 2 * simd.lanes_of(dx.values), items.axes[2], geometry.adds
        line = line_within(items, searched, layer, row)
        own_line = line_within(items, own, layer, row)
        for column in range(outputs.column, outputs.column_stop):
            output = (layer * items.axes[1].outputs + row) * width.outputs + column
            if not is_planar and own.prefetch_rate:
                look_ahead(dy, (output - outputs.first) * pitch, pitch)
                look_ahead(dx, (output - outputs.first) * pitch, pitch)
                if not is_average:
                    look_ahead(guide, (output - outputs.first) * pitch, pitch)
            window = window_of(line, width, column, (searched.column, searched.column_stop))
            own_window = window_of(own_line, width, column, (own.column, own.column_stop))
            for channel in range(0, dx.channels, lanes):
                size = min(lanes, dx.channels - channel)
                shares, winner = load(zero, channels_of(dy, channel, size), output), zero
                if is_average:
                    shares = shares / (divisor or own_window.counted)
                elif searches:
                    _, winner = search(zero, channels_of(guide, channel, size), window)
                else:
                    winner = load(zero, channels_of(guide, channel, size), output)
                gradient = shares, winner, is_average, adds
                if size == lanes:  # a load must wait longer for a masked store to the same place
                    found += deliver(*gradient, channels_of(dx, channel, lanes), own_window)
                else:
                    found += deliver(*gradient, channels_of(dx, channel, size), own_window)
        return found

    def unpool(
        part: Part,
        dy: Flat,
        guide: Flat,
        dx: Flat,
        epilogue: FlatEpilogue,
        geometry: Geometry,
        buffers: Buffers,
    ) -> None:
        """`guide` tells a maximum's winners: it is `x`, or the indices. An average ignores it."""
        simd.keep_small()
        items, lanes = geometry.items, simd.lanes_of(buffers.target)
        for item in take_jobs(part, items.total):
            gradients = open_run(dy, buffers.source, items, items.outputs, item)
            guides = open_run(
                guide, buffers.indices, items, items.inputs if searches else items.outputs, item
            )
            sums, outputs = open_run(dx, buffers.target, items, items.own, item), gradients.box
            pack(gradients)
            if not is_average:
                pack(guides)
            for index in range(0, len(sums.values) if geometry.adds else 0, lanes):
                simd.clear_vector(sums.values, index, min(lanes, len(sums.values) - index))
            for layer in range(outputs.layer, outputs.layer_stop):
                for row in range(outputs.row, outputs.row_stop):
                    found = deliver_line(geometry, gradients, guides, sums, layer, row)
                    simd.add_to(found, buffers.arrivals, 0, 2 * lanes)
            finish_in_place(sums.values, epilogue, sums.block_start + sums.box.first * sums.pitch)
            unpack(sums)

    return parallel(unpool, _name(pass_, is_planar))


@parallel
def global_average(part: Part, x: Flat, y: Flat, pixels: int, _: tuple) -> None:
    """The mean of each whole plane, whose pixels are already side by side."""
    simd.keep_small()
    lanes = simd.lanes_of(y)
    whole = (pixels - 1) // lanes * lanes
    for plane in range(*share_of(part, len(y))):
        sums = simd.load(y, x, plane * pixels + whole, pixels - whole)
        for pixel in range(plane * pixels, plane * pixels + whole, lanes):
            sums += simd.load(y, x, pixel, lanes)
        simd.write(y, plane, simd.sum_of(sums) / pixels)
