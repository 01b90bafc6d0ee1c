"""Plan the forward pass or the input gradient as a launch for each sweep."""

from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Pass, Plan, Planner, Task
from numbaconv.cuda.intrinsics import like, read, write, zero_for
from numbaconv.cuda.launch import Launch, Runtime
from numbaconv.cuda.layout import Layout, element_at
from numbaconv.cuda.padding import conv_axes
from numbaconv.cuda.rearrange import Span, rearrangement
from numbaconv.cuda.sweeps import Sweep, finished, list_sweeps, stages_of, whole_quads
from numbaconv.cuda.toolchain import cuda, kernel

Order = Callable[[Span, list[Span], Span, Span], list[Span]]


def by_row(groups: Span, taps: list[Span], channels: Span, columns: Span) -> list[Span]:
    """Weights as `[group, tap, channel, column]`, the last two padded with zeros to whole quads."""
    return [groups, *taps, channels, columns]


def by_tap(groups: Span, taps: list[Span], channels: Span, columns: Span) -> list[Span]:
    """Weights of one channel per group, as `[tap, group]`."""
    return [*taps, Span.of(groups.filled, groups.step, whole_quads)]


@kernel
def add_up(
    slices: Any,
    bias: Any,
    target: tuple,
    count: int,
    total: int,
    has_bias: int,
    stages: int,
    layout: Layout,
) -> None:
    """The bias plus the slices' sums. With no slices, it fills the cells that no tap reaches."""
    index, zero = cuda.grid(1), zero_for(target[0])
    if index < count:
        value = like(zero, read(bias, element_at(layout, index)[1])) if has_bias else zero
        for position in range(index, total, count):
            value += like(zero, read(slices, position))
        write(target[0], index, finished(value, target, index, stages))


def by_sweeps(
    launch_for: Callable[[Sweep, Task, int], Launch],
    order: Order = by_row,
    count_slices: Callable[[Sweep, int], int] = lambda sweep, multiprocessors: 1,
    packed_dtype: np.dtype | None = None,
) -> Planner:
    """The kernel is `kernel(source, packed, bias, (target, addend, gate))`.

    Where a lone sweep is too small to fill the GPU, slices of its depth run side by side.
    """

    def plan(task: Task, multiprocessors: int) -> Plan:
        problem: ConvProblem = task.problem
        backward, has_bias = task.pass_ is Pass.CONV_INPUT, len(task.operands) > 2
        shapes = [problem.input_shape, problem.output_shape][:: -1 if backward else 1]
        source, layout = map(Layout.of, shapes, (task.operands[0], task.results[0]))
        weight, count = Layout.of(problem.weight_shape, task.operands[1]), prod(shapes[1])
        sum_dtype = arrays.sum_dtype(task.results[0].dtype)
        dtype = sum_dtype if packed_dtype is None else packed_dtype
        sweeps = list(list_sweeps(problem, backward, source, layout, has_bias))
        packings = [_packing(problem, weight, taps, backward, order) for _, taps in sweeps]
        has_gaps = sum(sweep.outputs for sweep, _ in sweeps) * layout.channels < count
        slices = 1 if has_gaps or len(sweeps) > 1 else count_slices(sweeps[0][0], multiprocessors)
        partial_size = slices * count * (slices > 1)

        @cache
        def launches(stages: int) -> tuple[list[Launch], Launch]:
            own: dict[str, Any] = (
                {"slices": slices, "slice_size": count, "has_bias": False}
                if slices > 1
                else {"stages": stages}
            )
            ending = Launch.for_each(count, add_up, partial_size, has_bias, stages, layout)
            return [
                launch_for(sweep._replace(**own), task, multiprocessors) for sweep, _ in sweeps
            ], ending

        def pack(runtime: Runtime, packing: Launch, weight: Any, store: dict) -> Any:
            key = dtype, packing.constants
            if key not in store:
                packed = runtime.empty(packing.constants[0], dtype)
                runtime.launch(packing, weight, packed)
                store[key] = packed
            return store[key]

        def run(runtime: Runtime, *given: Any, extras: Extras) -> None:
            # The weight stands in for a missing bias, and the result for a missing addend or gate.
            (source, weight), (bias, result) = given[:2], given[-2:]
            epilogue, store = extras.epilogue, extras.weight_cache
            others = (result if each is None else each for each in (epilogue.addend, epilogue.gate))
            target = destination = result, *others
            correlations, ending = launches(stages_of(epilogue))
            if has_gaps:
                runtime.launch(ending, bias, bias, target)
            if slices > 1:
                destination = (runtime.empty(partial_size, sum_dtype),) * 3
            for packing, correlation in zip(packings, correlations, strict=True):
                packed = pack(runtime, packing, weight, {} if store is None else store)
                runtime.launch(correlation, source, packed, bias, destination)
            if slices > 1:
                runtime.launch(ending, destination[0], bias, target)

        packed_size = sum(sorted(packing.constants[0] for packing in packings)[-2:])
        workspace_bytes = packed_size * dtype.itemsize + partial_size * sum_dtype.itemsize
        return Plan(run, workspace_bytes, fuses_epilogue=True)

    return plan


def _packing(
    problem: ConvProblem, weight: Layout, taps: tuple[range, ...], backward: bool, order: Order
) -> Launch:
    _, height, width = (axis.taps for axis in conv_axes(problem))
    steps = height * width * weight.cell_step, width * weight.cell_step, weight.cell_step
    pairs = [*zip(taps, steps, strict=True)]
    start = sum(own.start * step for own, step in pairs)
    spans = [Span.of(len(own), own.step * step if len(own) > 1 else 0) for own, step in pairs]
    filters = problem.out_channels // problem.groups
    outputs = Span.of(filters, weight.outer_step, whole_quads)
    inputs = Span.of(weight.channels, weight.channel_step, whole_quads)
    groups = Span.of(problem.groups, filters * weight.outer_step)
    return rearrangement(
        start, order(groups, spans, *((outputs, inputs) if backward else (inputs, outputs)))
    )
