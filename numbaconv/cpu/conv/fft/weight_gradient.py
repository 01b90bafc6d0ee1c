"""The weight gradient: the correlation of `x` with `dy`, at the shifts that are the filter's taps.

for each split of the blocks, shared out among the threads:
    sums = inverse FFT of the sum over its blocks of FFT(x block) * conjugate FFT(dy block)
    go through the blocks again for the sums that the guard does not keep
dweight = the splits' sums, added up in order
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import Extras, Plan, Task
from numbaconv.core.window import Window
from numbaconv.cpu.common.blocking import Blocks, block_range
from numbaconv.cpu.conv.fft import guard
from numbaconv.cpu.conv.fft.blocks import Job, Layout, Spectra, half_shape, transform_back
from numbaconv.cpu.runtime.kernel import Flat, Part, Table, parallel
from numbaconv.cpu.runtime.launch import Launch


class Geometry(NamedTuple):
    blocks: Blocks
    size: Shape  # of a transform
    x_step: int  # between two packed blocks
    dy_step: int


class Doubted(NamedTuple):
    """Some weights. A start is that of the first term's factor, in a packed block."""

    totals: Flat
    x_starts: Table
    dy_starts: Table


@parallel
def add_terms(
    part: Part,
    x: Flat,
    dy: Flat,
    doubted: Doubted,
    first: int,
    stop: int,
    geometry: Geometry,
    _: tuple,
) -> None:
    (_, height, width), blocks = geometry.size, geometry.blocks
    for block in range(first, stop):
        (front, back), (top, bottom) = block_range(blocks[1], block), block_range(blocks[2], block)
        left, right = block_range(blocks[3], block)
        for number in range(len(doubted.totals)):
            inputs = x[(block - first) * geometry.x_step + doubted.x_starts[number] :]
            gradients = dy[(block - first) * geometry.dy_step + doubted.dy_starts[number] :]
            total = 0.0
            for d in range(back - front):
                for start in range(d * height * width, (d * height + bottom - top) * width, width):
                    total += guard.dot(inputs[start:], gradients[start:], right - left)
            doubted.totals[number] += total


def plan(task: Task, threads: int) -> Plan:
    problem: ConvProblem = task.problem
    layout, dtype = Layout(task, threads), arrays.sum_dtype(task.results[0].dtype)
    channels, filters, size, points = (
        layout.channels,
        layout.filters,
        layout.size,
        int(np.prod(layout.size)),
    )
    read_x = layout.reader(problem.input_shape, task.operands[0], problem.windows)
    read_dy = layout.reader(
        problem.output_shape, task.operands[1], [Window()] * len(problem.windows)
    )
    add_up = Launch(
        add_terms, Geometry(layout.grid.blocks, size, channels * points, filters * points), 1
    )

    def sum_job(
        x: np.ndarray, dy: np.ndarray, job: Job, inputs: Spectra, gradients: Spectra
    ) -> np.ndarray:
        def packed_rounds() -> Iterator[range]:
            for blocks in layout.rounds(job):
                inputs.pack(read_x, x, job.group, blocks)
                gradients.pack(read_dy, dy, job.group, blocks)
                yield blocks

        shifts, errors = np.empty((filters, channels, *size)), np.zeros((filters, channels))
        spectra = np.zeros(half_shape(shifts.shape), np.complex128)
        for count in map(len, packed_rounds()):
            values, factors = inputs.transform(count), gradients.transform(count)
            np.conjugate(factors, out=factors)
            for channel in range(channels):
                spectra[:, channel] += (values[:, channel, None] * factors).sum(axis=0)
            errors += (gradients.norms[:count, :, None] * inputs.norms[:count, None]).sum(axis=0)
        transform_back(spectra, shifts, layout.taps)
        sums, errors = (
            shifts[..., *map(slice, layout.taps)],
            guard.ERROR * errors[..., None, None, None],
        )

        k, *place = where = np.nonzero(~guard.is_settled(sums, errors, 0.0, dtype == np.float64))
        doubted = Doubted(
            np.zeros(len(k)), np.ravel_multi_index(place, shifts.shape[1:]), k * points
        )
        for blocks in packed_rounds() if len(k) else ():
            add_up(
                inputs.pixels.ravel(), gradients.pixels.ravel(), doubted, blocks.start, blocks.stop
            )
        sums[where] = doubted.totals
        return sums.astype(dtype)  # which drops the error

    @np.errstate(invalid="ignore", over="ignore")
    def run(*given: np.ndarray, extras: Extras) -> None:
        x, dy, dweight = map(np.asarray, given)
        shares = np.empty((layout.splits, problem.groups, filters, channels, *layout.taps), dtype)

        def work(jobs: Iterator[Job]) -> None:
            buffers = Spectra(layout, channels), Spectra(layout, filters)
            for job in jobs:
                shares[job.split, job.group] = sum_job(x, dy, job, *buffers)

        layout.run(work)
        dweight[...] = shares.sum(axis=0, dtype=np.float64).reshape(dweight.shape)

    share_bytes = (layout.splits * dtype.itemsize + 8) * int(np.prod(problem.weight_shape))
    return Plan(run, layout.bytes + share_bytes, layout.macs)
