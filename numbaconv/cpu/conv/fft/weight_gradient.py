"""The weight gradient: the correlation of `x` with `dy`, at the shifts that are the filter's taps.

    for each group and split of the blocks, shared out among the threads:
        sums = inverse FFT(the sum over its pairs of FFT(x) * conjugate FFT(dy))
        go through the blocks again, for the sums that the guard does not keep
    dweight = the splits' sums, added up in order

The real part of those sums has the terms of both blocks of each pair, and no others.
"""

from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cpu import simd
from numbaconv.cpu.common.totals import Terms, Totals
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
from numbaconv.cpu.runtime.kernel import Flat, Part, Table, compiled, inlined, parallel, take_jobs
from numbaconv.cpu.runtime.launch import Launch, flat_operand
from numbaconv.cpu.runtime.workspace import Buffer, Workspace


class Geometry(NamedTuple):
    transform: Transform
    x: View
    dy: View
    groups: int
    splits: int
    pairs: int  # in a group
    channels: int
    filters: int
    shifts: Table  # [tap]: in a packed block


class Buffers(NamedTuple):
    signals: Flat  # [channel of x, and then of dy]
    norms: Flat  # theirs
    sums: Flat  # [filter, channel]: signals
    errors: Flat  # [filter, channel]
    doubted: Table  # the numbers of some of the group's weights
    rounded: Flat  # [1], in the type of the sums


@inlined
def pack_both(
    x: Flat, dy: Flat, geometry: Geometry, buffers: Buffers, group: int, pair: int
) -> None:
    transform, channels, filters = geometry.transform, geometry.channels, geometry.filters
    for number in range(channels + filters):
        signal = signal_at(transform, buffers.signals, number)
        signal[:] = 0  # it was transformed in place
        if number < channels:
            buffers.norms[number] = pack_pair(
                x, geometry.x, pair, group * channels + number, signal
            )
        else:
            buffers.norms[number] = pack_pair(
                dy, geometry.dy, pair, group * filters + number - channels, signal
            )


@compiled
def add_spectra(geometry: Geometry, buffers: Buffers, is_first: bool) -> None:
    simd.keep_small()
    transform, channels, signals = geometry.transform, geometry.channels, buffers.signals
    for number in range(len(buffers.norms)):
        forward(
            transform, signal_at(transform, signals, number), signal_at(transform, signals, number)
        )
    for number in range(len(buffers.errors)):
        k, c = divmod(number, channels)
        inputs, gradients = (
            signal_at(transform, signals, c),
            signal_at(transform, signals, channels + k),
        )
        correlate_spectra(
            transform, inputs, gradients, signal_at(transform, buffers.sums, number), is_first
        )
        earlier = 0.0 if is_first else buffers.errors[number]
        buffers.errors[number] = (
            earlier + guard.ERROR * buffers.norms[c] * buffers.norms[channels + k]
        )


@compiled
def settle(geometry: Geometry, buffers: Buffers, share: Flat) -> int:
    """Store the sums that the guard keeps, and zeros for the others. List those, and count them."""
    simd.keep_small()
    transform, taps, rounded, doubts = geometry.transform, len(geometry.shifts), buffers.rounded, 0
    for number in range(len(buffers.errors)):
        sums = signal_at(transform, buffers.sums, number)
        inverse(transform, sums)
        for tap in range(taps):
            rounded[0] = total = sums[geometry.shifts[tap]] / transform.length
            if not guard.is_settled(rounded, total, buffers.errors[number], 0.0):
                rounded[0], buffers.doubted[doubts], doubts = 0, number * taps + tap, doubts + 1
            share[number * taps + tap] = rounded[0]
    return doubts


@compiled
def add_terms(geometry: Geometry, buffers: Buffers, block: int, doubts: int, share: Flat) -> None:
    simd.keep_small()
    (_, _, height, width), (layers, rows, columns) = geometry.dy.axes, extent_of(geometry.dy, block)
    size, channels = geometry.transform.signal_size, geometry.channels
    packed = buffers.signals[block % 2 * size // 2 :]
    for weight in buffers.doubted[:doubts]:
        number, tap = divmod(weight, len(geometry.shifts))
        inputs = packed[number % channels * size + geometry.shifts[tap] :]
        gradients, total = packed[(channels + number // channels) * size :], 0.0
        for d in range(layers):
            for h in range(rows):
                start = (d * height.room + h) * width.room
                total += guard.dot(inputs[start:], gradients[start:], columns)
        share[weight] += total


@parallel
def fft_weights(
    part: Part, x: Flat, dy: Flat, shares: Flat, geometry: Geometry, buffers: Buffers
) -> None:
    """`shares` is `[split, filter of any group, channel, tap]`."""
    simd.keep_small()
    for job in take_jobs(part, geometry.splits * geometry.groups):
        (split, group), share = divmod(job, geometry.groups), shares[job * len(buffers.doubted) :]
        first, stop = (
            geometry.pairs * split // geometry.splits,
            geometry.pairs * (split + 1) // geometry.splits,
        )
        for pair in range(first, stop):
            pack_both(x, dy, geometry, buffers, group, pair)
            add_spectra(geometry, buffers, pair == first)
        doubts = settle(geometry, buffers, share)
        for pair in range(first, stop if doubts else first):
            pack_both(x, dy, geometry, buffers, group, pair)
            for block in range(2 * pair, 2 * pair + 2):
                add_terms(geometry, buffers, block, doubts, share)


def plan(task: Task, layout: Layout, threads: int) -> Plan:
    problem: ConvProblem = task.problem
    transform, channels, filters = transform_of(layout.length), layout.channels, layout.filters
    workspace = Workspace(
        Buffers,
        min(limits.parts_for(int(layout.cost(1)), threads), layout.groups * layout.pairs),
        signals=Buffer((channels + filters) * transform.signal_size, np.float64),
        norms=Buffer(channels + filters, np.float64),
        sums=Buffer(channels * filters * transform.signal_size, np.float64),
        errors=Buffer(channels * filters, np.float64),
        doubted=Buffer(channels * filters * prod(layout.taps)),
        rounded=Buffer(1, arrays.sum_dtype(task.results[0].dtype)),
    )
    splits, size = (
        min(ceil_div(workspace.parts, layout.groups), layout.pairs),
        prod(problem.weight_shape),
    )
    geometry = Geometry(
        transform,
        View.of(layout, problem.input_shape, task.operands[0], problem.windows),
        View.of(layout, problem.output_shape, task.operands[1]),
        layout.groups,
        splits,
        layout.pairs,
        channels,
        filters,
        np.add.outer(row_starts(layout, layout.taps), np.arange(layout.taps[2])).ravel(),
    )
    launch, totals = (
        Launch(fft_weights, geometry, workspace),
        Totals(Terms(np.arange(splits) * size, size)),
    )

    def run(x: np.ndarray, dy: np.ndarray, dweight: np.ndarray, *, extras: Extras) -> None:
        shares = arrays.empty_beside(x, (splits * size,), Format(np.dtype(np.float64)))
        launch(flat_operand(x), flat_operand(dy), shares)
        totals.store(shares, dweight)

    return Plan(run, workspace.bytes + 8 * (splits + 1) * size, layout.macs)
