"""Run a batch in pieces, where the whole would outgrow 32-bit indices or the scratch allowed."""

from dataclasses import replace
from math import prod
from typing import Any

from numbaconv.core import arrays
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import NO_EXTRAS, Extras, Pass, Plan, Planner, Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda import limits
from numbaconv.cuda.launch import Runtime
from numbaconv.cuda.padding import padded_lengths
from numbaconv.cuda.sums import SliceSum
from numbaconv.cuda.sweeps import whole_quads


def packed_size(problem: ConvProblem) -> int:
    filters, channels, *taps = problem.weight_shape
    return (
        problem.groups * whole_quads(filters // problem.groups) * whole_quads(channels) * prod(taps)
    )


def most_images(problem: ConvProblem) -> int:
    """How many images 32-bit indices can cover, partial sums included. It may be none."""
    cells, outputs = prod(padded_lengths(problem)), prod(problem.output_shape[2:])
    inputs = whole_quads(problem.in_channels) * max(cells, prod(problem.lengths))
    by_size = limits.MOST_ELEMENTS // max(inputs, whole_quads(problem.out_channels) * outputs)
    slices = limits.MOST_ELEMENTS // packed_size(problem)
    return min(by_size, slices * limits.LONGEST_SUM // outputs)


def scratch_allowed(task: Task) -> int:
    problem: ConvProblem = task.problem
    activations = prod(problem.input_shape) + prod(problem.output_shape)
    smallest = min(form.dtype.itemsize for form in (*task.operands[:2], *task.results))
    packed = packed_size(problem) * arrays.sum_dtype(task.results[0].dtype).itemsize
    return activations * smallest + packed + limits.SPARE_BYTES


def in_pieces(planner: Planner) -> Planner:
    def plan(task: Task, multiprocessors: int) -> Plan:
        images = min(task.problem.batch, most_images(task.problem))
        while True:
            attempt = _plan_pieces(planner, task, images, multiprocessors)
            if images == 1 or attempt.workspace_bytes <= scratch_allowed(task):
                return attempt
            images = ceil_div(images, 2)

    return plan


def _plan_pieces(planner: Planner, task: Task, images: int, multiprocessors: int) -> Plan:
    problem: ConvProblem = task.problem
    if images == problem.batch:
        return planner(task, multiprocessors)
    is_sum, dtype = task.pass_ is Pass.CONV_WEIGHT, arrays.sum_dtype(task.results[0].dtype)
    results = (task.results[0]._replace(dtype=dtype),) if is_sum else task.results
    plans = {
        count: planner(
            task._replace(problem=replace(problem, batch=count), results=results), multiprocessors
        )
        for count in {images, problem.batch % images or images}
    }
    pieces, size = ceil_div(problem.batch, images), prod(problem.weight_shape)
    total = SliceSum(pieces, size, dtype)

    def run(runtime: Runtime, first: Any, *rest: Any, extras: Extras) -> None:
        *others, result = rest
        sums = runtime.empty(pieces * size, dtype) if is_sum else None
        for piece, start in enumerate(range(0, problem.batch, images)):
            count = min(images, problem.batch - start)

            def own(array: Any, start: int = start, count: int = count) -> Any:
                per_image = array.size // problem.batch
                return array[start * per_image : (start + count) * per_image]

            if sums is None:
                plans[count].run(runtime, own(first), *others, own(result), extras=NO_EXTRAS)
            else:
                plans[count].run(
                    runtime,
                    own(first),
                    own(others[0]),
                    sums[piece * size :][:size],
                    extras=NO_EXTRAS,
                )
        if sums is not None:
            total.run(runtime, sums, result)

    extra = pieces * size * dtype.itemsize + total.workspace_bytes if is_sum else 0
    return Plan(run, max(each.workspace_bytes for each in plans.values()) + extra)
