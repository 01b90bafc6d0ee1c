"""Choose the size of the transforms, and pack and transform a few blocks at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import log2, prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import indexing
from numbaconv.core.arrays import Format
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import Task
from numbaconv.core.window import Window, ceil_div
from numbaconv.cpu import simd
from numbaconv.cpu.common.blocking import (
    BlockGrid,
    Blocks,
    block_range,
    four_axes,
    source_and_target,
    steps_of,
)
from numbaconv.cpu.conv.fft import guard
from numbaconv.cpu.runtime import limits, threads
from numbaconv.cpu.runtime.kernel import Flat, Part, compiled, parallel
from numbaconv.cpu.runtime.launch import Launch, flat_operand, table

# Measured, in multiply-adds of the other algorithms: for each point of a transform and each level
# of it, for each product of two spectra, and for each round of NumPy calls.
LEVEL_COST, PRODUCT_COST, ROUND_COST = 18, 60, 4_000_000
ROUND_POINTS = 2**16  # so many are transformed at a time, if blocks are smaller
CACHED_LINE = 2**16  # a longer transform along one axis takes several times as long for each point
SIZES = sorted(factor << power for factor in (1, 3, 5) for power in range(22))

source_index = compiled(indexing.source_index)


class SourceAxis(NamedTuple):
    length: int
    step: int
    mode: int
    before: int
    halo: int  # the pixels that a block reads beyond its own
    size: int  # of the transform


class Side(NamedTuple):
    """One array, as the blocks read it."""

    blocks: Blocks
    axes: Sequence[SourceAxis]  # all four
    channels: int  # in a group
    channel_step: int


@parallel
def pack(
    part: Part, array: Flat, packed: Flat, norms: Flat, first: int, group: int, side: Side, _: tuple
) -> None:
    """Fill `packed[block, channel, d, h, w]` and `norms[block, channel]`, from block `first` on."""
    (batch, depth, height, width), blocks = side.axes, side.blocks
    for number in range(len(norms)):
        block, channel = (
            first + number // side.channels,
            group * side.channels + number % side.channels,
        )
        (front, back), (top, bottom) = block_range(blocks[1], block), block_range(blocks[2], block)
        left, right = block_range(blocks[3], block)
        left, columns = left - width.before, right - left + width.halo
        inside = min(max(-left, 0), columns), max(min(width.length - left, columns), 0)
        origin = block_range(blocks[0], block)[0] * batch.step + channel * side.channel_step
        energy = 0.0
        for d in range(depth.size):
            layer = source_index(front + d - depth.before, depth.length, depth.mode)
            for h in range(height.size):
                row = source_index(top + h - height.before, height.length, height.mode)
                line = packed[((number * depth.size + d) * height.size + h) * width.size :][
                    : width.size
                ]
                is_needed = d < back - front + depth.halo and h < bottom - top + height.halo
                if not is_needed or layer < 0 or row < 0:
                    line[:] = 0
                    continue
                source = array[origin + layer * depth.step + row * height.step :]
                if width.step == 1:
                    for w in range(*inside):
                        simd.write(line, w, simd.read(source, left + w))
                else:
                    for w in range(*inside):
                        simd.write(line, w, simd.read(source, (left + w) * width.step))
                for padding in ((0, inside[0]), (inside[1], columns)):
                    for w in range(*padding):
                        column = source_index(left + w, width.length, width.mode)
                        line[w] = simd.read(source, column * width.step) if column >= 0 else 0
                line[columns:] = 0
                energy += guard.dot(line, line, columns)
        norms[number] = np.sqrt(energy) + guard.LEAST_NORM


class Job(NamedTuple):
    group: int
    split: int
    blocks: range


class Layout:
    """The blocks of one pass. They cover the target or, for the weight gradient, `dy`."""

    def __init__(self, task: Task, thread_count: int) -> None:
        problem: ConvProblem = task.problem
        self.size, self.taps = best_size(task), _taps(task)
        self.channels, self.filters = _channels(task)
        self.grid = BlockGrid.over(_outputs(task), _box(task, self.size))
        points = prod(self.size)
        self.parts = limits.parts_for(cost(task, self.size) // 8, thread_count)
        self.parts = min(
            self.parts, self.grid.total * problem.groups, limits.affordable(_bytes(task, points))
        )
        self.splits = min(ceil_div(self.parts, problem.groups), self.grid.total)
        most_blocks = ROUND_POINTS // (points * max(self.channels, self.filters))
        self.in_round = min(max(most_blocks, 1), ceil_div(self.grid.total, self.splits))
        self.bytes = self.parts * _bytes(task, points, self.in_round)
        # By the usual count for a real transform, and four for each product of two spectra.
        each = (self.channels + self.filters) * 1.25 * log2(
            points
        ) + 2 * self.channels * self.filters
        self.macs = max(round(self.grid.total * problem.groups * points * each), 1)
        self._groups = problem.groups

    def reader(self, shape: Shape, form: Format, windows: Sequence[Window]) -> Launch:
        """The launch that packs the pixels under these windows."""
        (steps, channel_step), lengths = steps_of(shape, form), four_axes(shape[0], shape[2:], 1)
        axes = zip(
            lengths, steps, four_axes(Window(), windows, Window()), (1, *self.size), strict=True
        )
        rows = (
            SourceAxis(n, step, indexing.MODES[w.mode], w.before, w.size - 1, size)
            for n, step, w, size in axes
        )
        return Launch(
            pack, Side(self.grid.blocks, table(rows), shape[1] // self._groups, channel_step), 1
        )

    def rounds(self, job: Job) -> Iterator[range]:
        return (
            job.blocks[at : at + self.in_round] for at in range(0, len(job.blocks), self.in_round)
        )

    def run(self, work: Callable[[Iterator[Job]], None]) -> None:
        """Give each part its jobs. Python's threads serve, since only they can call NumPy."""

        def jobs_of(part: int) -> Iterator[Job]:
            for number in range(part, self._groups * self.splits, self.parts):
                (group, split), total = divmod(number, self.splits), self.grid.total
                yield Job(
                    group,
                    split,
                    range(total * split // self.splits, total * (split + 1) // self.splits),
                )

        @np.errstate(all="ignore")
        def run_part(part: int) -> None:
            work(jobs_of(part))

        threads.run_in_python(run_part, self.parts)


class Spectra:
    """One thread's buffers for one side of a round: `[block, channel, d, h, w]`."""

    def __init__(self, layout: Layout, channels: int) -> None:
        self.pixels = np.empty((layout.in_round, channels, *layout.size))
        self.values = np.empty(half_shape(self.pixels.shape), np.complex128)
        self.norms = np.empty(self.pixels.shape[:2])

    def pack(self, reader: Launch, array: np.ndarray, group: int, blocks: range) -> None:
        reader(
            flat_operand(array),
            self.pixels.ravel(),
            self.norms[: len(blocks)].ravel(),
            blocks.start,
            group,
        )

    def transform(self, count: int) -> np.ndarray:
        return transform(self.pixels[:count], self.values[:count])


def half_shape(shape: Shape) -> Shape:
    return (*shape[:-1], shape[-1] // 2 + 1)


def transform(pixels: np.ndarray, spectra: np.ndarray) -> np.ndarray:
    """`rfftn` over the last three axes, in place."""
    np.fft.rfft(pixels, out=spectra)
    for axis in (-2, -3):
        if spectra.shape[axis] > 1:
            np.fft.fft(spectra, axis=axis, out=spectra)
    return spectra


def transform_back(spectra: np.ndarray, pixels: np.ndarray, wanted: Shape) -> None:
    """`irfftn`, for just the first layers and rows. It overwrites the spectra."""
    for axis, count in ((-3, wanted[0]), (-2, wanted[1])):
        if spectra.shape[axis] > 1:
            np.fft.ifft(spectra, axis=axis, out=spectra)
        first = (..., slice(count), *[slice(None)] * (-1 - axis))
        spectra, pixels = spectra[first], pixels[first]
    np.fft.irfft(spectra, pixels.shape[-1], out=pixels)


@lru_cache(maxsize=16)
def best_size(task: Task) -> Shape:
    """Along the depth, height and width. `None` if even the smallest takes too much memory."""
    choices = []
    for taps, outputs in zip(_taps(task), _outputs(task)[1:], strict=True):
        whole = next((size for size in SIZES if size >= taps + outputs - 1), SIZES[-1])
        choices.append([size for size in SIZES if taps <= size <= min(whole, max(32 * taps, 64))])
    fitting = (
        size for size in product(*choices) if _bytes(task, prod(size)) <= limits.SCRATCH_BYTES
    )
    return min(fitting, key=lambda size: cost(task, size), default=None)


def cost(task: Task, size: Shape) -> int:
    (channels, filters), points = _channels(task), prod(size)
    blocks = prod(map(ceil_div, _outputs(task), _box(task, size)))
    transform = LEVEL_COST * points * log2(2 * points) * max(1, max(size) / CACHED_LINE) ** 0.5
    each = (channels + filters) * transform + PRODUCT_COST * channels * filters * points
    rounds = 3 + blocks * min(points * max(channels, filters) / ROUND_POINTS, 1) * (
        1 + channels / 8
    )
    return round(
        task.problem.groups * (blocks * each + channels * filters * transform + rounds * ROUND_COST)
    )


def _taps(task: Task) -> Shape:
    return four_axes(1, task.problem.weight_shape[2:], 1)[1:]


def _outputs(task: Task) -> Shape:
    return four_axes(task.problem.batch, source_and_target(task)[1][2:], 1)


def _box(task: Task, size: Shape) -> Shape:
    return 1, *(points - taps + 1 for points, taps in zip(size, _taps(task), strict=True))


def _channels(task: Task) -> tuple[int, int]:
    """Of the source and of the target, in a group."""
    source, target = source_and_target(task)
    return source[1] // task.problem.groups, target[1] // task.problem.groups


def _bytes(task: Task, points: int, in_round: int = 1) -> int:
    """One thread's buffers: the blocks and the filters, as pixels and spectra, and NumPy's own."""
    channels, filters = _channels(task)
    return 9 * points * (in_round * (2 * channels + 3 * filters) + 3 * channels * filters + 2)
