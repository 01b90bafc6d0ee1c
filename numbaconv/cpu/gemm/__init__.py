"""Convolution as an implicit matrix product on a register tile. It accepts every problem."""

from dataclasses import replace
from math import prod

import numpy as np

from numbaconv import arrays
from numbaconv.algorithm import Algorithm, Pass, Plan, Task
from numbaconv.cpu.gemm import correlate_plan, few_channels, sweeps, weight_gradient
from numbaconv.cpu.gemm.product import DEPTH_BLOCK
from numbaconv.problem import ConvProblem
from numbaconv.window import ceil_div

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


def margin_dtype(task: Task) -> type | None:
    """Margins are added up in the result itself. The type to use, if its own is too short."""
    copies = 1  # the most padded cells that stand for one input cell
    for window, length in zip(task.problem.windows, task.problem.lengths, strict=True):
        if window.mode != "zeros":
            margin = window.before + max(window.after, 0)
            copies *= 1 + (margin if window.mode == "replicate" else ceil_div(2 * margin, length))
    dtype = task.results[0].dtype
    if copies > DEPTH_BLOCK and dtype != np.float64:
        return np.float64
    return np.float32 if copies > 1 and dtype.itemsize == 2 else None


def _plan_input_gradient(task: Task, threads: int) -> Plan:
    if dtype := margin_dtype(task):
        return _plan_through(np.dtype(dtype), task, threads)
    return (few_channels if few_channels.suits(task) else correlate_plan).plan(task, threads)


def _plan_through(dtype: np.dtype, task: Task, threads: int) -> Plan:
    """Make each image of the input gradient in a wider type first."""
    problem, form = replace(task.problem, batch=1), task.results[0]._replace(dtype=dtype)
    plan = correlate_plan.plan(task._replace(problem=problem, results=(form,)), threads)

    @np.errstate(over="ignore")
    def run(dy: np.ndarray, *others: np.ndarray) -> None:
        *weight_and_bias, dx = others
        sums = arrays.empty(problem.input_shape, form)
        for image in range(len(dy)):
            plan.run(dy[image], *weight_and_bias, sums)
            dx[image] = sums[0]

    return Plan(run, plan.workspace_bytes + dtype.itemsize * prod(problem.input_shape))


GEMM = Algorithm(
    "gemm",
    {
        Pass.CONV: correlate_plan.plan,
        Pass.CONV_INPUT: _plan_input_gradient,
        Pass.CONV_WEIGHT: weight_gradient.plan,
    },
    prefers=_is_worthwhile,
)
