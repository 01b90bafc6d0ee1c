"""Depthwise kernels. A tile is a few neighbours along the width, for one vector of channels.

Each is compiled for the width's taps, stride and dilation, which fix the products of a tile.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.blocks import take_job
from numbaconv.cpu.epilogue import finish_run
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.strips.moving import look_ahead, movers, parts_of
from numbaconv.cpu.threads import parallel
from numbaconv.window import ceil_div

TILE = 8  # enough results that no multiply-add waits for the one before


@compiled(forceinline=True)
def met_by(axis: Any, position: int, tap: int, is_backward: bool) -> int:
    """The input cell that an output's tap meets or, backward, the reverse; -1 if there is none."""
    if not is_backward:
        cell = position * axis.stride + tap * axis.dilation - axis.before
        return cell if cell < axis.length else -1
    distance = position + axis.before - tap * axis.dilation
    output = distance // axis.stride if axis.stride > 1 else distance
    return output if output * axis.stride == distance and output < axis.outputs else -1


@compiled
def list_lines(
    sizes: Any, axes: np.ndarray, layer: int, row: int, is_backward: bool, lines: np.ndarray
) -> int:
    """List the lines that a line of results meets: their first cells, and their rows of taps."""
    simd.keep_small()
    depth, height, width, count = axes[1], axes[2], axes[3], 0
    rows, columns = (
        (height.outputs, width.outputs) if is_backward else (height.length, width.length)
    )
    for layer_tap in range(sizes.layer_taps):
        plane = met_by(depth, layer, layer_tap, is_backward)
        for row_tap in range(sizes.row_taps if plane >= 0 else 0):
            line = met_by(height, row, row_tap, is_backward)
            if line >= 0:
                lines[count, 0] = (plane * rows + line) * columns
                lines[count, 1] = layer_tap * sizes.row_taps + row_tap
                count += 1
    return count


def _products(taps: int, stride: int, dilation: int) -> list[tuple[int, int, int]]:
    return [(out, out * stride + tap * dilation, tap) for out in range(TILE) for tap in range(taps)]


