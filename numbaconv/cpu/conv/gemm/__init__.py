"""Convolution as an implicit matrix product on a register tile. It accepts every problem."""

from dataclasses import replace
from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.device import Algorithm
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import NO_EXTRAS, Extras, Pass, Plan, Task
from numbaconv.cpu.gemm import chunks, correlate_plan, few_channels, sweeps, weight_gradient
from numbaconv.cpu.gemm.folding import margin_dtype

# The tile is about this many times faster than plain loops.
SPEEDUP = 200


def _is_worthwhile(task: Task) -> bool:
    """The input gradient visits every padded cell, even if few windows lie among them."""
    problem: ConvProblem = task.problem
    if task.pass_ is not Pass.CONV_INPUT or sweeps.can_skip_padding(problem):
        return True
    outputs = problem.output_shape[2:]
    reach = (window.span / window.stride for window in problem.windows)
    return prod(1 + span / count for span, count in zip(reach, outputs, strict=True)) < SPEEDUP


def _plan_forward(task: Task, threads: int) -> Plan:
    if chunks.are_needed(task):
        return chunks.plan_correlation(task, threads)
    return correlate_plan.plan(task, threads)


def _plan_input_gradient(task: Task, threads: int) -> Plan:
    own = task.results[0].dtype
    wider = np.dtype(margin_dtype(task) or own)
    image = prod(task.problem.input_shape[1:])
    room = task.problem.batch * image * own.itemsize + chunks.BUFFER_BYTES
    if chunks.are_needed(task) or image * wider.itemsize > room:
        return chunks.plan_correlation(task, threads)
    if wider != own:
        return _plan_through(wider, task, threads)
    return (few_channels if few_channels.suits(task) else correlate_plan).plan(task, threads)


def _plan_weight_gradient(task: Task, threads: int) -> Plan:
    if chunks.are_needed(task):
        return chunks.plan_weight_gradient(task, threads)
    return weight_gradient.plan(task, threads)


def _plan_through(dtype: np.dtype, task: Task, threads: int) -> Plan:
    """Make each image of the input gradient in a wider type first."""
    problem, form = replace(task.problem, batch=1), task.results[0]._replace(dtype=dtype)
    plan = correlate_plan.plan(task._replace(problem=problem, results=(form,)), threads)

    @np.errstate(over="ignore")
    def run(dy: np.ndarray, *others: np.ndarray, extras: Extras) -> None:
        *weight_and_bias, dx = others
        sums = arrays.empty(problem.input_shape, form)
        for image in range(len(dy)):
            plan.run(dy[image], *weight_and_bias, sums, extras=NO_EXTRAS)
            dx[image] = sums[0]

    return Plan(run, plan.workspace_bytes + dtype.itemsize * prod(problem.input_shape))


GEMM = Algorithm(
    "gemm",
    {
        Pass.CONV: _plan_forward,
        Pass.CONV_INPUT: _plan_input_gradient,
        Pass.CONV_WEIGHT: _plan_weight_gradient,
    },
    prefers=_is_worthwhile,
)
