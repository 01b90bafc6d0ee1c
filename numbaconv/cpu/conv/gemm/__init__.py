"""Convolution as an implicit matrix product (GEMM). It accepts every problem.

im2col would copy each window into a row of a matrix `A`, and multiply that by the weights. Here `A`
is never built: the microkernel finds each row and column through a table of offsets. This is the
indirect GEMM of XNNPACK (Dukhan, "The Indirect Convolution Algorithm", 2019).

    pass              rows (M)           summed (K)          columns (N)       file
    forward           output pixels      taps x in-channels  out-channels      correlate.py
    input gradient    input pixels       taps x out-channels in-channels       correlate.py
      few channels    output pixels      out-channels        taps x channels   few_channels.py
    weight gradient   taps x in-channels output pixels       out-channels      weight_gradient.py

Start with `correlate.py`. A file named `_plan` chooses its kernel's blocks and builds its tables.
`tap_groups.py` says which taps serve which outputs. `chunks.py` and `folding.py` are only for
problems so large that their tables would not fit in memory. This file chooses among them all.
"""

from dataclasses import replace
from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.cpu.conv.gemm import chunks, correlate_plan, few_channels, weight_gradient_plan
from numbaconv.cpu.conv.gemm.folding import margin_dtype
from numbaconv.cpu.conv.gemm.tap_groups import can_skip_padding

# The microkernel is about this many times faster than plain loops.
SPEEDUP = 200


def prefers(task: Task) -> bool:
    """The input gradient visits every padded pixel, even if few windows lie among them."""
    problem: ConvProblem = task.problem
    if task.pass_ is not Pass.CONV_INPUT or can_skip_padding(problem):
        return True
    outputs = problem.output_shape[2:]
    spans = (window.span / window.stride for window in problem.windows)
    return prod(1 + span / count for span, count in zip(spans, outputs, strict=True)) < SPEEDUP


def plan(task: Task, threads: int) -> Plan:
    is_weight = task.pass_ is Pass.CONV_WEIGHT
    if chunks.are_needed(task):
        return (chunks.plan_weight_gradient if is_weight else chunks.plan_correlation)(
            task, threads
        )
    if is_weight:
        return weight_gradient_plan.plan(task, threads)
    if wider := margin_dtype(task):
        return _plan_through(np.dtype(wider), task, threads)
    return (few_channels if few_channels.suits(task) else correlate_plan).plan(task, threads)


def plan_margins(task: Task, threads: int) -> Plan:
    """Add just the padding's share to an input gradient that another algorithm has computed."""
    return correlate_plan.plan(task, threads, only_margins=True)


def rejects_margins(task: Task) -> str | None:
    if task.pass_ is not Pass.CONV_INPUT or task.problem.pads_with_zeros:
        return None
    if chunks.are_needed(task):
        return "the padding's gradient needs too large a table"
    return "the padding's gradient needs a wider type" if margin_dtype(task) else None


def _plan_through(dtype: np.dtype, task: Task, threads: int) -> Plan:
    """Make each image of the input gradient in a wider type first or, if it is huge, each chunk."""
    problem, form = replace(task.problem, batch=1), task.results[0]._replace(dtype=dtype)
    image = prod(problem.input_shape)
    room = task.problem.batch * image * task.results[0].dtype.itemsize + chunks.BUFFER_BYTES
    if image * dtype.itemsize > room:
        return chunks.plan_correlation(task, threads)
    inner = correlate_plan.plan(task._replace(problem=problem, results=(form,)), threads)

    @np.errstate(over="ignore")
    def run(dy: np.ndarray, *others: np.ndarray, extras: Extras) -> None:
        *weight_and_bias, dx = others
        sums = arrays.empty(problem.input_shape, form)
        for number in range(len(dy)):
            inner.run(dy[number], *weight_and_bias, sums, extras=extras)
            dx[number] = sums[0]

    return Plan(run, inner.workspace_bytes + image * dtype.itemsize)
