"""The pools' kernels: they visit each window of an item, for each strip of channels."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from numbaconv.core.task import Pass
from numbaconv.cpu import simd
from numbaconv.cpu.blocks import take_job
from numbaconv.cpu.epilogue import finish_run
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.strips.moving import Image, image_of, index_of, look_ahead, movers
from numbaconv.cpu.strips.pool_windows import (
    deliver,
    divisor_of,
    line_of_windows,
    search,
    total,
    window_of,
)
from numbaconv.cpu.strips.runs import INPUTS, OUTPUTS, OWN
from numbaconv.cpu.threads import parallel


def _name(pass_: Pass, is_planar: bool) -> str:
    return f"{pass_.name.lower()}_{'planes' if is_planar else 'vectors'}"


@cache
def forward_kernel(pass_: Pass, is_planar: bool) -> Callable[..., None]:
    (place, fetch, send), is_max = movers(is_planar), pass_ is Pass.MAX

    def pool(
        part: int,
        x: np.ndarray,
        y: np.ndarray,
        indices: np.ndarray,
        scratch: np.ndarray,
        tickets: np.ndarray,
        table: np.ndarray,
        axes: np.ndarray,
        boxes: np.ndarray,
    ) -> None:
        simd.keep_small()
        sizes, buffers, pitch = table[0], scratch[part], table[0].pitch
        zero, strip = simd.double_width(buffers), 2 * simd.lanes_of(buffers)
        while True:
            item = take_job(tickets, part, sizes.items)
            if item < 0:
                return
            image, own_boxes = image_of(sizes, item // len(boxes)), boxes[item % len(boxes)]
            inputs, outputs = own_boxes[INPUTS], own_boxes[OUTPUTS]
            fetch(x, buffers[0], image, inputs)
            cells, origin = place(x, buffers[0], image, inputs), inputs.first * pitch
            values = place(y, buffers[1], image, outputs)
            winners = place(indices, buffers[2], image, outputs)
            visited = 0
            for layer in range(outputs.layer, outputs.layer_stop):
                for row in range(outputs.row, outputs.row_stop):
                    line = line_of_windows(axes, inputs, layer, row)
                    for column in range(outputs.column, outputs.column_stop):
                        if not is_planar and inputs.pace:
                            look_ahead(x, image, inputs, visited, 1, 0, pitch)
                            look_ahead(y, image, outputs, visited, 1, 0, pitch)
                        window = window_of(line, axes, inputs, column)
                        divisor = divisor_of(sizes, axes, layer, row, column)
                        for channel in range(0, image.channels, strip):
                            count = min(strip, image.channels - channel)
                            shift, slot = channel - origin, visited * pitch + channel
                            if is_max:
                                value, winner = search(zero, cells, pitch, shift, window, count)
                                if len(indices):
                                    simd.store(winner, winners, slot, count)
                            else:
                                value = total(zero, cells, pitch, shift, window, count) / divisor
                            simd.store(value, values, slot, count)
                        visited += 1
            send(y, buffers[1], image, outputs)
            send(indices, buffers[2], image, outputs)

    return parallel(pool, _name(pass_, is_planar))


@cache
def backward_kernel(pass_: Pass, is_planar: bool) -> Callable[..., None]:
    place, fetch, send = movers(is_planar)
    is_average, searches = pass_ is Pass.AVERAGE_INPUT, pass_ is Pass.MAX_INPUT

    @compiled
    def deliver_line(
        runs: tuple,
        sizes: Any,
        axes: np.ndarray,
        boxes: np.ndarray,
        image: Image,
        layer: int,
        row: int,
        arrays: tuple,
    ) -> Any:
        """Deliver the gradients of one line of outputs. Count those that found their winner."""
        simd.keep_small()
        (gradients, guides, sums), pitch = runs, image.pitch
        inputs, outputs, own = boxes[INPUTS], boxes[OUTPUTS], boxes[OWN]
        found = zero = simd.double_width(sums)
        strip = 2 * simd.lanes_of(sums)
        line, own_line = (
            line_of_windows(axes, inputs, layer, row),
            line_of_windows(axes, own, layer, row),
        )
        first = (layer * axes[2].outputs + row) * axes[3].outputs - outputs.first
        for column in range(outputs.column, outputs.column_stop):
            if not is_planar and inputs.pace:
                look_ahead(arrays[0], image, outputs, first + column, 1, 0, pitch)
                look_ahead(arrays[2], image, own, first + column, 1, 0, pitch)
                if not is_average:
                    look_ahead(
                        arrays[1],
                        image,
                        inputs if searches else outputs,
                        first + column,
                        1,
                        0,
                        pitch,
                    )
            window, own_window = (
                window_of(line, axes, inputs, column),
                window_of(own_line, axes, own, column),
            )
            divisor = divisor_of(sizes, axes, layer, row, column)
            for channel in range(0, image.channels, strip):
                count, slot = (
                    min(strip, image.channels - channel),
                    (first + column) * pitch + channel,
                )
                shares, winner = simd.load(zero, gradients, slot, count), zero
                if is_average:
                    shares = shares / divisor
                elif searches:
                    shift = channel - inputs.first * pitch
                    _, winner = search(zero, guides, pitch, shift, window, count)
                else:
                    winner = simd.load(zero, guides, slot, count)
                gradient, shift = (
                    (shares, winner, is_average, sizes.adds),
                    channel - own.first * pitch,
                )
                if count == strip:  # a load must wait longer for a masked store to the same place
                    found += deliver(gradient, sums, pitch, shift, own_window, strip)
                else:
                    found += deliver(gradient, sums, pitch, shift, own_window, count)
        return found

    def unpool(
        part: int,
        dy: np.ndarray,
        guide: np.ndarray,
        dx: np.ndarray,
        addend: np.ndarray,
        gate: np.ndarray,
        relu: bool,
        arrivals: np.ndarray,
        scratch: np.ndarray,
        tickets: np.ndarray,
        table: np.ndarray,
        axes: np.ndarray,
        boxes: np.ndarray,
    ) -> None:
        """Visit the outputs whose windows reach a run of `dx`. `guide` is `x`, or the indices."""
        simd.keep_small()
        sizes, buffers, lanes = table[0], scratch[part], simd.lanes_of(scratch)
        while True:
            item = take_job(tickets, part, sizes.items)
            if item < 0:
                return
            image, own_boxes = image_of(sizes, item // len(boxes)), boxes[item % len(boxes)]
            outputs, own = own_boxes[OUTPUTS], own_boxes[OWN]
            guiding = own_boxes[INPUTS if searches else OUTPUTS]
            fetch(dy, buffers[0], image, outputs)
            if not is_average:
                fetch(guide, buffers[1], image, guiding)
            sums = place(dx, buffers[2], image, own)[: (own.last - own.first) * image.pitch]
            for index in range(0, len(sums) if sizes.adds else 0, lanes):
                simd.clear_vector(sums, index, min(lanes, len(sums) - index))
            runs = (
                place(dy, buffers[0], image, outputs),
                place(guide, buffers[1], image, guiding),
                sums,
            )
            for layer in range(outputs.layer, outputs.layer_stop):
                for row in range(outputs.row, outputs.row_stop):
                    found = deliver_line(
                        runs, sizes, axes, own_boxes, image, layer, row, (dy, guide, dx)
                    )
                    simd.add_to(found, arrivals[part], 0, 2 * lanes)
            finish_run(sums, (addend, gate, relu), index_of(image, own, own.first))
            send(dx, buffers[2], image, own)

    return parallel(unpool, _name(pass_, is_planar))


@parallel
def global_average(part: int, x: np.ndarray, y: np.ndarray, parts: int) -> None:
    """A global average of whole planes, whose cells are already side by side."""
    simd.keep_small()
    lanes, cells = simd.lanes_of(y), len(x) // len(y)
    whole = (cells - 1) // lanes * lanes
    for plane in range(len(y) * part // parts, len(y) * (part + 1) // parts):
        sums = simd.load(y, x, plane * cells + whole, cells - whole)
        for cell in range(plane * cells, plane * cells + whole, lanes):
            sums += simd.load(y, x, cell, lanes)
        simd.write(y, plane, simd.sum_of(sums) / cells)
