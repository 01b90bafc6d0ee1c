"""Plan convolutions with one input and one output channel in each group."""

from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.device import Algorithm
from numbaconv.core.indexing import PoolAxis
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import NO_EXTRAS, Extras, Pass, Plan, Planner, Task
from numbaconv.core.window import Window, ceil_div
from numbaconv.cpu import limits, modes, simd
from numbaconv.cpu.blocks import four_axes
from numbaconv.cpu.epilogue import unpack
from numbaconv.cpu.gemm import GEMM
from numbaconv.cpu.non_finite import with_any_weights
from numbaconv.cpu.strips.depthwise_kernels import correlating, summing
from numbaconv.cpu.strips.runs import Items, Runs
from numbaconv.cpu.threads import flat_operand, flat_result

WIDEST, MOST_TAPS, LONGEST_STRIDE = 64, 2**12, 16


def _runs(task: Task) -> Runs:
    problem: ConvProblem = task.problem
    windows = four_axes(Window(), problem.windows, Window())[1:]
    lengths = four_axes(1, problem.lengths, 1)[1:]
    axes = tuple(
        PoolAxis(length, w.output_size(length), False, w.span, w.stride, w.dilation, w.before, 0, 0)
        for w, length in zip(windows, lengths, strict=True)
    )
    form = Format(arrays.sum_dtype(task.results[0].dtype), task.operands[0].channels_last)
    lanes = simd.lanes(form.dtype.itemsize)
    return Runs(axes, problem.input_shape, form, lanes, task.pass_ is not Pass.CONV_INPUT)


class Layout:
    """A task's items, and rows with an entry for each channel.

    A strip of planes can run on into the next image, so a row goes on with its first channels.
    """

    def __init__(self, task: Task, threads: int) -> None:
        problem: ConvProblem = task.problem
        self.runs, self.taps = _runs(task), prod(problem.weight_shape[2:])
        self.dtype, self.width = self.runs.dtype, problem.windows[-1][:3]
        lanes = simd.lanes(self.dtype.itemsize)
        self.pitch = (ceil_div(problem.groups, lanes) + 1) * lanes
        self.channels = np.arange(self.pitch) % problem.groups
        work = prod(problem.input_shape) * limits.MOVE_COST + problem.macs
        parts = min(limits.parts_for(work, threads), limits.affordable(16 * self.taps * self.pitch))
        _, layer_taps, row_taps, _ = four_axes(1, problem.weight_shape[2:], 1)
        sizes = {
            "channels": problem.groups,
            "before": problem.windows[-1].before,
            "weight_pitch": self.pitch,
            "bias": self.taps * self.pitch,
        }
        self.items = Items(
            self.runs, parts, self.runs.lengths, layer_taps=layer_taps, row_taps=row_taps, **sizes
        )
        self._lines_shape = self.items.parts, layer_taps * row_taps + arrays.CACHE_LINE, 2

    def arguments(self) -> tuple[np.ndarray, ...]:
        return np.empty(self._lines_shape, np.int64), *self.items.arguments()


def plan_correlation(task: Task, threads: int) -> Plan:
    layout, channels = Layout(task, threads), task.problem.groups
    dtype, shape = layout.dtype, (layout.taps + 1, layout.pitch)
    kernel = correlating(*layout.width, task.pass_ is Pass.CONV_INPUT, layout.runs.is_planar)

    def pack(weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        packed = arrays.empty(shape, Format(dtype))
        packed[:-1, :channels] = weight.reshape(channels, -1).T
        packed[-1, :channels] = 0 if bias is None else bias
        packed[:, channels:] = packed[:, layout.channels[channels:]]
        return packed.ravel()

    def run(*given: np.ndarray, extras: Extras) -> None:
        source, *weights, target = given
        packed = extras.cached(("depthwise", dtype), lambda: pack(*weights))
        operands = (
            flat_operand(source),
            flat_result(target),
            packed,
            *unpack(extras.epilogue, dtype),
        )
        kernel(layout.items.parts, *operands, *layout.arguments())

    can_finish = not layout.runs.is_planar and task.results[0].dtype == dtype
    workspace_bytes = layout.items.workspace_bytes + 2 * prod(shape) * dtype.itemsize
    return Plan(run, workspace_bytes, fuses_epilogue=can_finish)


def plan_weight_gradient(task: Task, threads: int) -> Plan:
    layout, channels = Layout(task, threads), task.problem.groups
    kernel, parts = summing(*layout.width, layout.runs.is_planar), layout.items.parts
    shape = parts, (layout.taps + 1) * layout.pitch

    @np.errstate(invalid="ignore", over="ignore")
    def run(x: np.ndarray, dy: np.ndarray, dweight: np.ndarray, *, extras: Extras) -> None:
        totals, sums = np.zeros(shape), arrays.empty(shape, Format(layout.dtype))
        sums[:] = 0
        kernel(parts, flat_operand(x), flat_operand(dy), totals, sums, *layout.arguments())
        by_channel = totals.sum(axis=0).reshape(-1, layout.pitch)[:-1].T
        if layout.runs.is_planar and channels % layout.runs.pitch:
            np.add.at(by_channel, layout.channels[channels:], by_channel[channels:].copy())
        dweight[...] = by_channel[:channels].reshape(dweight.shape)

    return Plan(run, layout.items.workspace_bytes + 24 * prod(shape))


def _in_one_order(planner: Planner) -> Planner:
    """The kernels walk both activations in the first's memory order, so the other may be copied."""

    def plan(task: Task, threads: int) -> Plan:
        inner, is_weight = planner(task, threads), task.pass_ is Pass.CONV_WEIGHT
        other = task.operands[1] if is_weight else task.results[0]
        if other.channels_last == task.operands[0].channels_last:
            return inner
        form = other._replace(channels_last=not other.channels_last)

        def run(first: np.ndarray, *rest: np.ndarray, extras: Extras) -> None:
            if is_weight:
                inner.run(first, arrays.as_dense(rest[0], form), rest[1], extras=NO_EXTRAS)
            else:
                result = arrays.empty(rest[-1].shape, form)
                inner.run(first, *rest[:-1], result, extras=NO_EXTRAS)
                rest[-1][...] = result

        shape = (
            task.problem.input_shape if task.pass_ is Pass.CONV_INPUT else task.problem.output_shape
        )
        return Plan(run, inner.workspace_bytes + prod(shape) * form.dtype.itemsize)

    return plan


def _rejects(task: Task) -> str | None:
    problem: ConvProblem = task.problem
    if not problem.groups == problem.in_channels == problem.out_channels:
        return "it needs one input channel and one output channel in each group"
    width = problem.windows[-1]
    if (
        width.size > WIDEST
        or width.stride > LONGEST_STRIDE
        or prod(problem.weight_shape[2:]) > MOST_TAPS
    ):
        return "the filter, or its stride, is too large"
    return modes.rejects(task) or _runs(modes.without_modes(task)).rejection()


def _prefers(task: Task) -> bool:
    problem: ConvProblem = task.problem
    planes = problem.groups * (1 if task.operands[0].channels_last else problem.batch)
    return problem.groups > 1 and planes >= simd.lanes(4) // 2


DEPTHWISE = Algorithm(
    "depthwise",
    {
        Pass.CONV: modes.for_any(with_any_weights(_in_one_order(plan_correlation), GEMM)),
        Pass.CONV_INPUT: modes.for_any(with_any_weights(_in_one_order(plan_correlation), GEMM)),
        Pass.CONV_WEIGHT: modes.for_any(_in_one_order(plan_weight_gradient)),
    },
    _rejects,
    _prefers,
)
