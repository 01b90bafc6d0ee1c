"""The pools' kernels: they visit each window of an item, for each strip of channels."""

from collections.abc import Callable
from functools import cache

import numpy as np

from numbaconv.algorithm import Pass
from numbaconv.cpu import simd
from numbaconv.cpu.blocks import take_job
from numbaconv.cpu.epilogue import finish_run
from numbaconv.cpu.pooling.windows import counted, tap_steps, window_within
from numbaconv.cpu.strips.moving import look_ahead, movers, parts_of
from numbaconv.cpu.strips.pool_windows import deliver, search, total
from numbaconv.cpu.threads import parallel


@cache
def forward_kernel(pass_: Pass, is_planar: bool) -> Callable[..., None]:
    (fetch, place, send), is_max = movers(is_planar), pass_ is Pass.MAX

    def pool(
        part: int,
        x: np.ndarray,
        y: np.ndarray,
        indices: np.ndarray,
        scratch: np.ndarray,
        tickets: np.ndarray,
        table: np.ndarray,
        axes: np.ndarray,
        runs: np.ndarray,
    ) -> None:
        simd.keep_small()
        sizes, buffers, steps = table[0], scratch[part], tap_steps(axes)
        depth, height, width = axes[1], axes[2], axes[3]
        zero, strip = simd.double_width(buffers), 2 * simd.lanes_of(buffers)
        while True:
            item = take_job(tickets, part, sizes.items)
            if item < 0:
                return
            run = runs[item % len(runs)]
            inputs, outputs = parts_of(sizes, run, item // len(runs))
            channels, pitch = inputs[4:]
            fetch(x, buffers[0], inputs)
            cells, origin = place(x, buffers[0], inputs), run.first_input * pitch
            values, winners = place(y, buffers[1], outputs), place(indices, buffers[2], outputs)
            visited = 0
            for layer in range(run.layer, run.layer_stop):
                front, layers = window_within(depth, layer, 0, depth.length)
                for row in range(run.row, run.row_stop):
                    top, rows = window_within(height, row, 0, height.length)
                    line, lines = (
                        (front * height.length + top) * width.length,
                        counted(depth, layer) * counted(height, row),
                    )
                    for column in range(run.column, run.column_stop):
                        if not is_planar:
                            look_ahead(x, inputs, visited, 1, sizes.input_pace)
                            look_ahead(y, outputs, visited, 1, pitch)
                        left, columns = window_within(width, column, 0, width.length)
                        window = line + left, (layers, rows, columns), steps
                        scale = 1 / (sizes.divisor or lines * counted(width, column))
                        for channel in range(0, channels, strip):
                            count, shift = min(strip, channels - channel), channel - origin
                            if is_max:
                                value, winner = search(zero, cells, pitch, shift, window, count)
                                if len(indices):
                                    simd.store(winner, winners, visited * pitch + channel, count)
                            else:
                                value = total(zero, cells, pitch, shift, window, count) * scale
                            simd.store(value, values, visited * pitch + channel, count)
                        visited += 1
            send(y, buffers[1], outputs)
            send(indices, buffers[2], outputs)

    return parallel(pool, f"{pass_.name.lower()}_{'planes' if is_planar else 'vectors'}")


@cache
def backward_kernel(pass_: Pass, is_planar: bool) -> Callable[..., None]:
    fetch, place, send = movers(is_planar)
    is_average, searches = pass_ is Pass.AVERAGE_INPUT, pass_ is Pass.MAX_INPUT

    def unpool(
        part: int,
        dy: np.ndarray,
        guide: np.ndarray,
        dx: np.ndarray,
        addend: np.ndarray,
        gate: np.ndarray,
        rectifies: bool,
        arrivals: np.ndarray,
        scratch: np.ndarray,
        tickets: np.ndarray,
        table: np.ndarray,
        axes: np.ndarray,
        runs: np.ndarray,
    ) -> None:
        """Visit the outputs whose windows reach a run of `dx`. `guide` is `x`, or the indices."""
        simd.keep_small()
        sizes, buffers, steps = table[0], scratch[part], tap_steps(axes)
        depth, height, width = axes[1], axes[2], axes[3]
        zero, strip = simd.double_width(buffers), 2 * simd.lanes_of(buffers)
        while True:
            item = take_job(tickets, part, sizes.items)
            if item < 0:
                return
            run = runs[item % len(runs)]
            inputs, outputs = parts_of(sizes, run, item // len(runs))
            image, _, _, _, channels, pitch = inputs
            own = image, sizes.inputs, run.first_own, run.last_own, channels, pitch
            fetch(dy, buffers[0], outputs)
            gradients, sums = place(dy, buffers[0], outputs), place(dx, buffers[1], own)
            if not is_average:
                fetch(guide, buffers[2], inputs if searches else outputs)
                guides = place(guide, buffers[2], inputs if searches else outputs)
            visited = 0
            size, found = (run.last_own - run.first_own) * pitch, zero
            for index in range(0, size if sizes.adds else 0, strip):
                simd.store(zero, sums, index, min(strip, size - index))

            for layer in range(run.layer, run.layer_stop):
                front, layers = window_within(depth, layer, 0, depth.length)
                own_front, own_layers = window_within(
                    depth, layer, run.own_layer, run.own_layer_stop
                )
                for row in range(run.row, run.row_stop):
                    top, rows = window_within(height, row, 0, height.length)
                    own_top, own_rows = window_within(height, row, run.own_row, run.own_row_stop)
                    line, own_line = (
                        (front * height.length + top) * width.length,
                        (own_front * height.length + own_top) * width.length,
                    )
                    lines = counted(depth, layer) * counted(height, row)
                    first = (layer * height.outputs + row) * width.outputs - run.first_output
                    for column in range(run.column, run.column_stop):
                        if not is_planar:
                            look_ahead(dy, outputs, visited, 1, pitch)
                            look_ahead(dx, own, visited, 1, sizes.input_pace)
                            if searches:
                                look_ahead(guide, inputs, visited, 1, sizes.input_pace)
                            elif not is_average:
                                look_ahead(guide, outputs, visited, 1, pitch)
                        visited += 1
                        left, columns = window_within(width, column, 0, width.length)
                        window = line + left, (layers, rows, columns), steps
                        left, columns = window_within(
                            width, column, run.own_column, run.own_column_stop
                        )
                        own_window = own_line + left, (own_layers, own_rows, columns), steps
                        scale = 1 / (sizes.divisor or lines * counted(width, column))
                        for channel in range(0, channels, strip):
                            count, slot = (
                                min(strip, channels - channel),
                                (first + column) * pitch + channel,
                            )
                            shares, winner = simd.load(zero, gradients, slot, count), zero
                            if is_average:
                                shares = shares * scale
                            elif searches:
                                shift = channel - run.first_input * pitch
                                _, winner = search(zero, guides, pitch, shift, window, count)
                            else:
                                winner = simd.load(zero, guides, slot, count)
                            shift = channel - run.first_own * pitch
                            hits = deliver(
                                shares,
                                winner,
                                sums,
                                pitch,
                                shift,
                                own_window,
                                count,
                                is_average,
                                sizes.adds,
                            )
                            found += simd.first_lanes(hits, count)
            if not (is_average or searches):
                simd.add_to(found, arrivals[part], 0, strip)

            finish_run(
                sums[:size],
                (addend, gate, rectifies),
                (image * sizes.inputs + run.first_own) * pitch,
            )
            send(dx, buffers[1], own)

    return parallel(unpool, f"{pass_.name.lower()}_{'planes' if is_planar else 'vectors'}")
