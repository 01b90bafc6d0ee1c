"""Run a formula on every element: to store its results, or to add them up by channel."""

from functools import cache
from math import prod
from typing import NamedTuple

from numbaconv.core import arrays
from numbaconv.core.formulas import Formula
from numbaconv.core.problem import ElementwiseProblem
from numbaconv.core.task import Extras, Pass, Plan, Planner, Task
from numbaconv.cuda.common import limits
from numbaconv.cuda.common.intrinsics import read_each, write, write_each, zero_for
from numbaconv.cuda.common.layout import ArraySteps, with_flat_pixels
from numbaconv.cuda.common.reduction import SumTree, start_sum, value_of
from numbaconv.cuda.runtime.aliases import DeviceArray, KernelFunction, Pointer
from numbaconv.cuda.runtime.compiler import cuda, device_function, named_kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, Runtime


class FormulaArrays(NamedTuple):
    operands: tuple[Pointer, ...]  # all of one shape and memory order
    coefficients: tuple[Pointer, ...]  # each repeats along the operands
    results: tuple[Pointer, ...]  # laid out as the operands are, or for sums `[part, channel]`

    @classmethod
    def of(cls, task: Task, given: tuple[DeviceArray, ...]) -> "FormulaArrays":
        operands, inputs = task.problem.operands, len(task.operands)
        return cls(given[:operands], given[operands:inputs], given[inputs:])


class ChannelSums(NamedTuple):
    """Operands `[image, channel, pixel]`, summed over images and pixels in several parts."""

    channels: int
    pixels: int  # of one image
    terms: int  # of each sum: images times pixels
    parts: int
    steps: ArraySteps
    channels_last: int


@cache
def apply_kernel(formula: Formula) -> KernelFunction:
    evaluate = device_function(formula)

    @named_kernel(formula.__name__)
    def apply(given: FormulaArrays, count: int, period: int) -> None:
        """A thread for each element."""
        index, zero = cuda.grid(1), zero_for(given.results[0])
        if index < count:
            values = read_each(zero, given.operands, index)
            arguments = values + read_each(zero, given.coefficients, index % period)
            write_each(given.results, index, evaluate(*arguments))

    return apply


@cache
def sum_kernel(formula: Formula) -> KernelFunction:
    evaluate = device_function(formula)

    @named_kernel(f"sum_{formula.__name__}")
    def add_up(given: FormulaArrays, count: int, sums: ChannelSums) -> None:
        """A thread for each part of each channel's sum.

        The parts interleave, and threads follow the memory order, so that a warp's loads coalesce.
        The formula has one result or two: `first` and `last` may be the same.
        """
        index, zero, steps = cuda.grid(1), zero_for(given.results[0]), sums.steps
        if index >= count:
            return
        if sums.channels_last:
            part, channel = divmod(index, sums.channels)
        else:
            channel, part = divmod(index, sums.parts)
        coefficients = read_each(zero, given.coefficients, channel)
        first = last = start_sum(zero)
        for term in range(part, sums.terms, sums.parts):
            image, pixel = divmod(term, sums.pixels)
            offset = image * steps.image + channel * steps.channel + pixel * steps.pixel
            arguments = read_each(zero, given.operands, offset) + coefficients
            values = evaluate(*arguments)
            first += values[0]
            last += values[-1]
        write(given.results[0], part * sums.channels + channel, value_of(first))
        if len(given.results) > 1:
            write(given.results[-1], part * sums.channels + channel, value_of(last))

    return add_up


def plan_apply(task: Task, multiprocessors: int) -> Plan:
    problem: ElementwiseProblem = task.problem
    function = apply_kernel(problem.formula)
    launch = GpuLaunch.for_each(prod(problem.shape), function, problem.period or 1)

    def run(runtime: Runtime, *given: DeviceArray, extras: Extras) -> None:
        runtime.launch(launch, FormulaArrays.of(task, given))

    return Plan(run, 0)


def plan_sums(task: Task, multiprocessors: int) -> Plan:
    problem: ElementwiseProblem = task.problem
    images, channels, pixels = with_flat_pixels(problem.shape)
    parts, form = limits.thread_splits(images * pixels, channels, multiprocessors), task.operands[0]
    steps = ArraySteps(*arrays.dense_steps((images, channels, pixels), form.channels_last))
    sums = ChannelSums(channels, pixels, images * pixels, parts, steps, form.channels_last)
    launch = GpuLaunch.for_each(parts * channels, sum_kernel(problem.formula), sums)
    tree = SumTree(parts, channels, arrays.sum_dtype(task.results[0].dtype))

    def run(runtime: Runtime, *flat: DeviceArray, extras: Extras) -> None:
        given = FormulaArrays.of(task, flat)
        partial_sums = tuple(tree.empty_parts(runtime) for _ in given.results)
        runtime.launch(launch, given._replace(results=partial_sums))
        for own_sums, result in zip(partial_sums, given.results, strict=True):
            tree.run(runtime, own_sums, result)

    return Plan(run, len(task.results) * tree.workspace_bytes)


PLANNERS: dict[Pass, Planner] = {
    Pass.APPLY: plan_apply,
    Pass.FORMULA_SUM: plan_sums,
    Pass.CHANNEL_SUM: plan_sums,
}
