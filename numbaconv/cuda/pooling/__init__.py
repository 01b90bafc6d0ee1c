"""Plans for the pools and their gradients. All the arrays of a pass have one memory order.

These launch the plain kernels, which serve any pool. `tuned.py` has the faster algorithms.
"""

from itertools import starmap, zip_longest
from math import prod

import numpy as np

from numbaconv.core import arrays, indexing
from numbaconv.core.task import Extras, Pass, Plan, Planner, Task
from numbaconv.cuda.common.layout import Tensor, with_flat_pixels
from numbaconv.cuda.pooling.backward import average_gradient, maximum_gradient
from numbaconv.cuda.pooling.forward import average, maximum
from numbaconv.cuda.pooling.wide_windows import wide_average_kernel, wide_maximum
from numbaconv.cuda.pooling.windows import PoolGeometry
from numbaconv.cuda.runtime.aliases import DeviceArray, KernelFunction
from numbaconv.cuda.runtime.compiler import THREADS
from numbaconv.cuda.runtime.launch import GpuLaunch, NullPointer, Runtime

WIDE_WINDOW = 1024  # a window of so many pixels gets a block of threads


def _tensors(task: Task, read_as: np.dtype | None = None) -> list[Tensor]:
    """Those of the input's shape and of the output's, read by default in the type of the sums."""
    (form, *_), shapes = task.results, (task.problem.input_shape, task.problem.output_shape)
    read_as = arrays.sum_dtype(form.dtype) if read_as is None else read_as
    return [Tensor.of(with_flat_pixels(shape), form, read_as) for shape in shapes]


def _indices_like(y: Tensor) -> Tensor:
    return y._replace(data=NullPointer(np.dtype(np.int64)), zero=np.int64(0))


def _geometry(task: Task) -> PoolGeometry:
    depth, height, width = indexing.pool_axes(task.problem)
    return PoolGeometry(depth, height, width, task.problem.divisor or 0)


def _over_outputs(task: Task, by_thread: KernelFunction, by_block: KernelFunction) -> GpuLaunch:
    count = prod(task.problem.output_shape)
    if task.problem.reads < count * WIDE_WINDOW:
        return GpuLaunch.for_each(count, by_thread, _geometry(task))
    return GpuLaunch(by_block, count, THREADS, (_geometry(task),))


def _one_launch(launch: GpuLaunch, *tensors: Tensor) -> Plan:
    """A tensor whose array is `None`, or is left out, keeps its null pointer."""

    def run(runtime: Runtime, *given: DeviceArray, extras: Extras) -> None:
        runtime.launch(launch, *starmap(Tensor.over, zip_longest(tensors, given)))

    return Plan(run, 0)


def plan_maximum(task: Task, multiprocessors: int) -> Plan:
    """Its arrays are `x`, `y` and the indices. It also finds the indices for the gradient."""
    # Integers are compared as they are, since a float may not tell large ones apart.
    dtype = task.operands[-1].dtype  # of x
    x, y = _tensors(task, dtype if dtype.kind in "iu" else arrays.sum_dtype(dtype))
    return _one_launch(_over_outputs(task, maximum, wide_maximum), x, y, _indices_like(y))


def plan_average(task: Task, multiprocessors: int) -> Plan:
    x, y = _tensors(task)
    return _one_launch(_over_outputs(task, average, wide_average_kernel(y.zero.dtype)), x, y)


def plan_average_gradient(task: Task, multiprocessors: int) -> Plan:
    dx, dy = _tensors(task)
    return _one_launch(
        GpuLaunch.for_each(prod(dx.shape), average_gradient, _geometry(task)), dy, dx
    )


def plan_gradient_by_indices(task: Task, multiprocessors: int) -> Plan:
    (dx, dy), must_check = _tensors(task), task.pass_ is Pass.MAX_ROUTE
    launch = GpuLaunch.for_each(prod(dx.shape), maximum_gradient, _geometry(task), must_check)
    return _one_launch(launch, dy, _indices_like(dy), dx)


def searching_again(plan_search: Planner, plan_gather: Planner) -> Planner:
    """A maximum's gradient from `x`: search it for the indices again, and then go by those."""

    def plan(task: Task, multiprocessors: int) -> Plan:
        size, index_dtype = prod(task.problem.output_shape), task.problem.index_dtype
        search, gather = plan_search(task, multiprocessors), plan_gather(task, multiprocessors)

        def run(runtime: Runtime, *given: DeviceArray, extras: Extras) -> None:
            (dy, x, dx), indices = given, runtime.empty(size, index_dtype)
            search.run(runtime, x, None, indices, extras=extras)
            gather.run(runtime, dy, indices, dx, extras=extras)

        return Plan(run, size * index_dtype.itemsize)

    return plan


PLANNERS: dict[Pass, Planner] = {
    Pass.MAX: plan_maximum,
    Pass.MAX_INPUT: searching_again(plan_maximum, plan_gradient_by_indices),
    Pass.MAX_ROUTE: plan_gradient_by_indices,
    Pass.AVERAGE: plan_average,
    Pass.AVERAGE_INPUT: plan_average_gradient,
}
