"""Run a batch in chunks, where the whole would outgrow 32-bit indices or the scratch allowed."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod

from numbaconv.core import arrays
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Pass, Plan, Planner, Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda.common import limits
from numbaconv.cuda.common.reduction import SumTree
from numbaconv.cuda.common.vectors import round_up
from numbaconv.cuda.conv.operands import ConvArrays
from numbaconv.cuda.conv.padding import padded_lengths
from numbaconv.cuda.runtime.aliases import DeviceArray
from numbaconv.cuda.runtime.launch import Runtime, map_arrays


def packed_size(problem: ConvProblem) -> int:
    filters, channels, *taps = problem.weight_shape
    return problem.groups * round_up(filters // problem.groups) * round_up(channels) * prod(taps)


def most_images(problem: ConvProblem) -> int:
    """How many images 32-bit indices can cover, partial sums included. It may be none."""
    pixels, outputs = prod(padded_lengths(problem)), prod(problem.output_shape[2:])
    inputs = round_up(problem.in_channels) * max(pixels, prod(problem.lengths))
    by_size = limits.MOST_ELEMENTS // max(inputs, round_up(problem.out_channels) * outputs)
    splits = limits.MOST_ELEMENTS // packed_size(problem)
    return min(by_size, splits * limits.LONGEST_SUM // outputs)


def scratch_allowed(task: Task) -> int:
    problem: ConvProblem = task.problem
    activations = prod(problem.input_shape) + prod(problem.output_shape)
    smallest = min(form.dtype.itemsize for form in (*task.operands[:2], *task.results))
    packed = packed_size(problem) * arrays.sum_dtype(task.results[0].dtype).itemsize
    return activations * smallest + packed + limits.SPARE_BYTES


def in_batch_chunks(planner: Planner) -> Planner:
    def plan(task: Task, multiprocessors: int) -> Plan:
        images = min(task.problem.batch, most_images(task.problem))
        while True:
            attempt = _plan_chunks(planner, task, images, multiprocessors)
            if images == 1 or attempt.workspace_bytes <= scratch_allowed(task):
                return attempt
            images = ceil_div(images, 2)

    return plan


def _plan_chunks(planner: Planner, task: Task, images: int, multiprocessors: int) -> Plan:
    problem: ConvProblem = task.problem
    if images == problem.batch:
        return planner(task, multiprocessors)
    is_sum, dtype = task.pass_ is Pass.CONV_WEIGHT, arrays.sum_dtype(task.results[0].dtype)
    if is_sum:  # each chunk gives a partial sum
        task = task._replace(results=(task.results[0]._replace(dtype=dtype),))
    plans = {
        count: planner(task._replace(problem=replace(problem, batch=count)), multiprocessors)
        for count in {images, problem.batch % images or images}
    }
    size = prod(problem.weight_shape)
    tree = SumTree(ceil_div(problem.batch, images), size, dtype)

    def chunks() -> Iterator[tuple[Plan, partial]]:
        """Each chunk's plan, and a function that cuts its images out of an array."""
        for start in range(0, problem.batch, images):
            stop = min(start + images, problem.batch)
            yield plans[stop - start], partial(_cut, problem.batch, start, stop)

    def run(runtime: Runtime, given: ConvArrays, extras: Extras) -> None:
        for plan, cut in chunks():
            own = given._replace(source=cut(given.source), result=cut(given.result))
            plan.run(runtime, own, extras._replace(epilogue=map_arrays(cut, extras.epilogue)))

    def run_and_sum(runtime: Runtime, given: ConvArrays, extras: Extras) -> None:
        partial_sums = tree.empty_parts(runtime)
        for number, (plan, cut) in enumerate(chunks()):
            own_sums = partial_sums[number * size : (number + 1) * size]
            plan.run(runtime, ConvArrays(cut(given.source), cut(given.factor), own_sums), extras)
        tree.run(runtime, partial_sums, given.result)

    largest = max(plans.values(), key=lambda plan: plan.workspace_bytes)
    return largest.wrapped(run_and_sum, tree.workspace_bytes) if is_sum else largest.wrapped(run)


def _cut(batch: int, start: int, stop: int, array: DeviceArray) -> DeviceArray:
    per_image = array.size // batch
    return array[start * per_image : stop * per_image]
