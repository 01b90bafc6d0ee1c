"""The forward pass and the input gradient as sweeps, which is all that a tuned kernel sees.

A sweep is a plain correlation: tap `t` of output `o` reads `o * stride + t * dilation + origin` of
the source, or zero outside it. The forward pass is one sweep. The input gradient is one for each
phase of the stride, with that phase's taps reversed, so that no zeros are ever inserted.
"""

from collections.abc import Iterator
from itertools import product
from math import gcd, prod
from typing import Any, NamedTuple

from numbaconv.core.formulas.primitives import positive_part, where_positive
from numbaconv.core.indexing import ConvAxis
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Epilogue
from numbaconv.core.window import ceil_div
from numbaconv.cuda.intrinsics import like, read
from numbaconv.cuda.layout import Layout
from numbaconv.cuda.padding import conv_axes
from numbaconv.cuda.quads import Divisor, Quad, divide, int32, is_below, load_apart, store
from numbaconv.cuda.toolchain import device_function

ADDS, RECTIFIES, MASKS = 1, 2, 4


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
    stages: int = 0  # of the epilogue
    slices: int = 1  # of the depth; each has a target of its own, of `slice_size`
    slice_size: int = 0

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


def stages_of(epilogue: Epilogue) -> int:
    """An epilogue as kernels take it: a bit for each of its stages."""
    adds, masks = epilogue.addend is not None, epilogue.gate is not None
    return ADDS * adds + RECTIFIES * epilogue.relu + MASKS * masks


@device_function
def finished(value: Any, target: tuple, offset: int, stages: int) -> Any:
    """A result after the epilogue. `target` is the array for it, the addend and the gate."""
    if stages & ADDS:
        value += like(value, read(target[1], offset))
    if stages & RECTIFIES:
        value = positive_part(value)
    if stages & MASKS:
        value = where_positive(value, like(value, read(target[2], offset)))
    return value


@device_function
def store_output(
    target: tuple, sweep: Sweep, offset: int, group: int, column: int, quad: Quad
) -> None:
    """Store four channels of the output at `offset`, or as many of them as the group has."""
    step, count = sweep.target.channel_step, int32(sweep.columns - column)
    offset, stages = int32(offset + (group * sweep.columns + column) * step), sweep.stages
    if stages:
        quad = (
            finished(quad[0], target, offset, stages if count > 0 else 0),
            finished(quad[1], target, int32(offset + step), stages if count > 1 else 0),
            finished(quad[2], target, int32(offset + 2 * step), stages if count > 2 else 0),
            finished(quad[3], target, int32(offset + 3 * step), stages if count > 3 else 0),
        )
    store(target[0], offset, step, count, sweep.stores_quads, quad)
