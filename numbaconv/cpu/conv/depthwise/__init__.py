"""Depthwise convolutions, and others whose groups are narrower than a vector.

A matrix product for each group would leave most lanes empty. Here the lanes run across the groups:
each has a channel of the result, and fetches its own group's source channels.

    vectors.py   which channels share a vector, and the weights in that order
    patches.py   the results that are held in registers, and the addresses of their pixels
    kernels.py   the loops
"""

from math import isqrt, prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.indexing import PoolAxis
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.core.window import Window, ceil_div
from numbaconv.cpu import simd
from numbaconv.cpu.common.blocking import four_axes, source_and_target
from numbaconv.cpu.common.channelwise.items import ChannelBlocks, Channelwise
from numbaconv.cpu.common.epilogue import flat_epilogue
from numbaconv.cpu.common.padding import without_modes
from numbaconv.cpu.conv.depthwise.kernels import correlating, summing
from numbaconv.cpu.conv.depthwise.patches import Buffers, Geometry, Pattern, run_length
from numbaconv.cpu.conv.depthwise.vectors import ChannelVectors, group_sizes
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result, new_flags, unless
from numbaconv.cpu.runtime.workspace import Buffer, Workspace

WIDEST, MOST_TAPS, LONGEST_STRIDE = 160, 2**12, 16
BLOCK_VECTORS = 4  # of channels, where planes are transposed. They share the table of addresses.
SPLIT_OUTPUTS = 2**14  # in a partial sum of the weight gradient: few enough to keep its error down
# Each width, stride and dilation is compiled anew. With few groups, little work cannot repay that.
FEW_GROUPS, LEAST_MACS = 4, 2**20


def rejects(task: Task) -> str | None:
    problem: ConvProblem = task.problem
    channels, _ = group_sizes(task)
    if channels > _lanes(task) or (
        problem.groups == 1 and problem.in_channels * problem.out_channels > 1
    ):
        return "it needs several groups, each with no more source channels than a vector has lanes"
    width, taps = problem.windows[-1], channels * prod(problem.weight_shape[2:])
    if width.size > WIDEST or width.stride > LONGEST_STRIDE or taps > MOST_TAPS:
        return "the filter, or its stride, is too large"
    return _channelwise(without_modes(task)).rejection()


def prefers(task: Task) -> bool:
    problem: ConvProblem = task.problem
    if problem.groups < FEW_GROUPS and problem.macs < LEAST_MACS:
        return False
    (_, filters), lanes = group_sizes(task), _lanes(task)
    # Wide planes need no transposing to fill a vector, if the stride lets `stencil` take them.
    is_wide = problem.lengths[-1] >= 2 * lanes and all(each.stride == 1 for each in problem.windows)
    fewest = lanes if is_wide and not task.operands[0].channels_last else lanes // 2
    return problem.groups > 1 and problem.groups * filters >= fewest and filters <= lanes


def plan(task: Task, threads: int) -> Plan:
    planner = _plan_weight_gradient if task.pass_ is Pass.CONV_WEIGHT else _plan_correlation
    return _in_one_order(planner(task, threads), task)


def _plan_correlation(task: Task, threads: int) -> Plan:
    pattern, vectors, geometry, workspace = _lay_out(task, threads)
    launch, dtype = Launch(correlating(pattern), geometry, workspace), vectors.dtype

    def run(*given: np.ndarray, extras: Extras) -> None:
        source, *weight_and_bias, target = given
        key = "depthwise", dtype, pattern.is_planar
        packed = extras.cached(key, lambda: vectors.pack(*weight_and_bias))
        launch(
            flat_operand(source), packed, flat_result(target), flat_epilogue(extras.epilogue, dtype)
        )

    fuses = not pattern.is_planar and task.results[0].dtype == dtype
    return Plan(run, workspace.bytes + vectors.size * dtype.itemsize, None, fuses)


