"""Depthwise kernels. A tile is a few neighbours along the width, for one vector of channels.

Each is compiled for the width's taps, stride and dilation, which fix the products of a tile.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from numbaconv.core.window import ceil_div
from numbaconv.cpu import simd
from numbaconv.cpu.blocks import take_job
from numbaconv.cpu.epilogue import finish_run
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.strips.moving import Image, image_of, index_of, look_ahead, movers
from numbaconv.cpu.strips.runs import INPUTS, OUTPUTS, OWN
from numbaconv.cpu.threads import parallel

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


@compiled(forceinline=True)
def line_from(image: Image, box: Any, origin: int, column: int, channel: int, count: int) -> tuple:
    """A line as `simd.sliding` takes it, from a column on. `origin` is the cell of column 0."""
    start = (origin + column - box.first) * image.pitch + channel
    return start, image.pitch, box.column - column, box.column_stop - column, count


@cache
def correlating(
    taps: int, stride: int, dilation: int, is_backward: bool, is_planar: bool
) -> Callable[..., None]:
    tile, alignment, pattern = TILE, 1, _products(taps, stride, dilation)
    if is_backward:  # a tile starts at a cell that some output's first tap meets
        tile, alignment = stride * ceil_div(TILE, stride), stride
        distances = (
            (cell, cell - tap * dilation, tap) for cell in range(tile) for tap in range(taps)
        )
        pattern = [(cell, far // stride, tap) for cell, far, tap in distances if far % stride == 0]
    repeat, add_filtered, _ = simd.sliding(pattern, tile, ceil_div(taps // 2 * dilation, alignment))
    (place, fetch, send), source_box = movers(is_planar), OUTPUTS if is_backward else INPUTS

    @compiled
    def filter_line(
        runs: tuple,
        packed: np.ndarray,
        sizes: Any,
        boxes: np.ndarray,
        image: Image,
        origin: int,
        lines: np.ndarray,
        arrays: tuple,
    ) -> None:
        """Compute the line of results whose column 0 is the cell `origin`."""
        simd.keep_small()
        (source, target), needed, own = runs, boxes[source_box], boxes[OWN]
        lanes, before, row_size = simd.lanes_of(packed), sizes.before, taps * sizes.weight_pitch
        first = own.column - (own.column + before) % alignment
        last = max(own.column_stop - tile + (tile - own.column_stop - before) % alignment, first)
        for nominal in range(first, own.column_stop, tile):
            column = min(nominal, last)  # a whole tile is quicker, even if it repeats some results
            cell = (column + before) // stride if is_backward else column * stride - before
            for channel in range(0, image.channels, lanes):
                if not is_planar and own.pace:
                    look_ahead(
                        arrays[0], image, needed, origin + nominal - own.first, tile, channel, lanes
                    )
                    look_ahead(
                        arrays[1], image, own, origin + nominal - own.first, tile, channel, lanes
                    )
                count = min(lanes, image.channels - channel)
                sums = repeat(simd.load(packed, packed, sizes.bias + channel, lanes))
                for number in range(len(lines)):
                    line = line_from(image, needed, lines[number, 0], cell, channel, count)
                    row = lines[number, 1] * row_size + channel, sizes.weight_pitch
                    sums = add_filtered(sums, source, line, packed, row)
                simd.store_line(sums, target, line_from(image, own, origin, column, channel, count))

    def depthwise(
        part: int,
        source: np.ndarray,
        target: np.ndarray,
        packed: np.ndarray,
        addend: np.ndarray,
        gate: np.ndarray,
        relu: bool,
        scratch_lines: np.ndarray,
        scratch: np.ndarray,
        tickets: np.ndarray,
        table: np.ndarray,
        axes: np.ndarray,
        boxes: np.ndarray,
    ) -> None:
        """`packed` has a row of channels for each tap, then one for the bias."""
        simd.keep_small()
        sizes, buffers, lines = table[0], scratch[part], scratch_lines[part]
        columns = axes[3].length if is_backward else axes[3].outputs
        while True:
            item = take_job(tickets, part, sizes.items)
            if item < 0:
                return
            image, own_boxes = image_of(sizes, item // len(boxes)), boxes[item % len(boxes)]
            needed, own = own_boxes[source_box], own_boxes[OWN]
            fetch(source, buffers[0], image, needed)
            results = place(target, buffers[1], image, own)[: (own.last - own.first) * image.pitch]
            runs, arrays = (place(source, buffers[0], image, needed), results), (source, target)
            weights = packed[image.number * image.pitch % sizes.channels :]
            origin = own.first - own.column
            for layer in range(own.layer, own.layer_stop):
                for row in range(own.row, own.row_stop):
                    met = lines[: list_lines(sizes, axes, layer, row, is_backward, lines)]
                    filter_line(runs, weights, sizes, own_boxes, image, origin, met, arrays)
                    origin += columns
            finish_run(results, (addend, gate, relu), index_of(image, own, own.first))
            send(target, buffers[1], image, own)

    kind = f"{'backward' if is_backward else 'forward'}_{'planes' if is_planar else 'vectors'}"
    return parallel(depthwise, f"depthwise_k{taps}s{stride}d{dilation}_{kind}")


@cache
def summing(taps: int, stride: int, dilation: int, is_planar: bool) -> Callable[..., None]:
    *_, add_tap_sums = simd.sliding(_products(taps, stride, dilation), TILE, taps // 2 * dilation)
    place, fetch, _ = movers(is_planar)

    @compiled
    def add_line(
        runs: tuple,
        sums: np.ndarray,
        sizes: Any,
        boxes: np.ndarray,
        image: Image,
        origin: int,
        lines: np.ndarray,
        arrays: tuple,
    ) -> None:
        """Add the products of the line of outputs whose column 0 is the cell `origin`."""
        simd.keep_small()
        (x, dy), inputs, outputs = runs, boxes[INPUTS], boxes[OUTPUTS]
        lanes, row_size = simd.lanes_of(sums), taps * sizes.weight_pitch
        for nominal in range(outputs.column, outputs.column_stop, TILE):
            column = max(min(nominal, outputs.column_stop - TILE), outputs.column)
            cell = column * stride - sizes.before
            for channel in range(0, image.channels, lanes):
                if not is_planar and inputs.pace:
                    look_ahead(
                        arrays[0],
                        image,
                        inputs,
                        origin + nominal - outputs.first,
                        TILE,
                        channel,
                        lanes,
                    )
                    look_ahead(
                        arrays[1],
                        image,
                        outputs,
                        origin + nominal - outputs.first,
                        TILE,
                        channel,
                        lanes,
                    )
                count = min(lanes, image.channels - channel)
                start, pitch, _, stop, _ = line_from(image, outputs, origin, column, channel, count)
                not_yet_added = start, pitch, nominal - column, stop, count
                for number in range(len(lines)):
                    line = line_from(image, inputs, lines[number, 0], cell, channel, count)
                    row = lines[number, 1] * row_size + channel, sizes.weight_pitch
                    add_tap_sums(sums, row, x, line, dy, not_yet_added)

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
        boxes: np.ndarray,
    ) -> None:
        """Each part has a fixed share of the items. An item's sums then join its float64 totals."""
        simd.keep_small()
        sizes, buffers, lines = table[0], scratch[part], scratch_lines[part]
        sums, parts, lanes = scratch_sums[part], len(totals), simd.lanes_of(scratch)
        for item in range(sizes.items * part // parts, sizes.items * (part + 1) // parts):
            image, own_boxes = image_of(sizes, item // len(boxes)), boxes[item % len(boxes)]
            inputs, outputs = own_boxes[INPUTS], own_boxes[OUTPUTS]
            fetch(x, buffers[0], image, inputs)
            fetch(dy, buffers[1], image, outputs)
            runs = place(x, buffers[0], image, inputs), place(dy, buffers[1], image, outputs)
            origin = outputs.first - outputs.column
            for layer in range(outputs.layer, outputs.layer_stop):
                for row in range(outputs.row, outputs.row_stop):
                    met = lines[: list_lines(sizes, axes, layer, row, False, lines)]
                    add_line(runs, sums, sizes, own_boxes, image, origin, met, (x, dy))
                    origin += axes[3].outputs
            own_totals = totals[part][image.number * image.pitch % sizes.channels :]
            for start in range(0, sizes.bias, sizes.weight_pitch):
                for index in range(start, start + image.channels, lanes):
                    simd.add_to(simd.load(sums, sums, index, lanes), own_totals, index, lanes)
                    simd.clear_vector(sums, index, lanes)

    kind = "planes" if is_planar else "vectors"
    return parallel(depthwise_weights, f"depthwise_k{taps}s{stride}d{dilation}_weights_{kind}")
