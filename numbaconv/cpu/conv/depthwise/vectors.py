"""Share the target's channels out among vectors, and pack the weights in that order.

    packed[vector, row of taps, source channel, tap, lane], and after each vector its bias

A vector's lanes all get their source from one load, which a permutation spreads out. With groups
of two channels, lanes 0 to 3 take the source's channels 0, 0, 2, 2, and then 1, 1, 3, 3.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Pass, Task
from numbaconv.cpu import simd
from numbaconv.cpu.common.blocking import source_and_target
from numbaconv.cpu.common.packing import gather, scatter
from numbaconv.cpu.common.panels import weight_steps
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.kernel import Flat, Part, Table, parallel, share_of
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result, table


class ChannelVector(NamedTuple):
    """Channels count from the start of the vector's block."""

    target: int
    target_size: int
    source: int
    source_size: int
    first_channel: int  # of the target, over all blocks


class WeightMap(NamedTuple):
    vectors: Sequence[ChannelVector]
    pitch: int  # between two vectors, when packed
    filters: int  # in a group
    group_step: int  # in the array
    filter_step: int
    run: int  # so many neighbouring target channels have weights that are evenly spaced
    offsets: Table  # of a filter's weights in the array, in memory order
    slots: Table  # of the same, when packed


def group_sizes(task: Task) -> tuple[int, int]:
    """The channels of the source and of the target, in one group."""
    source, target = source_and_target(task)
    return source[1] // task.problem.groups, target[1] // task.problem.groups


class ChannelVectors:
    def __init__(self, task: Task, groups_in_block: int, threads: int) -> None:
        problem: ConvProblem = task.problem
        self.dtype = arrays.sum_dtype(task.results[0].dtype)
        (channels, filters), lanes = group_sizes(task), simd.lanes(self.dtype.itemsize)
        vectors = [
            ChannelVector(*each, first * filters + each[0])
            for first in range(0, problem.groups, groups_in_block)
            for each in _cut(min(groups_in_block, problem.groups - first), channels, filters, lanes)
        ]
        self.table, self.in_block = (
            table(vectors),
            sum(each.target == each.first_channel for each in vectors),
        )
        # For each vector and lane: its group's first source channel. Spare lanes repeat the last.
        own = np.asarray(self.table)[: len(vectors) * (channels * filters > 1), None]
        targets = own["target"] + np.minimum(np.arange(lanes), own["target_size"] - 1)
        self.picks = (
            (targets // filters * channels - own["source"])
            .astype(f"i{self.dtype.itemsize}")
            .ravel()
        )

        taps, width = prod(problem.weight_shape[2:]), problem.weight_shape[-1]
        self.pitch = (channels * taps + 1) * lanes
        self.size = len(vectors) * self.pitch
        channel_step, filter_step, tap_step = weight_steps(task)
        channel, row, column = np.indices((channels, taps // width, width)).reshape(3, -1)
        offsets = channel * channel_step + (row * width + column) * tap_step
        slots, order = ((row * channels + channel) * width + column) * lanes, np.argsort(offsets)
        group_step = channels * filters * taps
        filter_step = group_step if filters == 1 else filter_step
        run = problem.groups * filters if filters * filter_step == group_step else filters
        places = WeightMap(
            self.table,
            self.pitch,
            filters,
            group_step,
            filter_step,
            run,
            offsets[order],
            slots[order],
        )
        kernel = unpack_vectors if task.pass_ is Pass.CONV_WEIGHT else pack_vectors
        self._launch = Launch(
            kernel, places, limits.parts_for(self.size * limits.MOVE_COST, threads)
        )

    def pack(self, weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        packed = arrays.empty_beside(weight, (self.size,), Format(self.dtype))
        biases = flat_operand(weight)[:0] if bias is None else flat_operand(bias)
        self._launch(flat_operand(weight), biases, packed)
        return packed

    def unpack(self, sums: np.ndarray, dweight: np.ndarray, has_non_finite: np.ndarray) -> None:
        """Add up several sets of packed sums, in order. Raise the flag if any is not finite."""
        self._launch(flat_result(dweight), sums, has_non_finite)


def _cut(
    groups: int, channels: int, filters: int, lanes: int
) -> Iterator[tuple[int, int, int, int]]:
    """A block's vectors. Each takes as many target channels as one load of the source can serve."""
    first = 0
    while first < groups * filters:
        group = first // filters
        stop = min(first + lanes, min(group + lanes // channels, groups) * filters)
        yield first, stop - first, group * channels, ((stop - 1) // filters + 1 - group) * channels
        first = stop


@parallel
def pack_vectors(
    part: Part, weight: Flat, biases: Flat, packed: Flat, places: WeightMap, _: tuple
) -> None:
    simd.keep_small()
    lanes = simd.lanes_of(packed)
    for number in range(*share_of(part, len(places.vectors))):
        vector, own = places.vectors[number], packed[number * places.pitch :][: places.pitch]
        if vector.target_size < lanes:
            own[:] = 0  # junk could be subnormal numbers, on which arithmetic is slow
        lane = 0
        while lane < vector.target_size:
            channel = vector.first_channel + lane
            count, (group, k) = (
                min(vector.target_size - lane, places.run - channel % places.run),
                divmod(channel, places.filters),
            )
            source = weight[group * places.group_step + k * places.filter_step :]
            gather(source, places.offsets, places.filter_step, own[lane:], places.slots, count)
            lane += count
        bias = (
            simd.load(own, biases, vector.first_channel, vector.target_size)
            if len(biases)
            else simd.splat(own, 0)
        )
        simd.store(bias, own, places.pitch - lanes, lanes)


@parallel
def unpack_vectors(
    part: Part, dweight: Flat, sums: Flat, has_non_finite: Table, places: WeightMap, _: tuple
) -> None:
    simd.keep_small()
    lanes, set_size = simd.lanes_of(sums), len(places.vectors) * places.pitch
    for number in range(*share_of(part, len(places.vectors))):
        vector, own, differences = (
            places.vectors[number],
            sums[number * places.pitch :],
            simd.splat(sums, 0),
        )
        for slot in range(0, places.pitch - lanes, lanes):
            total = simd.load(sums, own, slot, lanes)
            for other in range(slot + set_size, len(own), set_size):
                total += simd.load(sums, own, other, lanes)
            simd.store(total, own, slot, lanes)
            differences += total - total
        if simd.sum_of(differences) != 0:
            has_non_finite[0] = 1
        target = dweight[vector.first_channel * places.filter_step :]
        scatter(target, places.offsets, places.filter_step, own, places.slots, vector.target_size)
