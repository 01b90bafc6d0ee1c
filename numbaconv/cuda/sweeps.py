"""The forward pass and the input gradient as sweeps, which is all that a tuned kernel sees.

A sweep is a plain correlation: tap `t` of output `o` reads `o * stride + t * dilation + origin` of
the source, or zero outside it. The forward pass is one sweep. The input gradient is one for each
phase of the stride, with that phase's taps reversed, so that no zeros are ever inserted.
"""

from collections.abc import Callable, Iterator
from itertools import product
from math import gcd, prod
from typing import Any, NamedTuple

from numbaconv import arrays
from numbaconv.algorithm import Pass, Plan, Planner, Task
from numbaconv.cuda.intrinsics import like, read, write, zero_for
from numbaconv.cuda.launch import Launch, Runtime
from numbaconv.cuda.layout import Layout, element_at
from numbaconv.cuda.padding import conv_axes
from numbaconv.cuda.quads import Divisor, Quad, divide, int32, is_below, load_apart, store
from numbaconv.cuda.rearrange import Span, rearrangement
from numbaconv.cuda.toolchain import cuda, device_function, kernel
from numbaconv.indexing import ConvAxis
from numbaconv.problem import ConvProblem
from numbaconv.window import ceil_div


class SweepAxis(NamedTuple):
    outputs: Divisor
    taps: Divisor
    stride: int
    dilation: int
    origin: int
    length: int  # of the source
    target_step: int  # between two outputs, in memory


class Sweep(NamedTuple):
    axes: tuple[SweepAxis, SweepAxis, SweepAxis]
    outputs: int  # over the whole batch
    groups: int
    channels: int  # of the source, in a group
    padded_channels: Divisor  # the same, in whole quads
    columns: int  # channels of the target, in a group
    padded_columns: int
    source: Layout
    target: Layout
    target_start: int
    stores_quads: int
    has_bias: int

    @property
    def loads_quads(self) -> bool:
        return self.source.channel_step == 1 and self.channels % 4 == 0

    @property
    def taps(self) -> int:
        return prod(axis.taps.value for axis in self.axes)

    @property
    def entries(self) -> int:
        """The rows of a group's packed weights."""
        return self.taps * self.padded_channels.value


class Phase(NamedTuple):
    """One axis of a sweep, with the weights' taps and the target's cells that it uses."""

    taps: range
    cells: range
    stride: int
    dilation: int
    origin: int
    length: int


def whole_quads(count: int) -> int:
    return ceil_div(count, 4) * 4


