"""Give the padding modes to a kernel that pads only with zeros.

Going forward, the kernel gets a padded copy. For the input gradient it treats the padding as zeros.
Then a second plan computes the gradient over the padding, its *margins*, and adds that to the
pixels that they copy.
"""

from dataclasses import replace
from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.indexing import MODES, source_index
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Pass, Plan, Planner, Task

WIDEST_MARGIN = 256
SPARE_BYTES = 16 * 2**20


def with_any_mode(planner: Planner, plan_margins: Planner) -> Planner:
    def plan(task: Task, threads: int) -> Plan:
        if task.problem.pads_with_zeros:
            return planner(task, threads)
        inner = planner(without_modes(task), threads)
        if task.pass_ is Pass.CONV_INPUT:
            return _then_margins(inner, plan_margins(task, threads))
        return _on_padded_copy(inner, task)

    return plan


def rejects(task: Task) -> str | None:
    problem: ConvProblem = task.problem
    if problem.pads_with_zeros:
        return None
    if any(max(window.before, window.after) > WIDEST_MARGIN for window in problem.windows):
        return "the padding is too wide"
    copied, room = prod(without_modes(task).problem.input_shape), prod(problem.input_shape)
    if task.pass_ is Pass.CONV or task.operands[0] == task.operands[1]:  # or dy may be copied too
        room += prod(problem.output_shape)
    is_too_large = (copied - room) * task.operands[0].dtype.itemsize > SPARE_BYTES
    return "a padded copy would be too large" if is_too_large else None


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
    def run(*given: np.ndarray, extras: Extras) -> None:
        inside.run(*given, extras=extras)
        margins.run(*given, extras=extras)

    # The first plan does not store the final result, so it cannot apply an epilogue.
    return Plan(run, max(inside.workspace_bytes, margins.workspace_bytes), inside.macs)


def _on_padded_copy(inner: Plan, task: Task) -> Plan:
    shape, form = without_modes(task).problem.input_shape, task.operands[0]
    axes = list(zip(task.problem.lengths, task.problem.windows, strict=True))
    starts = [0 if window.mode == "zeros" else window.before for _, window in axes]
    inside = [slice(at, at + length) for at, (length, _) in zip(starts, axes, strict=True)]

    def run(x: np.ndarray, *others: np.ndarray, extras: Extras) -> None:
        padded = arrays.empty_beside(x, shape, form)
        padded[:, :, *inside] = x
        for axis, (length, window) in enumerate(axes, 2):
            lines = padded.swapaxes(0, axis)
            margins = *range(-window.before, 0), *range(length, length + window.after)
            for position in margins if window.mode != "zeros" else ():
                pixel = source_index(position, length, MODES[window.mode])
                lines[window.before + position] = lines[window.before + pixel]
        inner.run(padded, *others, extras=extras)

    return inner.wrapped(run, prod(shape) * form.dtype.itemsize)
