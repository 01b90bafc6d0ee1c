"""Depthwise kernels: a sliding window in registers, with a lane for each channel.

    for each item, shared out among the threads, and each line of its results:
        for each tile of 8 neighbouring results, and each vector of channels:
            sums = bias
            for each line of the source that a row of taps meets:
                load the pixels under the tile, each once
                sums[result] += pixels[result * stride + tap * dilation] * weight[row, tap]

The weight gradient has the same terms, summed by tap. Each kernel is compiled for the width's
taps, stride and dilation, which fix the terms of a tile.
"""

from functools import cache
from typing import NamedTuple

from numbaconv.core.indexing import PoolAxis
from numbaconv.core.phases import stride_phases
from numbaconv.core.window import Window, ceil_div
from numbaconv.cpu import simd
from numbaconv.cpu.common.channelwise.items import Items
from numbaconv.cpu.common.channelwise.runs import PixelRun, look_ahead, run_functions
from numbaconv.cpu.common.epilogue import FlatEpilogue, finish_in_place
from numbaconv.cpu.runtime.kernel import (
    Flat,
    Kernel,
    Part,
    Table,
    compiled,
    inlined,
    parallel,
    share_of,
    take_jobs,
)
from numbaconv.cpu.simd import Line, TapRow, Term

TILE = 8  # enough results that no multiply-add waits for the one before


class Geometry(NamedTuple):
    """The weights, and their sums, are `[tap, channel]`. A last row has the bias."""

    items: Items
    channels: int
    layer_taps: int
    row_taps: int
    weight_pitch: int  # between two taps
    bias_start: int


class Buffers(NamedTuple):
    source: Flat  # its run, transposed; empty if channels are innermost
    target: Flat  # the same for the result, or for dy
    line_starts: Table  # [line that is met]: the pixel of its column 0
    tap_rows: Table  # [line that is met]: the row of taps that meets it
    sums: Flat  # [tap, channel]: one item's share of the weight gradient
    totals: Flat  # the same for all of a part's items, in float64


@inlined
def met_by(axis: PoolAxis, position: int, tap: int, is_backward: bool) -> int:
    """The input pixel that an output's tap meets or, backward, the reverse; < 0 for none."""
    if not is_backward:
        pixel = position * axis.stride + tap * axis.dilation - axis.before
        return pixel if pixel < axis.length else -1
    distance = position + axis.before - tap * axis.dilation
    output = distance // axis.stride if axis.stride > 1 else distance
    return output if output * axis.stride == distance and output < axis.outputs else -1


@compiled
def list_lines(
    geometry: Geometry, buffers: Buffers, layer: int, row: int, is_backward: bool
) -> int:
    """List the lines of the source that a line of results meets; count them."""
    simd.keep_small()
    axes, starts, tap_rows, count = geometry.items.axes, buffers.line_starts, buffers.tap_rows, 0
    depth, height, width = axes[0], axes[1], axes[2]
    rows, columns = (
        (height.outputs, width.outputs) if is_backward else (height.length, width.length)
    )
    for layer_tap in range(geometry.layer_taps):
        plane = met_by(depth, layer, layer_tap, is_backward)
        for row_tap in range(geometry.row_taps if plane >= 0 else 0):
            line = met_by(height, row, row_tap, is_backward)
            if line >= 0:
                simd.write(starts, count, (plane * rows + line) * columns)
                simd.write(tap_rows, count, layer_tap * geometry.row_taps + row_tap)
                count += 1
    return count


@inlined
def line_of(run: PixelRun, origin: int, column: int, channel: int, count: int) -> Line:
    """Some channels of a line, from a column on. `origin` is the pixel of its column 0."""
    start = (origin + column - run.box.first) * run.pitch + channel
    return Line(start, run.pitch, run.box.column - column, run.box.column_stop - column, count)


def _forward_terms(width: Window) -> list[Term]:
    taps = range(width.size)
    return [
        Term(result, result * width.stride + tap * width.dilation, tap)
        for result in range(TILE)
        for tap in taps
    ]


def _backward_terms(width: Window, tile: int) -> list[Term]:
    return [
        Term(result, phase.origin + i + j * phase.dilation, tap)
        for phase in stride_phases(width, tile)
        for i, result in enumerate(phase.pixels)
        for j, tap in enumerate(phase.taps)
    ]


def _name(width: Window, kind: str, is_planar: bool) -> str:
    order = "planes" if is_planar else "vectors"
    return f"depthwise_k{width.size}s{width.stride}d{width.dilation}_{kind}_{order}"


