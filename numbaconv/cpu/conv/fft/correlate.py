"""The forward pass, and the input gradient: that is the forward pass of the mirrored filter."""

from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.cpu import simd
from numbaconv.cpu.common.blocking import Blocks, block_range, source_and_target, steps_of
from numbaconv.cpu.conv.fft import guard
from numbaconv.cpu.conv.fft.blocks import (
    Job,
    Layout,
    Spectra,
    half_shape,
    transform,
    transform_back,
)
from numbaconv.cpu.runtime.kernel import Flat, Part, Table, compiled, inlined, parallel
from numbaconv.cpu.runtime.launch import Launch, flat_result
from numbaconv.cpu.runtime.workspace import Buffer, Workspace

is_settled = inlined(guard.is_settled)


class Geometry(NamedTuple):
    blocks: Blocks
    size: Shape  # of a transform
    steps: Shape  # of the target, along the four axes
    channel_step: int
    channels: int  # of the source, in a group
    window_rows: Table  # [channel, layer, row]: from a window's corner, in the packed source
    window_width: int


class Buffers(NamedTuple):
    line: Flat  # of results, in the type of the sums


class Round(NamedTuple):
    """A few blocks of one group."""

    sums: Flat  # [block, filter, d, h, w]
    errors: Flat  # [block, filter]
    source: Flat  # [block, channel, d, h, w]
    weights: Flat  # [filter, channel, taps]
    biases: Flat  # [filter]
    first_block: int
    first_filter: int


@compiled
def settle_line(
    geometry: Geometry,
    sums: Flat,
    error: float,
    source: Flat,
    weights: Flat,
    bias: float,
    line: Flat,
) -> None:
    is_double, rows, width = line.itemsize == 8, geometry.window_rows, geometry.window_width
    doubts = 0
    for w in range(len(line)):
        simd.write(line, w, simd.read(sums, w) + bias)
        doubts += not is_settled(simd.read(sums, w), error, bias, is_double)
    blank_stop = 0  # the windows before it hold nothing but zeros
    for w in range(len(line) if doubts else 0):
        if is_settled(simd.read(sums, w), error, bias, is_double):
            continue
        if w >= blank_stop and error < np.inf:
            blank_stop = (
                w + guard.count_zeros(source[w:], rows, len(line) - w + width - 1) - width + 1
            )
        total = 0.0
        for row in range(len(rows) if w >= blank_stop else 0):
            total += guard.dot(source[rows[row] + w :], weights[row * width :], width)
        line[w] = total + bias


@parallel
def settle(part: Part, target: Flat, given: Round, geometry: Geometry, buffers: Buffers) -> None:
    """Store the sums that the guard keeps, and the definition's in place of the others."""
    (depth, height, width), blocks, steps = geometry.size, geometry.blocks, geometry.steps
    filters, points = len(given.biases), depth * height * width
    for number in range(len(given.errors)):
        block, k = given.first_block + number // filters, number % filters
        (front, back), (top, bottom) = block_range(blocks[1], block), block_range(blocks[2], block)
        left, right = block_range(blocks[3], block)
        origin = block_range(blocks[0], block)[0] * steps[0] + left * steps[3]
        origin += (given.first_filter + k) * geometry.channel_step
        line, weights = (
            buffers.line[: right - left],
            given.weights[k * len(given.weights) // filters :],
        )
        for d in range(back - front):
            for h in range(bottom - top):
                start = (d * height + h) * width
                sums = given.sums[number * points + start :]
                source = given.source[number // filters * geometry.channels * points + start :]
                settle_line(
                    geometry, sums, given.errors[number], source, weights, given.biases[k], line
                )
                results = target[origin + (front + d) * steps[1] + (top + h) * steps[2] :]
                if steps[3] == 1:
                    for w in range(len(line)):
                        simd.write(results, w, simd.read(line, w))
                else:
                    for w in range(len(line)):
                        simd.write(results, w * steps[3], simd.read(line, w))


def plan(task: Task, threads: int) -> Plan:
    problem: ConvProblem = task.problem
    layout, is_mirrored = Layout(task, threads), task.pass_ is Pass.CONV_INPUT
    (source_shape, target_shape), size, taps = source_and_target(task), layout.size, layout.taps
    channels, filters = layout.channels, layout.filters
    windows = [
        w._replace(before=w.size - 1 - w.before) if is_mirrored else w for w in problem.windows
    ]
    reader = layout.reader(source_shape, task.operands[0], windows)
    row_steps = arrays.dense_steps((channels, *size), False)
    rows = reduce(
        np.add.outer,
        (np.arange(n) * step for n, step in zip((channels, *taps[:2]), row_steps, strict=False)),
    )
    geometry = Geometry(
        layout.grid.blocks,
        size,
        *steps_of(target_shape, task.results[0]),
        channels,
        rows.ravel(),
        taps[2],
    )
    line = Buffer(size[2], arrays.sum_dtype(task.results[0].dtype))
    store = Launch(settle, geometry, Workspace(Buffers, 1, line=line))

    def filters_of(weight: np.ndarray, group: int) -> np.ndarray:
        own = weight[group * len(weight) // problem.groups :][: len(weight) // problem.groups]
        own = own.reshape(*own.shape[:2], *taps)
        return np.ascontiguousarray(
            own.swapaxes(0, 1)[..., ::-1, ::-1, ::-1] if is_mirrored else own, np.float64
        )

    def spectra_of(weights: np.ndarray) -> np.ndarray:
        padded = np.zeros((filters, channels, *size))
        padded[..., *map(slice, taps)] = weights
        spectra = transform(padded, np.empty(half_shape(padded.shape), np.complex128))
        return np.conjugate(spectra, out=spectra)

    def run(*given: np.ndarray, extras: Extras) -> None:
        source, weight, *bias, target = map(np.asarray, given)
        biases = (bias[0].astype(np.float64) if bias else np.zeros(target_shape[1])) + 0.0  # not -0

        def work(jobs: Iterator[Job]) -> None:
            inputs, outputs = Spectra(layout, channels), Spectra(layout, filters)
            for job in jobs:
                weights, first = filters_of(weight, job.group), job.group * filters
                spectra = spectra_of(weights)
                norms = (
                    np.sqrt(np.square(weights).reshape(filters, -1).sum(axis=1)) + guard.LEAST_NORM
                )
                for blocks in layout.rounds(job):
                    inputs.pack(reader, source, job.group, blocks)
                    values, products = inputs.transform(len(blocks)), outputs.values[: len(blocks)]
                    np.multiply(values[:, :1], spectra[:, 0], out=products)
                    for channel in range(1, channels):
                        products += values[:, channel, None] * spectra[:, channel]
                    transform_back(products, outputs.pixels[: len(blocks)], layout.grid.box[1:])
                    errors = guard.ERROR * np.outer(
                        np.hypot.reduce(inputs.norms[: len(blocks)], axis=1), norms
                    )
                    flat = (
                        each.ravel() for each in (outputs.pixels, errors, inputs.pixels, weights)
                    )
                    own = Round._make((*flat, biases[first:][:filters], blocks.start, first))
                    store(flat_result(target), own)

        layout.run(work)

    return Plan(run, layout.bytes + 16 * target_shape[1], layout.macs)
