"""Keep an infinite weight from making NaNs at the edges of an input gradient.

The tuned kernels read zeros beyond the edge of `dy`, where the definition has no term at all, and
zero times infinity is NaN. Looking at the weights from the host would mean waiting for the GPU, so
a second kernel looks, and computes again any channel that has such a weight.
"""

import math
from functools import cache
from typing import Any

from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Pass, Plan, Planner, Task
from numbaconv.cuda.direct import Layouts, add_gradients
from numbaconv.cuda.intrinsics import like, read, write, zero_for
from numbaconv.cuda.launch import THREADS, Launch, Runtime
from numbaconv.cuda.layout import Layout, offset_of
from numbaconv.cuda.padding import Axes, conv_axes
from numbaconv.cuda.sums import value_of
from numbaconv.cuda.sweeps import finished, stages_of
from numbaconv.cuda.toolchain import cuda, kernel


@kernel
def redo_non_finite(
    dy: Any,
    weight: Any,
    bias: Any,
    target: tuple,
    batch: int,
    has_bias: int,
    stages: int,
    filters: int,
    axes: Axes,
    layouts: Layouts,
) -> None:
    """A block serves one channel of `dx`. Where there are more blocks, they share its elements."""
    x_at, weight_at, _ = layouts
    share, channel = divmod(cuda.blockIdx.x, x_at.channels)
    group, own = divmod(channel, weight_at.channels)
    zero, non_finite = zero_for(target[0]), 0
    for index in range(cuda.threadIdx.x, filters * weight_at.cells, THREADS):
        number, tap = divmod(index, weight_at.cells)
        factor = read(weight, offset_of(weight_at, group * filters + number, own, tap))
        non_finite += not math.isfinite(like(zero, factor))
    if not cuda.syncthreads_or(min(non_finite, 1)):
        return
    threads = cuda.gridDim.x // x_at.channels * THREADS
    for index in range(share * THREADS + cuda.threadIdx.x, batch * x_at.cells, threads):
        image, pixel = divmod(index, x_at.cells)
        running = like(zero, read(bias, channel)) if has_bias else zero, zero
        operands = dy, weight, axes, layouts, image, channel, filters
        total = value_of(add_gradients(running, axes, pixel, operands))
        offset = offset_of(x_at, image, channel, pixel)
        write(target[0], offset, finished(total, target, offset, stages))


def with_any_weights(planner: Planner) -> Planner:
    def plan(task: Task, multiprocessors: int) -> Plan:
        inner, problem = planner(task, multiprocessors), task.problem
        if task.pass_ is not Pass.CONV_INPUT or not problem.has_taps_without_output:
            return inner
        launch_for = cache(lambda stages: _launch(task, stages, multiprocessors))

        def run(runtime: Runtime, *given: Any, extras: Extras) -> None:
            inner.run(runtime, *given, extras=extras)
            # The weight stands in for a missing bias, and the result for a missing addend or gate.
            epilogue, (bias, dx) = extras.epilogue, given[-2:]
            others = (dx if each is None else each for each in (epilogue.addend, epilogue.gate))
            runtime.launch(launch_for(stages_of(epilogue)), *given[:2], bias, (dx, *others))

        return inner._replace(run=run)

    return plan


def _launch(task: Task, stages: int, multiprocessors: int) -> Launch:
    problem: ConvProblem = task.problem
    (dy, weight, *bias), (dx,) = task.operands, task.results
    shapes = problem.input_shape, problem.weight_shape, problem.output_shape
    geometry = conv_axes(problem), tuple(map(Layout.of, shapes, (dx, weight, dy)))
    pixels = problem.batch * math.prod(problem.lengths)
    shares = max(min(multiprocessors // problem.in_channels, pixels // THREADS), 1)
    constants = problem.batch, len(bias), stages, problem.out_channels // problem.groups, *geometry
    return Launch(redo_non_finite, problem.in_channels * shares, THREADS, constants)
