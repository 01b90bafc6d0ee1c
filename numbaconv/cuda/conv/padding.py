"""Give the padding modes to a kernel that pads only with zeros, through a padded copy.

    forward, weight gradient:   pad x, then convolve with no padding
    input gradient:             compute the gradient of the padded x, then fold the padding back

Folding is the adjoint of padding: each pixel adds up the gradients of its copies.
"""

from dataclasses import replace
from math import prod

from numbaconv.core import arrays
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import NO_EPILOGUE, Extras, Pass, Plan, Planner, Task
from numbaconv.core.window import Window
from numbaconv.cuda.common.epilogue import KernelEpilogue, apply_epilogue, bias_of
from numbaconv.cuda.common.intrinsics import index_at, write
from numbaconv.cuda.common.layout import Tensor
from numbaconv.cuda.common.reduction import start_sum, value_of
from numbaconv.cuda.conv.geometry import ConvAxes, copy_from, pixel_at
from numbaconv.cuda.conv.operands import ConvArrays, ConvTensors
from numbaconv.cuda.runtime.compiler import cuda, kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, Runtime


@kernel
def pad(x: Tensor, padded: Tensor, count: int, conv: ConvAxes) -> None:
    thread = cuda.grid(1)
    if thread < count:
        n, c, layer, row, column = index_at(padded, thread)
        d, h = pixel_at(conv.depth, layer), pixel_at(conv.height, row)
        w = pixel_at(conv.width, column)
        write(padded.data, thread, x[n, c, d, h, w] if min(d, h, w) >= 0 else x.zero)


@kernel
def fold(padded: Tensor, dx: Tensor, then: KernelEpilogue, count: int, conv: ConvAxes) -> None:
    thread = cuda.grid(1)
    if thread < count:
        n, c, d, h, w = index_at(dx, thread)
        total = start_sum(bias_of(then, c, dx.zero))
        layer = copy_from(conv.depth, d, 0)
        while layer >= 0:
            row = copy_from(conv.height, h, 0)
            while row >= 0:
                column = copy_from(conv.width, w, 0)
                while column >= 0:
                    total += padded[n, c, layer, row, column]
                    column = copy_from(conv.width, w, column + 1)
                row = copy_from(conv.height, h, row + 1)
            layer = copy_from(conv.depth, d, layer + 1)
        write(dx.data, thread, apply_epilogue(then, thread, value_of(total)))


def padded_lengths(problem: ConvProblem) -> Shape:
    pairs = zip(problem.windows, problem.lengths, strict=True)
    return tuple(window.before + length + window.after for window, length in pairs)


def inner_task(task: Task) -> Task:
    """What is left for the kernel: a task whose `x` or `dx` is the padded copy, if it needs one."""
    problem: ConvProblem = task.problem
    if problem.pads_with_zeros:
        return task
    windows = tuple(Window(each.size, each.stride, each.dilation) for each in problem.windows)
    task = task._replace(problem=replace(problem, lengths=padded_lengths(problem), windows=windows))
    dtype = arrays.sum_dtype(task.results[0].dtype)
    if task.pass_ is Pass.CONV_INPUT:  # the fold adds the bias
        dx = task.results[0]._replace(dtype=dtype)
        return task._replace(operands=task.operands[:2], results=(dx,))
    return task._replace(operands=(task.operands[0]._replace(dtype=dtype), *task.operands[1:]))


def with_any_mode(planner: Planner) -> Planner:
    def plan(task: Task, multiprocessors: int) -> Plan:
        inner = planner(inner_task(task), multiprocessors)
        if task.problem.pads_with_zeros:
            return inner
        wrap = _fold_after if task.pass_ is Pass.CONV_INPUT else _pad_before
        return wrap(task, inner)

    return plan


def _pad_before(task: Task, inner: Plan) -> Plan:
    x, padded = ConvTensors.of(task).source, ConvTensors.of(inner_task(task)).source
    size, dtype = prod(padded.shape), padded.data.dtype
    launch = GpuLaunch.for_each(size, pad, ConvAxes.of(task.problem))

    def run(runtime: Runtime, given: ConvArrays, extras: Extras) -> None:
        copy = runtime.empty(size, dtype)
        runtime.launch(launch, x.over(given.source), padded.over(copy))
        inner.run(runtime, given._replace(source=copy), extras)

    return inner.wrapped(run, size * dtype.itemsize)


def _fold_after(task: Task, inner: Plan) -> Plan:
    dx, padded = ConvTensors.of(task).result, ConvTensors.of(inner_task(task)).result
    size, dtype = prod(padded.shape), padded.data.dtype
    launch = GpuLaunch.for_each(prod(dx.shape), fold, ConvAxes.of(task.problem))

    def run(runtime: Runtime, given: ConvArrays, extras: Extras) -> None:
        # The sums are complete only after the fold, so the bias and the epilogue wait for it.
        copy, bare = runtime.empty(size, dtype), extras._replace(epilogue=NO_EPILOGUE)
        inner.run(runtime, given._replace(result=copy, bias=None), bare)
        epilogue = KernelEpilogue.of(given.result, given.bias, extras.epilogue)
        runtime.launch(launch, padded.over(copy), dx.over(given.result), epilogue)

    return inner.wrapped(run, size * dtype.itemsize)
