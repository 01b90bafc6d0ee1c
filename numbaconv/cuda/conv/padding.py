"""Give the padding modes to a kernel that pads only with zeros, through a padded copy.

    forward, weight gradient:   pad x, then convolve with no padding
    input gradient:             compute the gradient of the padded x, then fold the padding back

Folding is the adjoint of padding: each pixel adds up the gradients of its copies.
"""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from numbaconv.core import arrays
from numbaconv.core.indexing import ConvAxis
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import NO_EPILOGUE, Extras, Pass, Plan, Planner, Task
from numbaconv.core.window import Window, ceil_div
from numbaconv.cuda.common.epilogue import KernelEpilogue, apply_epilogue, bias_of
from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod
from numbaconv.cuda.common.intrinsics import write
from numbaconv.cuda.common.layout import Tensor
from numbaconv.cuda.common.reduction import start_sum, value_of
from numbaconv.cuda.conv.geometry import ConvAxes, copy_from, pixel_at
from numbaconv.cuda.conv.operands import ConvArrays, ConvTensors
from numbaconv.cuda.runtime.aliases import KernelFunction, Pointer
from numbaconv.cuda.runtime.compiler import THREADS, cuda, device_function, int32, kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, Runtime, as_int32

BLOCK_SHARE = 4 * THREADS  # the consecutive elements that a block writes


class Extents(NamedTuple):
    """The written array's axes, innermost first. Of its two channel axes, one has length one."""

    size: int
    channels_last: FastDivmod
    width: FastDivmod
    height: FastDivmod
    depth: FastDivmod
    channels_first: FastDivmod

    @classmethod
    def of(cls, tensor: Tensor) -> "Extents":
        _, channels, depth, height, width = tensor.shape
        last, first = (channels, 1) if tensor.steps[1] == 1 else (1, channels)
        return cls(prod(tensor.shape), *map(FastDivmod.of, (last, width, height, depth, first)))


@device_function
def own_offsets(written: Extents) -> range:
    start = int32(cuda.blockIdx.x * BLOCK_SHARE)
    stop = min(int32(start + BLOCK_SHARE), written.size)
    return range(int32(start + cuda.threadIdx.x), stop, int32(THREADS))


@device_function
def index_of(written: Extents, offset: int) -> tuple[int, int, int, int, int]:
    rest, last = fast_divmod(offset, written.channels_last)
    rest, w = fast_divmod(rest, written.width)
    rest, h = fast_divmod(rest, written.height)
    rest, d = fast_divmod(rest, written.depth)
    n, first = fast_divmod(rest, written.channels_first)
    return n, int32(first + last), d, h, w


@kernel
def pad(x: Tensor, padded: Pointer, written: Extents, conv: ConvAxes) -> None:
    for offset in own_offsets(written):
        n, c, layer, row, column = index_of(written, offset)
        d, h = pixel_at(conv.depth, layer), pixel_at(conv.height, row)
        w = pixel_at(conv.width, column)
        write(padded, offset, x[n, c, d, h, w] if min(d, h, w) >= 0 else x.zero)


@device_function
def first_copy(axis: ConvAxis, pixel: int) -> tuple[int, bool]:
    """A pixel's first position, and whether it may have more. Only those near an end do."""
    margin = max(abs(axis.before), abs(axis.after))
    if margin == 0 or margin < pixel < axis.length - 1 - margin:
        return pixel + axis.before, False
    return copy_from(axis, pixel, 0), True


@kernel
def fold(
    padded: Tensor, dx: Pointer, then: KernelEpilogue, written: Extents, conv: ConvAxes
) -> None:
    for offset in own_offsets(written):
        n, c, d, h, w = index_of(written, offset)
        total = start_sum(bias_of(then, c, padded.zero))
        layer, more_layers = first_copy(conv.depth, d)
        while layer >= 0:
            row, more_rows = first_copy(conv.height, h)
            while row >= 0:
                column, more_columns = first_copy(conv.width, w)
                while column >= 0:
                    total += padded[n, c, layer, row, column]
                    column = copy_from(conv.width, w, column + 1) if more_columns else -1
                row = copy_from(conv.height, h, row + 1) if more_rows else -1
            layer = copy_from(conv.depth, d, layer + 1) if more_layers else -1
        write(dx, offset, apply_epilogue(then, offset, value_of(total)))


def _launch(function: KernelFunction, written: Tensor, problem: ConvProblem) -> GpuLaunch:
    constants = as_int32(Extents.of(written)), ConvAxes.of(problem)
    return GpuLaunch(function, ceil_div(prod(written.shape), BLOCK_SHARE), THREADS, constants)


def _in_32_bits(tensor: Tensor) -> Tensor:
    return tensor._replace(steps=as_int32(tensor.steps), shape=())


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
    launch, x = _launch(pad, padded, task.problem), _in_32_bits(x)

    def run(runtime: Runtime, given: ConvArrays, extras: Extras) -> None:
        copy = runtime.empty(size, dtype)
        runtime.launch(launch, x.over(given.source), copy)
        inner.run(runtime, given._replace(source=copy), extras)

    return inner.wrapped(run, size * dtype.itemsize)


def _fold_after(task: Task, inner: Plan) -> Plan:
    dx, padded = ConvTensors.of(task).result, ConvTensors.of(inner_task(task)).result
    size, dtype = prod(padded.shape), padded.data.dtype
    launch, padded = _launch(fold, dx, task.problem), _in_32_bits(padded)

    def run(runtime: Runtime, given: ConvArrays, extras: Extras) -> None:
        # The sums are complete only after the fold, so the bias and the epilogue wait for it.
        copy, bare = runtime.empty(size, dtype), extras._replace(epilogue=NO_EPILOGUE)
        inner.run(runtime, given._replace(result=copy, bias=None), bare)
        epilogue = KernelEpilogue.of(given.result, given.bias, extras.epilogue)
        runtime.launch(launch, padded.over(copy), given.result, epilogue)

    return inner.wrapped(run, size * dtype.itemsize)