@cache
def correlating(width: Window, is_backward: bool, is_planar: bool) -> Kernel:
    """The forward pass or the input gradient. `width` has no padding."""
    taps, stride, (open_run, pack, unpack) = width.size, width.stride, run_functions(is_planar)
    # Going backward, a tile has whole stride phases, and starts under some output's first tap.
    phases = stride if is_backward else 1
    tile = phases * ceil_div(TILE, phases)
    terms = _backward_terms(width, tile) if is_backward else _forward_terms(width)
    repeat, add_filtered, _ = simd.sliding(
        terms, tile, ceil_div(taps // 2 * width.dilation, phases)
    )

    @compiled
    def filter_line(
        geometry: Geometry,
        buffers: Buffers,
        source: PixelRun,
        weights: Flat,
        target: PixelRun,
        origin: int,
        lines: int,
    ) -> None:
        """Compute the line of results whose column 0 is the pixel `origin`."""
        simd.keep_small()
        own, before, pitch = target.box, geometry.items.axes[2].before, geometry.weight_pitch
        lanes, starts, tap_rows = simd.lanes_of(weights), buffers.line_starts, buffers.tap_rows
        first = own.column - (own.column + before) % phases
        last = max(own.column_stop - tile + (tile - own.column_stop - before) % phases, first)
        for nominal in range(first, own.column_stop, tile):
            column = min(nominal, last)  # a whole tile is quicker, even if it repeats some results
            pixel = (column + before) // stride if is_backward else column * stride - before
            for channel in range(0, target.channels, lanes):
                if not is_planar and own.prefetch_rate:
                    visited = (origin + nominal - own.first) * target.pitch + channel * tile
                    look_ahead(source, visited, lanes * tile)
                    look_ahead(target, visited, lanes * tile)
                count = min(lanes, target.channels - channel)
                sums = repeat(simd.load(weights, weights, geometry.bias_start + channel, lanes))
                for number in range(lines):
                    line = line_of(source, simd.read(starts, number), pixel, channel, count)
                    row = TapRow(simd.read(tap_rows, number) * taps * pitch + channel, pitch)
                    sums = add_filtered(sums, source.values, line, weights, row)
                simd.store_line(
                    sums, target.values, line_of(target, origin, column, channel, count)
                )

    def correlate(
        part: Part,
        source: Flat,
        weights: Flat,
        target: Flat,
        epilogue: FlatEpilogue,
        geometry: Geometry,
        buffers: Buffers,
    ) -> None:
        simd.keep_small()
        items = geometry.items
        columns = items.axes[2].length if is_backward else items.axes[2].outputs
        for item in take_jobs(part, items.total):
            needed = open_run(
                source, buffers.source, items, items.outputs if is_backward else items.inputs, item
            )
            results = open_run(target, buffers.target, items, items.own, item)
            pack(needed)
            own = results.box
            own_weights = weights[item // len(items.own) * items.pitch % geometry.channels :]
            origin = own.first - own.column
            for layer in range(own.layer, own.layer_stop):
                for row in range(own.row, own.row_stop):
                    lines = list_lines(geometry, buffers, layer, row, is_backward)
                    filter_line(geometry, buffers, needed, own_weights, results, origin, lines)
                    origin += columns
            finish_in_place(results.values, epilogue, results.block_start + own.first * items.pitch)
            unpack(results)

    return parallel(correlate, _name(width, "backward" if is_backward else "forward", is_planar))


@cache
def summing(width: Window, is_planar: bool) -> Kernel:
    """The weight gradient."""
    taps, stride, (open_run, pack, _) = width.size, width.stride, run_functions(is_planar)
    *_, add_tap_sums = simd.sliding(_forward_terms(width), TILE, taps // 2 * width.dilation)

    @compiled
    def add_line(
        geometry: Geometry, buffers: Buffers, x: PixelRun, dy: PixelRun, origin: int, lines: int
    ) -> None:
        """Add the terms of the line of outputs whose column 0 is the pixel `origin`."""
        simd.keep_small()
        outputs, before, pitch = dy.box, geometry.items.axes[2].before, geometry.weight_pitch
        sums, starts, tap_rows = buffers.sums, buffers.line_starts, buffers.tap_rows
        lanes = simd.lanes_of(sums)
        for nominal in range(outputs.column, outputs.column_stop, TILE):
            column = max(min(nominal, outputs.column_stop - TILE), outputs.column)
            for channel in range(0, x.channels, lanes):
                if not is_planar and outputs.prefetch_rate:
                    visited = (origin + nominal - outputs.first) * x.pitch + channel * TILE
                    look_ahead(x, visited, lanes * TILE)
                    look_ahead(dy, visited, lanes * TILE)
                count = min(lanes, x.channels - channel)
                whole = line_of(dy, origin, column, channel, count)
                not_yet_added = Line(whole.start, whole.pitch, nominal - column, whole.stop, count)
                for number in range(lines):
                    line = line_of(
                        x, simd.read(starts, number), column * stride - before, channel, count
                    )
                    row = TapRow(simd.read(tap_rows, number) * taps * pitch + channel, pitch)
                    add_tap_sums(sums, row, x.values, line, dy.values, not_yet_added)

    def sum_taps(part: Part, x: Flat, dy: Flat, geometry: Geometry, buffers: Buffers) -> None:
        """Each part has a fixed share of the items, so its totals are the same in every run."""
        simd.keep_small()
        items, sums, lanes = geometry.items, buffers.sums, simd.lanes_of(buffers.sums)
        for item in range(*share_of(part, items.total)):
            inputs = open_run(x, buffers.source, items, items.inputs, item)
            gradients = open_run(dy, buffers.target, items, items.outputs, item)
            pack(inputs)
            pack(gradients)
            outputs = gradients.box
            origin = outputs.first - outputs.column
            for layer in range(outputs.layer, outputs.layer_stop):
                for row in range(outputs.row, outputs.row_stop):
                    lines = list_lines(geometry, buffers, layer, row, False)
                    add_line(geometry, buffers, inputs, gradients, origin, lines)
                    origin += items.axes[2].outputs
            totals = buffers.totals[item // len(items.own) * items.pitch % geometry.channels :]
            for start in range(0, len(sums), geometry.weight_pitch):
                for index in range(start, start + inputs.channels, lanes):
                    simd.add_to(simd.load(sums, sums, index, lanes), totals, index, lanes)
                    simd.clear_vector(sums, index, lanes)

    return parallel(sum_taps, _name(width, "weights", is_planar))
