"""Plan the forward pass or the input gradient as plain convolutions, one for each stride phase.

    pack the weights, phase after phase, in one launch
    for each phase:                     # the forward pass has only one
        launch the algorithm's kernel on the weights of the phase's taps

`core/phases.py` explains the phases.
"""

from collections.abc import Callable
from itertools import product
from math import prod

import numpy as np

from numbaconv.core.phases import StridePhase, stride_phases
from numbaconv.core.task import NO_EPILOGUE, Extras, Pass, Plan, Planner, Task
from numbaconv.cuda.common.epilogue import KernelEpilogue
from numbaconv.cuda.common.fast_divmod import FastDivmod
from numbaconv.cuda.common.layout import Tensor
from numbaconv.cuda.common.vectors import round_up
from numbaconv.cuda.conv.geometry import three_windows
from numbaconv.cuda.conv.operands import ConvArrays, ConvTensors
from numbaconv.cuda.conv.packing import PackedWeights, WeightOrder, filters_innermost
from numbaconv.cuda.conv.plain_conv import PlainAxis, PlainConv
from numbaconv.cuda.conv.results import PlainArrays
from numbaconv.cuda.conv.split_k import finish_launch
from numbaconv.cuda.runtime.aliases import DeviceArray
from numbaconv.cuda.runtime.launch import GpuLaunch, NullPointer, Runtime


def by_pass(forward: Planner, weight_gradient: Planner) -> dict[Pass, Planner]:
    """A tuned algorithm's planners. That of the forward pass also serves the input gradient."""
    return {Pass.CONV: forward, Pass.CONV_INPUT: forward, Pass.CONV_WEIGHT: weight_gradient}


def list_phases(task: Task) -> list[tuple[StridePhase, ...]]:
    """Each plain convolution of a task, as its taps and its results' pixels along each axis."""
    axes = zip(three_windows(task.problem), _result_of(task).shape[2:], strict=True)
    if task.pass_ is Pass.CONV_INPUT:
        phases = ([each for each in stride_phases(*axis) if each.pixels] for axis in axes)
        return list(product(*phases))
    return [tuple(StridePhase(range(w.size), range(n), -w.before, w.dilation) for w, n in axes)]


def _result_of(task: Task) -> Tensor:
    """A weight gradient is described by its forward pass, whose result is laid out as `dy` is."""
    tensors = ConvTensors.of(task)
    return tensors.factor if task.pass_ is Pass.CONV_WEIGHT else tensors.result


def _plain_axis(phase: StridePhase, stride: int, length: int, step: int) -> PlainAxis:
    outputs, taps = FastDivmod.of(len(phase.pixels)), FastDivmod.of(len(phase.taps))
    step = step * phase.pixels.step if outputs.value > 1 else 0  # or it might not fit in 32 bits
    return PlainAxis(outputs, taps, stride, phase.dilation, phase.origin, length, step)


def plain_conv(task: Task, phases: tuple[StridePhase, ...]) -> PlainConv:
    source, result, groups = ConvTensors.of(task).source, _result_of(task), task.problem.groups
    is_gradient, windows = task.pass_ is Pass.CONV_INPUT, three_windows(task.problem)
    strides, steps = [1 if is_gradient else each.stride for each in windows], result.steps[2:]
    depth, height, width = map(_plain_axis, phases, strides, source.shape[2:], steps)
    channels, filters = source.shape[1] // groups, result.shape[1] // groups
    image_outputs = prod(len(phase.pixels) for phase in phases)
    tap_count = prod(len(phase.taps) for phase in phases)
    return PlainConv(
        depth,
        height,
        width,
        outputs=task.problem.batch * image_outputs,
        image_outputs=image_outputs,
        taps=tap_count,
        groups=groups,
        channels=channels,
        padded_channels=FastDivmod.of(round_up(channels)),
        window_size=tap_count * round_up(channels),
        filters=filters,
        padded_filters=round_up(filters),
        source=source.flat_steps,
        result=result.flat_steps,
        result_start=sum(each.pixels.start * steps[axis] for axis, each in enumerate(phases)),
        stores_vec4=result.flat_steps.channel == 1 and filters % 4 == 0,
    )


def forward_conv(task: Task) -> PlainConv:
    """For a weight gradient: the forward pass, with `dy` in the place of its result."""
    return plain_conv(task, *list_phases(task))


def plan_phases(
    task: Task,
    launch_for: Callable[[PlainConv, int], GpuLaunch],
    weight_order: WeightOrder = filters_innermost,
    count_splits: Callable[[PlainConv], int] = lambda conv: 1,
    packed_dtype: np.dtype | None = None,
) -> Plan:
    """`launch_for(conv, splits)` launches a kernel whose first argument is a `PlainArrays`.

    With more than one split (see `split_k.py`), its result is `[split, image, channel, pixel]`.
    """
    result, phases = ConvTensors.of(task).result, list_phases(task)
    size, sum_dtype = prod(result.shape), result.zero.dtype
    dtype = sum_dtype if packed_dtype is None else packed_dtype
    convs = [plain_conv(task, phase) for phase in phases]
    packing = PackedWeights(task, weight_order, dtype, three_windows(task.problem))
    spans = [packing.span_of(phase) for phase in phases]
    # A stride wider than the window leaves pixels that no tap reaches.
    has_gaps = sum(conv.outputs for conv in convs) * result.shape[1] < size
    splits = 1 if has_gaps or len(convs) > 1 else count_splits(convs[0])
    launches = [launch_for(conv, splits) for conv in convs]
    finish = finish_launch(result, 0 if has_gaps else splits)

    def run(runtime: Runtime, given: ConvArrays, extras: Extras) -> None:
        def convolve(sums: DeviceArray, then: KernelEpilogue) -> None:
            weights = packing.cached(runtime, given.factor, extras)
            for span, launch in zip(spans, launches, strict=True):
                own = weights[span] if span.start else weights  # a slice costs the host time
                runtime.launch(launch, PlainArrays(given.source, own, sums, then))

        epilogue = KernelEpilogue.of(given.result, given.bias, extras.epilogue)
        if has_gaps:  # start every pixel as a sum of no terms
            runtime.launch(finish, NullPointer(sum_dtype), given.result, epilogue)
        if splits == 1:
            convolve(given.result, epilogue)
        else:
            partial_sums = runtime.empty(splits * size, sum_dtype)
            convolve(partial_sums, KernelEpilogue.of(partial_sums, None, NO_EPILOGUE))
            runtime.launch(finish, partial_sums, given.result, epilogue)

    partial_bytes = splits * size * sum_dtype.itemsize if splits > 1 else 0
    return Plan(run, packing.nbytes + partial_bytes, fuses_epilogue=True)
