"""Plan convolutions with one input and one output channel in each group."""

from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.indexing import PoolAxis
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.core.window import Window, ceil_div
from numbaconv.cpu import simd
from numbaconv.cpu.common.blocking import four_axes, source_and_target
from numbaconv.cpu.common.channelwise.items import Channelwise
from numbaconv.cpu.common.epilogue import flat_epilogue
from numbaconv.cpu.common.padding import without_modes
from numbaconv.cpu.conv.depthwise.kernels import Buffers, Geometry, correlating, summing
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result
from numbaconv.cpu.runtime.workspace import Buffer, Workspace

WIDEST, MOST_TAPS, LONGEST_STRIDE = 64, 2**12, 16


def rejects(task: Task) -> str | None:
    problem: ConvProblem = task.problem
    if not problem.groups == problem.in_channels == problem.out_channels:
        return "it needs one input channel and one output channel in each group"
    width, taps = problem.windows[-1], prod(problem.weight_shape[2:])
    if width.size > WIDEST or width.stride > LONGEST_STRIDE or taps > MOST_TAPS:
        return "the filter, or its stride, is too large"
    return _channelwise(without_modes(task)).rejection()


def prefers(task: Task) -> bool:
    problem: ConvProblem = task.problem
    planes = problem.groups * (1 if task.operands[0].channels_last else problem.batch)
    return problem.groups > 1 and planes >= simd.lanes(4) // 2


def plan(task: Task, threads: int) -> Plan:
    problem: ConvProblem = task.problem
    split, channels, taps = _channelwise(task), problem.groups, prod(problem.weight_shape[2:])
    dtype, lanes = split.dtype, simd.lanes(split.dtype.itemsize)
    is_weight = task.pass_ is Pass.CONV_WEIGHT
    # A channel block can run on into the next image, so a tap's row repeats its first channels.
    pitch = (ceil_div(channels, lanes) + 1) * lanes
    repeated = np.arange(channels, pitch) % channels
    parts = limits.parts_for(prod(problem.input_shape) * limits.MOVE_COST + problem.macs, threads)
    items, run_buffer = split.cut(parts, split.lengths)
    _, layer_taps, row_taps, _ = four_axes(1, problem.weight_shape[2:], 1)
    geometry = Geometry(items, channels, layer_taps, row_taps, pitch, taps * pitch)
    workspace = Workspace(
        Buffers,
        parts,
        **dict.fromkeys(("source", "target"), run_buffer),
        **dict.fromkeys(("line_starts", "tap_rows"), Buffer(layer_taps * row_taps)),
        sums=Buffer(taps * pitch * is_weight, dtype, is_zeroed=True),
        totals=Buffer(taps * pitch * is_weight, np.float64, is_zeroed=True),
    )
    width = problem.windows[-1]._replace(before=0, after=0)
    kernel = (
        summing(width, split.is_planar)
        if is_weight
        else correlating(width, not split.is_forward, split.is_planar)
    )
    launch = Launch(kernel, geometry, workspace)

    def pack(weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        packed = arrays.empty((taps + 1, pitch), Format(dtype))
        packed[:-1, :channels] = weight.reshape(channels, -1).T
        packed[-1, :channels] = 0 if bias is None else bias
        packed[:, channels:] = packed[:, repeated]
        return packed.ravel()

    def correlate(*given: np.ndarray, extras: Extras) -> None:
        source, *weight_and_bias, target = given
        packed = extras.cached(("depthwise", dtype), lambda: pack(*weight_and_bias))
        launch(
            flat_operand(source), packed, flat_result(target), flat_epilogue(extras.epilogue, dtype)
        )

    @np.errstate(invalid="ignore", over="ignore")
    def sum_taps(x: np.ndarray, dy: np.ndarray, dweight: np.ndarray, *, extras: Extras) -> None:
        totals = workspace.of_all_parts(launch(flat_operand(x), flat_operand(dy))).totals
        by_channel = totals.sum(axis=0).reshape(taps, pitch).T
        if split.is_planar and channels % lanes:
            np.add.at(by_channel, repeated, by_channel[channels:].copy())
        dweight[...] = by_channel[:channels].reshape(dweight.shape)

    fuses = not is_weight and not split.is_planar and task.results[0].dtype == dtype
    weight_bytes = 2 * (taps + 1) * pitch * dtype.itemsize
    inner = Plan(sum_taps if is_weight else correlate, workspace.bytes + weight_bytes, None, fuses)
    return _in_one_order(inner, task)


def _channelwise(task: Task) -> Channelwise:
    problem: ConvProblem = task.problem
    windows = four_axes(Window(), problem.windows, Window())
    lengths = four_axes(1, problem.lengths, 1)
    axes = tuple(
        PoolAxis(length, w.output_size(length), False, w.span, w.stride, w.dilation, w.before, 0, 0)
        for w, length in zip(windows[1:], lengths[1:], strict=True)
    )
    form = Format(arrays.sum_dtype(task.results[0].dtype), task.operands[0].channels_last)
    lanes = simd.lanes(form.dtype.itemsize)
    return Channelwise(axes, problem.input_shape, form, lanes, task.pass_ is not Pass.CONV_INPUT)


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
            inner.run(first, *rest[:-1], result := arrays.empty(shape, form), extras=extras)
            rest[-1][...] = result

    # An epilogue's arrays would be in the wrong order too.
    return inner.wrapped(run, prod(shape) * form.dtype.itemsize)._replace(fuses_epilogue=False)
