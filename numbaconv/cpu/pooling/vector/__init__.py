"""Plan pools of float32 or float64 that have enough channels, or planes, to fill a vector."""

from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.device import Algorithm
from numbaconv.core.indexing import PoolAxis, pool_axes
from numbaconv.core.problem import STRAY_INDICES, PoolProblem
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.core.window import AdaptiveWindow
from numbaconv.cpu import limits, simd
from numbaconv.cpu.epilogue import unpack
from numbaconv.cpu.strips.pool_kernels import backward_kernel, forward_kernel, global_average
from numbaconv.cpu.strips.runs import Items, Runs
from numbaconv.cpu.threads import flat_operand, flat_result

MOST_CELLS = 2**24  # in a plane: float32 counts exactly this far
LARGEST_WINDOW = 2**12  # a longer sum needs float64
FORWARD = Pass.MAX, Pass.AVERAGE
NO_INDICES = np.empty(0, np.int64)


def _strip(task: Task) -> int:
    return 2 * simd.lanes(task.results[0].dtype.itemsize)


def _runs(task: Task) -> Runs:
    problem, is_forward = task.problem, task.pass_ in FORWARD
    return Runs(pool_axes(problem), problem.input_shape, task.results[0], _strip(task), is_forward)


def _tiles_exactly(axis: PoolAxis) -> bool:
    """Whether each cell is in one window, no more and no fewer."""
    if axis.is_adaptive:
        return axis.length % axis.outputs == 0
    covers = axis.outputs * axis.stride - axis.before >= axis.length
    return covers and axis.span == axis.stride and axis.dilation == 1


def plan(task: Task, threads: int) -> Plan:
    problem, runs = task.problem, _runs(task)
    work = (problem.reads + prod(problem.input_shape)) * limits.MOVE_COST // 2
    parts = limits.parts_for(work, threads)
    if (
        task.pass_ is Pass.AVERAGE
        and runs.is_planar
        and set(problem.windows) == {AdaptiveWindow(1)}
    ):
        return Plan(
            lambda x, y, extras: global_average(parts, flat_operand(x), flat_result(y), parts), 0
        )
    adds = not all(map(_tiles_exactly, runs.axes))
    items = Items(runs, parts, runs.outputs, divisor=problem.divisor or 0, adds=adds)
    kernel = (forward_kernel if runs.is_forward else backward_kernel)(task.pass_, runs.is_planar)

    def forward(
        x: np.ndarray, y: np.ndarray, indices: np.ndarray = NO_INDICES, *, extras: Extras
    ) -> None:
        operands = flat_operand(x), flat_result(y), flat_result(indices)
        kernel(items.parts, *operands, *items.arguments())

    def backward(*given: np.ndarray, extras: Extras) -> None:
        dy, guide, dx = given[0], given[-2], given[-1]
        arrivals = np.zeros((items.parts, _strip(task) + arrays.CACHE_LINE))
        operands = flat_operand(dy), flat_operand(guide), flat_result(dx)
        kernel(
            items.parts,
            *operands,
            *unpack(extras.epilogue, runs.dtype),
            arrivals,
            *items.arguments(),
        )
        if task.pass_ is Pass.MAX_ROUTE and arrivals.sum() != dy.size:
            raise ValueError(STRAY_INDICES)

    if runs.is_forward:
        return Plan(forward, items.workspace_bytes)
    return Plan(backward, items.workspace_bytes, fuses_epilogue=not runs.is_planar)


def _rejects(task: Task) -> str | None:
    problem: PoolProblem = task.problem
    values = task.operands[: 1 if task.pass_ is Pass.MAX_ROUTE else 2] + task.results[:1]
    if {form.dtype.name for form in values} not in ({"float32"}, {"float64"}):
        return "it needs float32 throughout, or float64"
    sizes = prod(problem.input_shape), prod(problem.output_shape)
    cells = max(prod(problem.lengths), prod(problem.output_shape[2:]))
    if cells > MOST_CELLS or problem.reads > LARGEST_WINDOW * min(sizes):
        return "the planes or the windows are too large"
    return _runs(task).rejection()


def _prefers(task: Task) -> bool:
    problem: PoolProblem = task.problem
    return problem.channels * (1 if task.results[0].channels_last else problem.batch) >= 4


PASSES = *FORWARD, Pass.AVERAGE_INPUT, Pass.MAX_INPUT, Pass.MAX_ROUTE
VECTOR = Algorithm("vector", dict.fromkeys(PASSES, plan), _rejects, _prefers)