@cache
def correlating(
    taps: int, stride: int, dilation: int, is_backward: bool, is_planar: bool
) -> Callable[..., None]:
    tile, pattern = TILE, _products(taps, stride, dilation)
    margin, alignment = taps // 2 * dilation, stride if is_backward else 1
    if is_backward:  # a tile starts at a cell that some output's first tap meets
        tile = stride * ceil_div(TILE, stride)
        distances = (
            (cell, cell - tap * dilation, tap) for cell in range(tile) for tap in range(taps)
        )
        pattern = [(cell, far // stride, tap) for cell, far, tap in distances if far % stride == 0]
    (repeat, add_filtered, _), (fetch, place, send) = (
        simd.sliding(pattern, tile, ceil_div(margin, alignment)),
        movers(is_planar),
    )

    @compiled
    def filter_line(
        source: np.ndarray,
        reach: tuple[int, int, int],
        lines: np.ndarray,
        packed: np.ndarray,
        sizes: Any,
        target: np.ndarray,
        own: tuple[int, int, int],
        before: int,
        channels: int,
        streams: tuple,
    ) -> None:
        """`reach` and `own` are a line's origin and its columns: in the source, and in the target."""
        simd.keep_small()
        lanes, pitch, weight_pitch = simd.lanes_of(packed), sizes.pitch, sizes.weight_pitch
        first = own[1] - (own[1] + before) % alignment
        last = max(own[2] - tile + (tile - own[2] - before) % alignment, first)
        for nominal in range(first, own[2], tile):
            column = min(nominal, last)  # a whole tile is quicker, even if it repeats some results
            cell = (column + before) // stride if is_backward else column * stride - before
            if not is_planar:
                look_ahead(
                    streams[0],
                    streams[1],
                    own[0] + nominal,
                    tile,
                    sizes.output_pace if is_backward else sizes.input_pace,
                )
                look_ahead(streams[2], streams[3], own[0] + nominal, tile, pitch)
            for channel in range(0, channels, lanes):
                count = min(lanes, channels - channel)
                sums = repeat(simd.load(packed, packed, sizes.bias + channel, lanes))
                for number in range(len(lines)):
                    start = (reach[0] + lines[number, 0] + cell) * pitch + channel
                    line = start, pitch, reach[1] - cell, reach[2] - cell, count
                    weights = (
                        lines[number, 1] * taps * weight_pitch + channel,
                        weight_pitch,
                        0,
                        0,
                        0,
                    )
                    sums = add_filtered(sums, source, line, packed, weights)
                start = (own[0] + column) * pitch + channel
                simd.store_line(
                    sums, target, (start, pitch, own[1] - column, own[2] - column, count)
                )

    def depthwise(
        part: int,
        source: np.ndarray,
        target: np.ndarray,
        packed: np.ndarray,
        addend: np.ndarray,
        gate: np.ndarray,
        rectifies: bool,
        scratch_lines: np.ndarray,
        scratch: np.ndarray,
        tickets: np.ndarray,
        table: np.ndarray,
        axes: np.ndarray,
        runs: np.ndarray,
    ) -> None:
        """`packed` has a row of channels for each tap, then one for the bias."""
        simd.keep_small()
        sizes, buffers, lines, width = table[0], scratch[part], scratch_lines[part], axes[3]
        while True:
            item = take_job(tickets, part, sizes.items)
            if item < 0:
                return
            run = runs[item % len(runs)]
            inputs, outputs = parts_of(sizes, run, item // len(runs))
            image, _, _, _, channels, pitch = inputs
            if is_backward:
                needed, reach = outputs, (-run.first_output, run.column, run.column_stop)
                cells, columns = sizes.inputs, width.length
            else:
                needed, reach = inputs, (-run.first_input, run.input_column, run.input_column_stop)
                cells, columns = sizes.outputs, width.outputs
            owned = image, cells, run.first_own, run.last_own, channels, pitch
            fetch(source, buffers[0], needed)
            values, results = place(source, buffers[0], needed), place(target, buffers[1], owned)
            weights, origin = packed[image * pitch % sizes.channels :], -run.own_column
            for layer in range(run.own_layer, run.own_layer_stop):
                for row in range(run.own_row, run.own_row_stop):
                    met = lines[: list_lines(sizes, axes, layer, row, is_backward, lines)]
                    own = origin, run.own_column, run.own_column_stop
                    filter_line(
                        values,
                        reach,
                        met,
                        weights,
                        sizes,
                        results,
                        own,
                        width.before,
                        channels,
                        (source, needed, target, owned),
                    )
                    origin += columns
            start, size = (
                (image * cells + run.first_own) * pitch,
                (run.last_own - run.first_own) * pitch,
            )
            finish_run(results[:size], (addend, gate, rectifies), start)
            send(target, buffers[1], owned)

    kind = f"{'backward' if is_backward else 'forward'}_{'planes' if is_planar else 'vectors'}"
    return parallel(depthwise, f"depthwise_k{taps}s{stride}d{dilation}_{kind}")


@cache
def summing(taps: int, stride: int, dilation: int, is_planar: bool) -> Callable[..., None]:
    *_, add_tap_sums = simd.sliding(_products(taps, stride, dilation), TILE, taps // 2 * dilation)
    fetch, place, _ = movers(is_planar)

    @compiled
    def add_line(
        x: np.ndarray,
        dy: np.ndarray,
        run: Any,
        lines: np.ndarray,
        sizes: Any,
        sums: np.ndarray,
        before: int,
        channels: int,
        streams: tuple,
    ) -> None:
        """`dy` starts at the line's first output."""
        simd.keep_small()
        lanes, pitch, weight_pitch = simd.lanes_of(sums), sizes.pitch, sizes.weight_pitch
        for nominal in range(run.column, run.column_stop, TILE):
            column = max(min(nominal, run.column_stop - TILE), run.column)
            cell = column * stride - before
            if not is_planar:
                look_ahead(
                    streams[0],
                    streams[1],
                    streams[4] + nominal - run.column,
                    TILE,
                    sizes.input_pace,
                )
                look_ahead(streams[2], streams[3], streams[4] + nominal - run.column, TILE, pitch)
            for channel in range(0, channels, lanes):
                count, start = (
                    min(lanes, channels - channel),
                    (column - run.column) * pitch + channel,
                )
                outputs = start, pitch, nominal - column, run.column_stop - column, count
                for number in range(len(lines)):
                    start = (lines[number, 0] - run.first_input + cell) * pitch + channel
                    line = (
                        start,
                        pitch,
                        run.input_column - cell,
                        run.input_column_stop - cell,
                        count,
                    )
                    row = lines[number, 1] * taps * weight_pitch + channel, weight_pitch, 0, 0, 0
                    add_tap_sums(sums, row, x, line, dy, outputs)

    def depthwise_weights(
        part: int,
        x: np.ndarray,
        dy: np.ndarray,
        totals: np.ndarray,
        scratch_sums: np.ndarray,
        scratch_lines: np.ndarray,
        scratch: np.ndarray,
        tickets: np.ndarray,
        table: np.ndarray,
        axes: np.ndarray,
        runs: np.ndarray,
    ) -> None:
        """Each part has a fixed share of the items. An item's sums then join its float64 totals."""
        simd.keep_small()
        sizes, buffers, lines, sums = (
            table[0],
            scratch[part],
            scratch_lines[part],
            scratch_sums[part],
        )
        parts, lanes = len(totals), simd.lanes_of(sums)
        for item in range(sizes.items * part // parts, sizes.items * (part + 1) // parts):
            run = runs[item % len(runs)]
            inputs, outputs = parts_of(sizes, run, item // len(runs))
            image, _, _, _, channels, pitch = inputs
            fetch(x, buffers[0], inputs)
            fetch(dy, buffers[1], outputs)
            values, gradients = place(x, buffers[0], inputs), place(dy, buffers[1], outputs)
            for layer in range(run.layer, run.layer_stop):
                for row in range(run.row, run.row_stop):
                    met = lines[: list_lines(sizes, axes, layer, row, False, lines)]
                    add_line(
                        values,
                        gradients,
                        run,
                        met,
                        sizes,
                        sums,
                        axes[3].before,
                        channels,
                        (
                            x,
                            inputs,
                            dy,
                            outputs,
                            (layer * axes[2].outputs + row) * axes[3].outputs
                            + run.column
                            - run.first_output,
                        ),
                    )
                    gradients = gradients[axes[3].outputs * pitch :]
            own_totals = totals[part][image * pitch % sizes.channels :]
            for start in range(0, sizes.bias, sizes.weight_pitch):
                for index in range(start, start + channels, lanes):
                    simd.add_to(simd.load(sums, sums, index, lanes), own_totals, index, lanes)
                    simd.store(simd.splat(sums, 0), sums, index, lanes)

    kind = "planes" if is_planar else "vectors"
    return parallel(depthwise_weights, f"depthwise_k{taps}s{stride}d{dilation}_weights_{kind}")
