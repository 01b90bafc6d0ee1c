"""The forward pass, and the input gradient: that is the forward pass of the mirrored filter.

for each group and pair of blocks, in this thread's share:
    spectra[channel] = FFT(the pair's pixels)
    for each filter:
        sums = inverse FFT(the sum over channels of spectra * conjugate FFT(the filter))
        store the sums that the guard keeps, and the definition's in place of the others
"""

from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.cpu import simd
from numbaconv.cpu.common.blocking import AXES, block_range, source_and_target
from numbaconv.cpu.common.panels import weight_steps
from numbaconv.cpu.conv.fft import guard
from numbaconv.cpu.conv.fft.blocks import View, extent_of, pack_pair, row_starts
from numbaconv.cpu.conv.fft.layout import Layout
from numbaconv.cpu.conv.fft.transform import (
    Transform,
    correlate_spectra,
    forward,
    inverse,
    signal_at,
    transform_of,
)
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.kernel import Flat, Part, Table, compiled, parallel, share_of
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result
from numbaconv.cpu.runtime.workspace import Buffer, Workspace

LINE = 1024  # results that are settled at a time


class WeightSteps(NamedTuple):
    channel: int
    filter: int
    tap: int  # negative, if the filter is mirrored
    first_tap: int


class Geometry(NamedTuple):
    transform: Transform
    source: View
    target: View
    weights: WeightSteps
    groups: int
    pairs: int  # in a group
    channels: int
    filters: int
    window_rows: Table  # [channel, layer, row]: from a window's corner, in `Buffers.pixels`
    window_width: int


class Buffers(NamedTuple):
    pixels: Flat  # [channel]: signals
    spectra: Flat  # [channel]: theirs
    weights: Flat  # [filter, channel, tap]: those of the group
    filter_spectra: Flat  # [filter, channel]
    filter_norms: Flat  # [filter]
    sums: Flat  # a signal. A single filter has none, and overwrites the first spectrum.
    line: Flat  # of results, in the type of their sums


@compiled
def transform_filters(weight: Flat, group: int, geometry: Geometry, buffers: Buffers) -> None:
    simd.keep_small()
    steps, transform, width = geometry.weights, geometry.transform, geometry.window_width
    rows = len(geometry.window_rows) // geometry.channels
    for k in range(geometry.filters):
        own = buffers.weights[k * len(geometry.window_rows) * width :]
        for c in range(geometry.channels):
            signal = signal_at(transform, buffers.filter_spectra, k * geometry.channels + c)
            signal[:] = 0
            start = (
                group * len(buffers.weights)
                + k * steps.filter
                + c * steps.channel
                + steps.first_tap
            )
            for row in range(rows):
                for column in range(width):
                    value = simd.read(weight, start + (row * width + column) * steps.tap)
                    own[(c * rows + row) * width + column] = value
                    signal[geometry.window_rows[row] + column] = (
                        np.float64(value) / transform.length
                    )
            forward(transform, signal, signal)
        energy = guard.dot(own, own, len(geometry.window_rows) * width)
        buffers.filter_norms[k] = np.sqrt(energy) + guard.LEAST_NORM


@compiled
def settle_line(
    geometry: Geometry,
    sums: Flat,
    error: float,
    pixels: Flat,
    weights: Flat,
    bias: float,
    line: Flat,
) -> None:
    rows, width, doubts = geometry.window_rows, geometry.window_width, 0
    for w in range(len(line)):
        simd.write(line, w, simd.read(sums, w) + bias)
        doubts += not guard.is_settled(line, simd.read(sums, w), error, bias)
    blank_stop = 0  # the windows before it hold nothing but zeros
    for w in range(len(line) if doubts else 0):
        if guard.is_settled(line, simd.read(sums, w), error, bias):
            continue
        if w >= blank_stop and error < np.inf:
            blank_stop = (
                w + guard.count_zeros(pixels[w:], rows, len(line) - w + width - 1) - width + 1
            )
        total = 0.0
        for row in range(len(rows) if w >= blank_stop else 0):
            total += guard.dot(pixels[rows[row] + w :], weights[row * width :], width)
        line[w] = total + bias


@compiled
def store_line(line: Flat, target: Flat, step: int) -> None:
    if step == 1:
        for w in range(len(line)):
            simd.write(target, w, simd.read(line, w))
    else:
        for w in range(len(line)):
            simd.write(target, w * step, simd.read(line, w))


