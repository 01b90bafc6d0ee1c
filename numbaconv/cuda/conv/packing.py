"""Packing: copy a strided selection of an array into a dense one, padded with zeros.

    for each element of the copy:       # a thread each
        copy[i, j, ...] = array[start + i * steps[0] + j * steps[1] + ...], or zero

This puts weights in the order that a kernel reads them, and a weight gradient back in the weight's.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core.phases import StridePhase
from numbaconv.core.task import Pass, Task
from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod
from numbaconv.cuda.common.intrinsics import like, read, write, zero_for
from numbaconv.cuda.common.vectors import round_up
from numbaconv.cuda.conv.operands import ConvTensors
from numbaconv.cuda.runtime.aliases import DeviceArray, Pointer
from numbaconv.cuda.runtime.compiler import cuda, device_function, int32, kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, Runtime, as_int32

AXES = 6


class PackedAxis(NamedTuple):
    """An axis of the copy. Its first `filled` entries lie `step` apart; the rest are zero."""

    length: FastDivmod
    filled: int
    step: int

    @classmethod
    def of(cls, filled: int, step: int, multiple: int = 1) -> "PackedAxis":
        return cls(FastDivmod.of(round_up(filled, multiple)), filled, step)

    def padded(self, multiple: int = 4) -> "PackedAxis":
        return self.of(self.filled, self.step, multiple)


@device_function
def peel(axis: PackedAxis, index: int, offset: int, is_filled: bool) -> tuple[int, int, bool]:
    """Take the innermost axis off an index, and add its part to the offset in the array."""
    index, entry = fast_divmod(index, axis.length)
    return index, int32(offset + entry * axis.step), is_filled & (entry < axis.filled)


@kernel
def pack(
    array: Pointer, copy: Pointer, count: int, start: int, axes: tuple[PackedAxis, ...]
) -> None:
    index, zero = int32(cuda.grid(1)), zero_for(copy)
    if index < count:
        inner = peel(axes[3], *peel(axes[4], *peel(axes[5], index, start, True)))
        _, offset, is_filled = peel(axes[0], *peel(axes[1], *peel(axes[2], *inner)))
        write(copy, index, like(zero, read(array, offset)) if is_filled else zero)


class PackedCopy:
    """One such copy. Its axes go from the outermost to the innermost."""

    def __init__(self, axes: Sequence[PackedAxis], dtype: np.dtype, start: int = 0) -> None:
        self.size, self.dtype = prod(axis.length.value for axis in axes), dtype
        self.nbytes, self.key = self.size * dtype.itemsize, (dtype, start, *axes)
        every_axis = (PackedAxis.of(1, 0),) * (AXES - len(axes)) + tuple(axes)
        self.launch = GpuLaunch.for_each(self.size, pack, *as_int32((start, every_axis)))

    def of(self, runtime: Runtime, array: DeviceArray) -> DeviceArray:
        copy = runtime.empty(self.size, self.dtype)
        runtime.launch(self.launch, array, copy)
        return copy


class WeightAxes(NamedTuple):
    """The weights of one plain convolution. An algorithm chooses their order and their padding."""

    group: PackedAxis
    taps: list[PackedAxis]  # depth, height and width
    channel: PackedAxis
    filter: PackedAxis


WeightOrder = Callable[[WeightAxes], list[PackedAxis]]


def filters_innermost(axes: WeightAxes) -> list[PackedAxis]:
    """`[group, tap, channel, filter]`, the last two padded with zeros to multiples of four."""
    return [axes.group, *axes.taps, axes.channel.padded(), axes.filter.padded()]


def weight_packing(
    task: Task, phases: tuple[StridePhase, ...], order: WeightOrder, dtype: np.dtype
) -> PackedCopy:
    weight, groups = ConvTensors.of(task).factor, task.problem.groups
    start, taps = 0, []
    for phase, step in zip(phases, weight.steps[2:], strict=True):
        start += phase.taps.start * step
        # A lone tap needs no step, and its step might not fit in 32 bits.
        taps.append(PackedAxis.of(len(phase.taps), phase.taps.step * step if phase.taps[1:] else 0))
    outputs = PackedAxis.of(weight.shape[0] // groups, weight.steps[0])
    inputs = PackedAxis.of(weight.shape[1], weight.steps[1])
    channel, filter_ = (outputs, inputs) if task.pass_ is Pass.CONV_INPUT else (inputs, outputs)
    group = PackedAxis.of(groups, outputs.filled * outputs.step)
    return PackedCopy(order(WeightAxes(group, taps, channel, filter_)), dtype, start)
