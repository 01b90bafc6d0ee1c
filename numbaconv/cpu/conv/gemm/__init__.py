"""Convolution as an implicit matrix product (GEMM). It accepts every problem.

im2col would copy each window into a row of a matrix `A`, and multiply that by the weights `B`. Here
`A` is never built: `A[m, k] = values[rows[m] + columns[k]]`, from two tables of offsets. This is
the indirect GEMM of XNNPACK (Dukhan, "The Indirect Convolution Algorithm", 2019).

    pass              rows (M)            summed (K)           columns (N)      file
    forward           output pixels       taps x in-channels   out-channels     correlate.py
    input gradient    input pixels        taps x out-channels  in-channels      correlate.py
      few channels    output pixels       out-channels         taps x channels  few_channels.py
    weight gradient   taps x in-channels  output pixels        out-channels     weight_gradient.py

    microkernel  `multiply`: adds up `A @ B` for MR rows by NR columns at a time, in registers
    panel        NR neighbouring columns of `B`: a few vectors
    block        a box of pixels whose buffers fit the cache. It has four axes: the batch, depth,
                 height and width. Its size along them is called `box`.
    item, job    one panel of one block; a run of items that one thread takes
    part         one thread's call of a kernel
    packing      copying into a buffer, in the layout that the microkernel reads fastest
    prologue     what a network does to the source as it is packed: a norm, or a gate
    epilogue     what a layer does to a result as it is stored: a norm, a sum, an activation
    margin       padding that copies pixels, as "reflect" does. The input gradient is computed
                 there too, and added to the pixels that were copied.

Start with `correlate.py`. A file named `_plan` chooses its kernel's blocks and buffers, and
`tap_groups.py` says which taps serve which outputs. A first reading can skip `few_rows.py`, for
matrix-vector products, `pairs.py`, for bfloat16, `chunks.py`, for huge problems, and `folding.py`,
for margins that need care. This file chooses among them all.
"""

from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.cpu.common.microkernel import can_take_pairs
from numbaconv.cpu.common.non_finite import with_any_weights
from numbaconv.cpu.conv.gemm import (
    chunks,
    correlate_plan,
    few_channels,
    few_rows,
    pairs,
    weight_gradient_plan,
)
from numbaconv.cpu.conv.gemm.folding import margin_dtype
from numbaconv.cpu.conv.gemm.tap_groups import can_skip_padding

# The microkernel is about this many times faster than plain loops.
SPEEDUP = 200


def prefers(task: Task) -> bool:
    """False if `direct` would be faster: an input gradient whose outputs are few beside a window.

    It visits every padded pixel, and nearly all taps there fall outside `dy`.
    """
    problem: ConvProblem = task.problem
    if task.pass_ is not Pass.CONV_INPUT or can_skip_padding(problem):
        return True
    outputs = problem.output_shape[2:]
    spans = (window.span / window.stride for window in problem.windows)
    return prod(1 + span / count for span, count in zip(spans, outputs, strict=True)) < SPEEDUP


def plan(task: Task, threads: int) -> Plan:
    if few_rows.suits(task):
        return few_rows.plan(task, threads)
    if not can_take_pairs(task) or chunks.are_needed(task) or few_channels.suits(task):
        return _plan_packed(task, threads)
    if task.pass_ is Pass.CONV_WEIGHT:
        return pairs.plan(weight_gradient_plan.plan, task, threads)
    return with_any_weights(partial(pairs.plan, correlate_plan.plan), _plan_packed)(task, threads)


def _plan_packed(task: Task, threads: int) -> Plan:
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
    """Add up an input gradient's margins in a wider type: an image at a time, if one fits."""
    problem, form = replace(task.problem, batch=1), task.results[0]._replace(dtype=dtype)
    image = prod(problem.input_shape)
    room = task.problem.batch * image * task.results[0].dtype.itemsize + chunks.BUFFER_BYTES
    if image * dtype.itemsize > room:
        return chunks.plan_correlation(task, threads)
    inner = correlate_plan.plan(task._replace(problem=problem, results=(form,)), threads)

    @np.errstate(over="ignore")
    def run(dy: np.ndarray, *others: np.ndarray, extras: Extras) -> None:
        *weight_and_bias, dx = others
        sums = arrays.empty_beside(dy, problem.input_shape, form)
        for number in range(len(dy)):
            inner.run(dy[number], *weight_and_bias, sums, extras=extras)
            dx[number] = sums[0]

    return Plan(run, inner.workspace_bytes + image * dtype.itemsize)
