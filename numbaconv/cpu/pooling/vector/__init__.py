"""Plan pools of float32 or float64 that have enough channels, or planes, to fill a vector."""

from math import prod

import numpy as np

from numbaconv.core.indexing import PoolAxis, pool_axes
from numbaconv.core.problem import PoolProblem
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.core.window import AdaptiveWindow
from numbaconv.cpu import simd
from numbaconv.cpu.common.channelwise.items import ChannelBlocks, Channelwise
from numbaconv.cpu.common.epilogue import flat_epilogue
from numbaconv.cpu.pooling.strays import StrayCheck
from numbaconv.cpu.pooling.vector import kernels
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result
from numbaconv.cpu.runtime.workspace import Buffer, Workspace

MOST_PIXELS = 2**24  # in a plane: float32 counts exactly this far
LARGEST_WINDOW = 2**12  # a longer sum needs float64
FORWARD = Pass.MAX, Pass.AVERAGE
PASSES = *FORWARD, Pass.AVERAGE_INPUT, Pass.MAX_INPUT, Pass.MAX_ROUTE
NO_INDICES = np.empty(0, np.int64)


def rejects(task: Task) -> str | None:
    problem: PoolProblem = task.problem
    values = task.operands[: 1 if task.pass_ is Pass.MAX_ROUTE else 2] + task.results[:1]
    if {form.dtype.name for form in values} not in ({"float32"}, {"float64"}):
        return "it needs float32 throughout, or float64"
    sizes = prod(problem.input_shape), prod(problem.output_shape)
    pixels = max(prod(problem.lengths), prod(problem.output_shape[2:]))
    if pixels > MOST_PIXELS or problem.reads > LARGEST_WINDOW * min(sizes):
        return "the planes or the windows are too large"
    return _channelwise(task).rejection()


def prefers(task: Task) -> bool:
    problem: PoolProblem = task.problem
    return problem.channels * (1 if task.results[0].channels_last else problem.batch) >= 4


def plan(task: Task, threads: int) -> Plan:
    problem, split = task.problem, _channelwise(task)
    work = (problem.reads + prod(problem.input_shape)) * limits.MOVE_COST // 2
    parts, is_global = limits.parts_for(work, threads), set(problem.windows) == {AdaptiveWindow(1)}
    if task.pass_ is Pass.AVERAGE and split.is_planar and is_global:
        average = Launch(kernels.global_average, prod(problem.lengths), parts)
        return Plan(lambda x, y, extras: average(flat_operand(x), flat_result(y)), 0)

    items, run = split.cut(parts, split.outputs)
    arrivals = Buffer(0 if split.is_forward else _lanes(task), np.float64, is_zeroed=True)
    workspace = Workspace(
        kernels.Buffers, parts, source=run, target=run, indices=run, arrivals=arrivals
    )
    geometry = kernels.Geometry(
        items, problem.divisor or 0, not all(map(_tiles_exactly, split.axes))
    )
    kernel = (kernels.forward_kernel if split.is_forward else kernels.backward_kernel)(
        task.pass_, split.is_planar
    )
    launch, strays = Launch(kernel, geometry, workspace), StrayCheck(problem, workspace)

    def forward(
        x: np.ndarray, y: np.ndarray, indices: np.ndarray = NO_INDICES, *, extras: Extras
    ) -> None:
        launch(flat_operand(x), flat_result(y), flat_result(indices))

    def backward(dy: np.ndarray, *others: np.ndarray, extras: Extras) -> None:
        *guide, dx = others
        operands = flat_operand(dy), flat_operand(guide[0] if guide else dy)
        memory = launch(*operands, flat_result(dx), flat_epilogue(extras.epilogue, split.dtype))
        if task.pass_ is Pass.MAX_ROUTE:
            strays.run(memory, *guide)

    if split.is_forward:
        return Plan(forward, workspace.bytes)
    return Plan(backward, workspace.bytes, fuses_epilogue=not split.is_planar)


def _lanes(task: Task) -> int:
    return 2 * simd.lanes(task.results[0].dtype.itemsize)


def _channelwise(task: Task) -> Channelwise:
    problem, form = task.problem, task.results[0]
    if form.channels_last:
        blocks = ChannelBlocks(problem.batch, problem.channels, problem.channels, (1, 1))
    else:  # a block of planes may run on into the next image
        blocks = ChannelBlocks(1, problem.batch * problem.channels, _lanes(task), (1, 1))
    return Channelwise(pool_axes(problem), blocks, form, task.pass_ in FORWARD)


def _tiles_exactly(axis: PoolAxis) -> bool:
    """Whether each pixel is in one window, no more and no fewer."""
    if axis.is_adaptive:
        return axis.length % axis.outputs == 0
    covers = axis.outputs * axis.stride - axis.before >= axis.length
    return covers and axis.span == axis.stride and axis.dilation == 1