def _phases(axis: ConvAxis, backward: bool) -> Iterator[Phase]:
    if not backward:
        geometry = axis.stride, axis.dilation, -axis.before, axis.length
        yield Phase(range(axis.taps), range(axis.outputs), *geometry)
        return
    common = gcd(axis.stride, axis.dilation)
    period = axis.stride // common  # taps this far apart serve the same cells
    for first_tap in range(min(period, axis.taps)):
        taps = range(first_tap, axis.taps, period)[::-1]
        cells = range(
            (first_tap * axis.dilation - axis.before) % axis.stride, axis.length, axis.stride
        )
        origin = (cells.start + axis.before - taps.start * axis.dilation) // axis.stride
        if cells:
            yield Phase(taps, cells, 1, axis.dilation // common, origin, axis.outputs)


def list_sweeps(
    problem: ConvProblem, backward: bool, source: Layout, target: Layout, has_bias: bool = False
) -> Iterator[tuple[Sweep, tuple[range, ...]]]:
    """Each sweep, and the taps that it takes along each axis."""
    axes = conv_axes(problem)
    height, width = (axis.length if backward else axis.outputs for axis in axes[1:])
    steps = height * width * target.cell_step, width * target.cell_step, target.cell_step
    channels, columns = source.channels // problem.groups, target.channels // problem.groups
    for phases in product(*(_phases(axis, backward) for axis in axes)):
        depth, rows, line = (
            SweepAxis(
                Divisor.of(len(phase.cells)),
                Divisor.of(len(phase.taps)),
                *phase[2:],
                step * phase.cells.step if len(phase.cells) > 1 else 0,
            )
            for phase, step in zip(phases, steps, strict=True)
        )
        sweep = Sweep(
            axes=(depth, rows, line),
            outputs=problem.batch * prod(len(phase.cells) for phase in phases),
            groups=problem.groups,
            channels=channels,
            padded_channels=Divisor.of(whole_quads(channels)),
            columns=columns,
            padded_columns=whole_quads(columns),
            source=source,
            target=target,
            target_start=sum(
                phase.cells.start * step for phase, step in zip(phases, steps, strict=True)
            ),
            stores_quads=target.channel_step == 1 and columns % 4 == 0,
            has_bias=has_bias,
        )
        yield sweep, tuple(phase.taps for phase in phases)


@device_function
def locate_output(sweep: Sweep, output: int) -> tuple[int, int, int, int]:
    """An output's image, layer, row and column."""
    line, column = divide(output, sweep.axes[2].outputs)
    plane, row = divide(line, sweep.axes[1].outputs)
    image, layer = divide(plane, sweep.axes[0].outputs)
    return image, layer, row, column


@device_function
def source_offset(sweep: Sweep, place: tuple[int, int, int, int], tap: int) -> tuple[int, bool]:
    """Where channel 0 under a tap of an output lies in the source, and whether it is inside."""
    depth, height, width = sweep.axes
    image, layer, row, column = place
    tap_line, tap_column = divide(tap, width.taps)
    tap_layer, tap_row = divide(tap_line, height.taps)
    z = int32(layer * depth.stride + tap_layer * depth.dilation + depth.origin)
    y = int32(row * height.stride + tap_row * height.dilation + height.origin)
    x = int32(column * width.stride + tap_column * width.dilation + width.origin)
    cell = int32(int32(z * height.length + y) * width.length + x)
    is_inside = is_below(z, depth.length) & is_below(y, height.length) & is_below(x, width.length)
    return int32(image * sweep.source.outer_step + cell * sweep.source.cell_step), is_inside


@device_function
def target_offset(sweep: Sweep, place: tuple[int, int, int, int]) -> int:
    depth, height, width = sweep.axes
    image, layer, row, column = place
    inside = layer * depth.target_step + row * height.target_step + column * width.target_step
    return int32(sweep.target_start + image * sweep.target.outer_step + inside)


@device_function
def bias_quad(bias: Any, sweep: Sweep, group: int, column: int, zero: Any) -> Quad:
    offset, count = int32(group * sweep.columns + column), int32(sweep.columns - column)
    return load_apart(bias, offset, 1, count, sweep.has_bias != 0, zero)


@device_function
def store_output(
    target: Any, sweep: Sweep, place: tuple[int, int, int, int], group: int, column: int, quad: Quad
) -> None:
    """Store four channels of one output, or as many of them as the group has."""
    step = sweep.target.channel_step
    offset = int32(target_offset(sweep, place) + (group * sweep.columns + column) * step)
    store(target, offset, step, int32(sweep.columns - column), sweep.stores_quads, quad)


@kernel
def fill(bias: Any, target: Any, count: int, has_bias: int, layout: Layout) -> None:
    """Cells that no tap reaches belong to no sweep. They get the bias alone."""
    index, zero = cuda.grid(1), zero_for(target)
    if index < count:
        channel = element_at(layout, index)[1]
        write(target, index, like(zero, read(bias, channel)) if has_bias else zero)


def by_sweeps(launch_for: Callable[[Sweep, Task, int], Launch], one_group: bool = False) -> Planner:
    """Plan a pass as a launch for each sweep: `kernel(source, packed, bias, target)`.

    `packed` is `[group, tap, channel, column]`, the last two padded with zeros to whole quads.
    With `one_group`, for a weight of one channel per group, it is `[tap, group]`.
    """

    def plan(task: Task, multiprocessors: int) -> Plan:
        problem: ConvProblem = task.problem
        backward, has_bias = task.pass_ is Pass.CONV_INPUT, len(task.operands) > 2
        shapes = [problem.input_shape, problem.output_shape][:: -1 if backward else 1]
        source, target = map(Layout.of, shapes, (task.operands[0], task.results[0]))
        weight = Layout.of(problem.weight_shape, task.operands[1])
        dtype = arrays.sum_dtype(task.results[0].dtype)
        steps, covered = [], 0
        for sweep, taps in list_sweeps(problem, backward, source, target, has_bias):
            start, spans = _weight_spans(problem, weight, taps, backward, one_group)
            steps.append((rearrangement(start, spans), launch_for(sweep, task, multiprocessors)))
            covered += sweep.outputs * target.channels
        gaps = Launch.for_each(prod(shapes[1]), fill, has_bias, target)
        size = max((packing.constants[0] for packing, _ in steps), default=1)

        def run(runtime: Runtime, source: Any, weight: Any, *rest: Any) -> None:
            bias, target = (weight, *rest)[-2:]  # with no bias, the weight stands in
            if covered < target.size:
                runtime.launch(gaps, bias, target)
            packed = runtime.empty(size, dtype)
            for packing, correlation in steps:
                runtime.launch(packing, weight, packed)
                runtime.launch(correlation, source, packed, bias, target)

        return Plan(run, size * dtype.itemsize)

    return plan


def _weight_spans(
    problem: ConvProblem, weight: Layout, taps: tuple[range, ...], backward: bool, one_group: bool
) -> tuple[int, list[Span]]:
    _, height, width = (axis.taps for axis in conv_axes(problem))
    steps = height * width * weight.cell_step, width * weight.cell_step, weight.cell_step
    pairs = [*zip(taps, steps, strict=True)]
    start = sum(own.start * step for own, step in pairs)
    spans = [Span.of(len(own), own.step * step if len(own) > 1 else 0) for own, step in pairs]
    if one_group:
        return start, [*spans, Span.of(problem.groups, weight.outer_step, whole_quads)]
    filters = problem.out_channels // problem.groups
    outputs = Span.of(filters, weight.outer_step, whole_quads)
    inputs = Span.of(weight.channels, weight.channel_step, whole_quads)
    groups = Span.of(problem.groups, filters * weight.outer_step)
    return start, [groups, *spans, *((outputs, inputs) if backward else (inputs, outputs))]
