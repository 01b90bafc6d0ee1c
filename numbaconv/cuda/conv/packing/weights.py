"""The weights of a forward pass or an input gradient, in the order that an algorithm asks for."""

from collections.abc import Callable
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core.phases import StridePhase, stride_phases
from numbaconv.core.task import Extras, Pass, Task
from numbaconv.core.window import Window
from numbaconv.cuda.conv.operands import ConvTensors
from numbaconv.cuda.conv.packing.tap_order import TapOrder
from numbaconv.cuda.conv.packing.tiling import PackedAxis, count_elements
from numbaconv.cuda.conv.packing.transpose import PackedCopy
from numbaconv.cuda.runtime.aliases import DeviceArray
from numbaconv.cuda.runtime.launch import Runtime


class WeightAxes(NamedTuple):
    """An algorithm chooses the order of these, and pads any but the taps."""

    group: PackedAxis
    taps: list[PackedAxis]  # one axis, through depth, height and width
    channel: PackedAxis
    filter: PackedAxis


WeightOrder = Callable[[WeightAxes], list[PackedAxis]]


def filters_innermost(axes: WeightAxes) -> list[PackedAxis]:
    """`[group, tap, channel, filter]`, the last two padded with zeros to multiples of four."""
    return [axes.group, *axes.taps, axes.channel.padded(), axes.filter.padded()]


class PackedWeights(PackedCopy):
    """The packed weights of each plain convolution of a task, one after another.

    Given its three `windows`, an input gradient's taps are sorted by stride phase, which with a
    stride of one flips the filter. Otherwise the taps keep their order.
    """

    def __init__(
        self, task: Task, order: WeightOrder, dtype: np.dtype, windows: tuple[Window, ...] = ()
    ) -> None:
        weight, groups = ConvTensors.of(task).factor, task.problem.groups
        taps = PackedAxis.of(prod(weight.shape[2:]), weight.flat_steps.pixel)
        outputs = PackedAxis.of(weight.shape[0] // groups, weight.steps[0])
        inputs = PackedAxis.of(weight.shape[1], weight.steps[1])
        group = PackedAxis.of(groups, outputs.filled * outputs.step)
        is_gradient = task.pass_ is Pass.CONV_INPUT
        channel, filter_ = (outputs, inputs) if is_gradient else (inputs, outputs)
        axes = order(WeightAxes(group, [taps], channel, filter_))
        self._spans: dict[tuple[range, ...], slice] = {}
        if not (is_gradient and windows and taps.filled > 1):
            super().__init__(axes, dtype)
            return
        place = [axis is taps for axis in axes].index(True)
        outer, inner = count_elements(axes[:place]), count_elements(axes[place + 1 :])
        super().__init__(axes, dtype, TapOrder.by_phase(windows, outer, inner), place + 1)
        start = 0
        for phases in product(*(stride_phases(window, 0) for window in windows)):
            stop = start + outer * prod(len(phase.taps) for phase in phases) * inner
            self._spans[_taps_of(phases)], start = slice(start, stop), stop

    def cached(self, runtime: Runtime, weight: DeviceArray, extras: Extras) -> DeviceArray:
        """The copy that a frozen layer has kept, or else a new one."""

        def pack() -> DeviceArray:
            packed = self.of(runtime, weight)
            if extras.weight_cache is not None:  # a later call may use it on another stream
                runtime.synchronize()
            return packed

        return extras.cached(self.key, pack)

    def span_of(self, phases: tuple[StridePhase, ...]) -> slice:
        """The part of the copy that one plain convolution reads."""
        return self._spans[_taps_of(phases)] if self._spans else slice(self.size)


def _taps_of(phases: tuple[StridePhase, ...]) -> tuple[range, ...]:
    return tuple(phase.taps for phase in phases)
