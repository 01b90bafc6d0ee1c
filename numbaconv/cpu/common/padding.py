"""Give the padding modes to a kernel that pads only with zeros."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.indexing import MODES, source_index
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import NO_EXTRAS, Extras, Pass, Plan, Planner, Task
from numbaconv.cpu import gemm
from numbaconv.cpu.gemm import correlate_plan

WIDEST_MARGIN = 256
SPARE_BYTES = 16 * 2**20


def for_any(planner: Planner) -> Planner:
    def plan(task: Task, threads: int) -> Plan:
        if task.problem.pads_with_zeros:
            return planner(task, threads)
        unaware = planner(without_modes(task), threads)
        if task.pass_ is Pass.CONV_INPUT:
            return _then_margins(unaware, correlate_plan.plan(task, threads, only_margins=True))
        return _on_padded_copy(unaware, task)

    return plan


def rejects(task: Task) -> str | None:
    problem: ConvProblem = task.problem
    if problem.pads_with_zeros:
        return None
    if any(max(window.before, window.after) > WIDEST_MARGIN for window in problem.windows):
        return "the padding is too wide"
    if task.pass_ is Pass.CONV_INPUT:
        if gemm.chunks.are_needed(task):
            return "the padding's gradient needs too large a table"
        return "the padding's gradient needs a wider type" if gemm.margin_dtype(task) else None
    copied, itemsize = (
        prod(without_modes(task).problem.input_shape),
        task.operands[0].dtype.itemsize,
    )
    room = prod(problem.input_shape)
    if task.pass_ is Pass.CONV or task.operands[0] == task.operands[1]:  # or dy may be copied too
        room += prod(problem.output_shape)
    if (copied - room) * itemsize > SPARE_BYTES:
        return "a padded copy would be too large"
    return None


def without_modes(task: Task) -> Task:
    """The task that the kernel gets: the same with zeros or, going forward, already padded."""
    lengths, windows = [], []
    for length, window in zip(task.problem.lengths, task.problem.windows, strict=True):
        if window.mode != "zeros" and task.pass_ is not Pass.CONV_INPUT:
            length += window.before + max(window.after, 0)
            window = window._replace(before=0, after=min(window.after, 0))
        lengths.append(length)
        windows.append(window._replace(mode="zeros"))
    return task._replace(
        problem=replace(task.problem, lengths=tuple(lengths), windows=tuple(windows))
    )


def _then_margins(inside: Plan, margins: Plan) -> Plan:
    """`gemm` computes the gradient over the padding, and adds it to the cells that were copied."""

    def run(*given: np.ndarray, extras: Extras) -> None:
        inside.run(*given, extras=NO_EXTRAS)
        margins.run(*given, extras=NO_EXTRAS)

    return Plan(run, max(inside.workspace_bytes, margins.workspace_bytes), inside.macs)


def _on_padded_copy(unaware: Plan, task: Task) -> Plan:
    shape, form = without_modes(task).problem.input_shape, task.operands[0]
    axes = list(zip(task.problem.lengths, task.problem.windows, strict=True))
    starts = [0 if window.mode == "zeros" else window.before for _, window in axes]
    inside: Any = (
        ...,
        *(slice(at, at + length) for at, (length, _) in zip(starts, axes, strict=True)),
    )

    def run(x: np.ndarray, *others: np.ndarray, extras: Extras) -> None:
        padded = arrays.empty(shape, form)
        padded[inside] = x
        for axis, (length, window) in enumerate(axes, 2):
            lines = padded.swapaxes(0, axis)
            margins = *range(-window.before, 0), *range(length, length + window.after)
            for position in margins if window.mode != "zeros" else ():
                cell = source_index(position, length, MODES[window.mode])
                lines[window.before + position] = lines[window.before + cell]
        unaware.run(padded, *others, extras=NO_EXTRAS)

    return Plan(run, unaware.workspace_bytes + prod(shape) * form.dtype.itemsize, unaware.macs)