def _plan_weight_gradient(task: Task, threads: int) -> Plan:
    pattern, vectors, geometry, workspace = _lay_out(task, threads)
    outputs = prod(task.problem.output_shape) // task.problem.out_channels
    split_bytes = vectors.size * vectors.dtype.itemsize
    needed = ceil_div(outputs, max(SPLIT_OUTPUTS, 4 * isqrt(outputs)))
    splits = ceil_div(needed, workspace.parts) * workspace.parts
    splits = min(splits, geometry.items.total, limits.affordable(split_bytes))
    usual = Launch(summing(pattern, is_literal=False), geometry, workspace)

    def add_up(launch: Launch, x: np.ndarray, dy: np.ndarray, dweight: np.ndarray) -> np.ndarray:
        sums = arrays.empty_beside(x, (splits * vectors.size,), Format(vectors.dtype))
        launch(flat_operand(x), flat_operand(dy), sums)
        vectors.unpack(sums, dweight, has_non_finite := new_flags(x))
        return has_non_finite

    def by_definition(*given: np.ndarray) -> None:
        add_up(Launch(summing(pattern, is_literal=True), geometry, workspace), *given)

    def run(*given: np.ndarray, extras: Extras) -> None:
        unless(add_up(usual, *given), lambda: None, by_definition, *given)

    return Plan(run, workspace.bytes + splits * split_bytes)


def _lay_out(
    task: Task, threads: int
) -> tuple[Pattern, ChannelVectors, Geometry, Workspace[Buffers]]:
    problem: ConvProblem = task.problem
    split, (channels, filters) = _channelwise(task), group_sizes(task)
    width = problem.windows[-1]._replace(before=0, after=0)
    pattern = Pattern(
        width,
        run_length(split.lengths[2]),
        not split.is_forward,
        channels * filters > 1,
        split.is_planar,
    )
    vectors = ChannelVectors(task, split.blocks.groups, threads)
    parts = limits.parts_for(prod(problem.input_shape) * limits.MOVE_COST + problem.macs, threads)
    items, run_buffer = split.cut(parts, split.lengths, patch=2 * pattern.results)
    _, layer_taps, row_taps, _ = four_axes(1, problem.weight_shape[2:], 1)
    geometry = Geometry(
        items,
        vectors.table,
        vectors.in_block,
        vectors.picks,
        channels,
        layer_taps,
        row_taps,
        vectors.pitch,
    )
    pixel = Buffer(max(split.blocks.pitches), np.float64, is_zeroed=True)  # of any dtype
    workspace = Workspace(
        Buffers,
        parts,
        **dict.fromkeys(("source", "target"), run_buffer),
        **dict.fromkeys(("zeros", "scratch"), pixel),
        tap_rows=Buffer(layer_taps * row_taps),
        lines=Buffer(layer_taps * row_taps * 2),
        pixels=Buffer(layer_taps * row_taps * 2 * len(pattern.columns)),
        results=Buffer(2 * pattern.results),
    )
    return pattern, vectors, geometry, workspace


def _lanes(task: Task) -> int:
    return simd.lanes(arrays.sum_dtype(task.results[0].dtype).itemsize)


def _channelwise(task: Task) -> Channelwise:
    problem: ConvProblem = task.problem
    windows = four_axes(Window(), problem.windows, Window())
    lengths = four_axes(1, problem.lengths, 1)
    axes = tuple(
        PoolAxis(length, w.output_size(length), False, w.span, w.stride, w.dilation, w.before, 0, 0)
        for w, length in zip(windows[1:], lengths[1:], strict=True)
    )
    form = Format(arrays.sum_dtype(task.results[0].dtype), task.operands[0].channels_last)
    sizes = problem.in_channels // problem.groups, problem.out_channels // problem.groups
    groups = (
        problem.groups
        if form.channels_last
        else min(BLOCK_VECTORS * max(_lanes(task) // max(sizes), 1), problem.groups)
    )
    blocks = ChannelBlocks(problem.batch, problem.groups, groups, sizes)
    return Channelwise(axes, blocks, form, task.pass_ is not Pass.CONV_INPUT)


def _in_one_order(inner: Plan, task: Task) -> Plan:
    """The kernels walk both activations in the first's memory order, so the other may be copied."""
    is_weight, (_, shape) = task.pass_ is Pass.CONV_WEIGHT, source_and_target(task)
    other = task.operands[1] if is_weight else task.results[0]
    if other.channels_last == task.operands[0].channels_last:
        return inner
    form = other._replace(channels_last=not other.channels_last)

    def run(first: np.ndarray, *rest: np.ndarray, extras: Extras) -> None:
        if is_weight:
            inner.run(first, arrays.as_dense(rest[0], form), rest[1], extras=extras)
        else:
            inner.run(
                first, *rest[:-1], result := arrays.empty_beside(first, shape, form), extras=extras
            )
            rest[-1][...] = result

    # An epilogue's arrays would be in the wrong order too.
    return inner.wrapped(run, prod(shape) * form.dtype.itemsize)._replace(fuses_epilogue=False)