@compiled
def store_block(
    geometry: Geometry,
    buffers: Buffers,
    block: int,
    sums: Flat,
    error: float,
    weights: Flat,
    bias: float,
    target: Flat,
) -> None:
    simd.keep_small()
    (_, depth, height, width), (layers, rows, columns) = (
        geometry.target.axes,
        extent_of(geometry.target, block),
    )
    corner, line = 0, buffers.line[:columns]
    for axis in range(AXES):
        corner += (
            block_range(geometry.target.blocks[axis], block)[0] * geometry.target.axes[axis].step
        )
    for d in range(layers):
        for h in range(rows):
            start = block % 2 * len(sums) // 2 + (d * height.room + h) * width.room
            for first in range(0, columns, len(line)):
                own = line[: columns - first]
                settle_line(
                    geometry,
                    sums[start + first :],
                    error,
                    buffers.pixels[start + first :],
                    weights,
                    bias,
                    own,
                )
                store_line(
                    own,
                    target[corner + d * depth.step + h * height.step + first * width.step :],
                    width.step,
                )


@parallel
def fft_correlate(
    part: Part,
    source: Flat,
    weight: Flat,
    biases: Flat,
    target: Flat,
    geometry: Geometry,
    buffers: Buffers,
) -> None:
    simd.keep_small()
    transform, channels, filters = geometry.transform, geometry.channels, geometry.filters
    sums = buffers.sums if filters > 1 else signal_at(transform, buffers.spectra, 0)
    first, stop = share_of(part, geometry.groups * geometry.pairs)
    for item in range(first, stop):
        group, pair = divmod(item, geometry.pairs)
        if item == first or pair == 0:
            transform_filters(weight, group, geometry, buffers)
        norm = 0.0
        for c in range(channels):
            pixels = signal_at(transform, buffers.pixels, c)
            norm = np.hypot(
                norm, pack_pair(source, geometry.source, pair, group * channels + c, pixels)
            )
            forward(transform, pixels, signal_at(transform, buffers.spectra, c))
        for k in range(filters):
            for c in range(channels):
                spectrum = signal_at(transform, buffers.spectra, c)
                factors = signal_at(transform, buffers.filter_spectra, k * channels + c)
                correlate_spectra(transform, spectrum, factors, sums, c == 0)
            inverse(transform, sums)
            channel, error = group * filters + k, guard.ERROR * norm * buffers.filter_norms[k]
            bias = simd.read(biases, channel) + 0.0 if len(biases) else 0.0  # never -0
            weights, results = (
                buffers.weights[k * len(buffers.weights) // filters :],
                target[channel * geometry.target.channel_step :],
            )
            for block in range(2 * pair, 2 * pair + 2):
                store_block(geometry, buffers, block, sums, error, weights, bias, results)


def plan(task: Task, layout: Layout, threads: int) -> Plan:
    problem: ConvProblem = task.problem
    (source, target), transform = source_and_target(task), transform_of(layout.length)
    channels, filters, taps, size = (
        layout.channels,
        layout.filters,
        prod(layout.taps),
        transform.signal_size,
    )
    windows, steps = problem.windows, WeightSteps(*weight_steps(task), 0)
    if task.pass_ is Pass.CONV_INPUT:
        windows = tuple(each._replace(before=each.size - 1 - each.before) for each in windows)
        steps = steps._replace(tap=-steps.tap, first_tap=(taps - 1) * steps.tap)
    geometry = Geometry(
        transform,
        View.of(layout, source, task.operands[0], windows),
        View.of(layout, target, task.results[0]),
        steps,
        layout.groups,
        layout.pairs,
        channels,
        filters,
        np.add.outer(np.arange(channels) * size, row_starts(layout, layout.taps)).ravel(),
        layout.taps[2],
    )
    workspace = Workspace(
        Buffers,
        min(limits.parts_for(int(layout.cost(1)), threads), layout.groups * layout.pairs),
        pixels=Buffer(channels * size, np.float64, is_zeroed=True),
        spectra=Buffer(channels * size, np.float64),
        weights=Buffer(filters * channels * taps, np.float64),
        filter_spectra=Buffer(filters * channels * size, np.float64),
        filter_norms=Buffer(filters, np.float64),
        sums=Buffer(size * (filters > 1), np.float64),
        line=Buffer(LINE, arrays.sum_dtype(task.results[0].dtype)),
    )
    launch, no_bias = (
        Launch(fft_correlate, geometry, workspace),
        np.empty(0, task.operands[1].dtype),
    )

    def run(*given: np.ndarray, extras: Extras) -> None:
        x, weight, *bias, y = given
        launch(*map(flat_operand, (x, weight, bias[0] if bias else no_bias)), flat_result(y))

    return Plan(run, workspace.bytes, layout.macs)
