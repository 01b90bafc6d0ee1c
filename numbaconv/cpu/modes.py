"""Give the padding modes to a kernel that pads only with zeros.

It runs on the padded shape. Going forward, the input is padded first. Going backward, each cell of
the padding is afterwards added to the one that it copies.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from numbaconv import arrays
from numbaconv.algorithm import Pass, Plan, Planner, Task
from numbaconv.indexing import MODES, source_index
from numbaconv.problem import ConvProblem

WIDEST_MARGIN = 256
SPARE_BYTES = 16 * 2**20


def for_any(planner: Planner) -> Planner:
    def plan(task: Task, threads: int) -> Plan:
        if task.problem.pads_with_zeros:
            return planner(task, threads)
        inner, problem = without_modes(task), task.problem
        shape, form, unaware = inner.problem.input_shape, _form(inner), planner(inner, threads)
        inside: Any = (..., *(slice(first, first + length) for first, length in _insides(problem)))

        def pad_and_run(x: np.ndarray, *others: np.ndarray) -> None:
            padded = arrays.empty(shape, form)
            padded[inside] = x
            for margin, copied in _margins(problem):
                padded[margin] = padded[copied]
            unaware.run(padded, *others)

        @np.errstate(invalid="ignore", over="ignore")
        def run_and_fold(dy: np.ndarray, weight: np.ndarray, *bias_and_dx: np.ndarray) -> None:
            (*bias, dx), padded = bias_and_dx, arrays.empty(shape, form)
            unaware.run(dy, weight, padded)
            for margin, copied in reversed(list(_margins(problem))):
                padded[copied] += padded[margin]
            if bias:
                padded += bias[0].reshape(-1, *[1] * len(problem.lengths))
            dx[...] = padded[inside]

        run = run_and_fold if task.pass_ is Pass.CONV_INPUT else pad_and_run
        return Plan(run, unaware.workspace_bytes + _bytes(inner), unaware.macs)

    return plan


def rejects(task: Task) -> str | None:
    problem: ConvProblem = task.problem
    if problem.pads_with_zeros:
        return None
    cells = prod(problem.input_shape) + prod(problem.output_shape)
    is_wide = any(max(window.before, window.after) > WIDEST_MARGIN for window in problem.windows)
    if is_wide or _bytes(without_modes(task)) > cells * _form(task).dtype.itemsize + SPARE_BYTES:
        return "a padded copy would be too large"
    return None


def without_modes(task: Task) -> Task:
    if task.problem.pads_with_zeros:
        return task
    lengths, windows = [], []
    for length, window in zip(task.problem.lengths, task.problem.windows, strict=True):
        if window.mode != "zeros":
            length += window.before + max(window.after, 0)
            window = window._replace(before=0, after=min(window.after, 0), mode="zeros")
        lengths.append(length)
        windows.append(window)
    task = task._replace(
        problem=replace(task.problem, lengths=tuple(lengths), windows=tuple(windows))
    )
    if task.pass_ is not Pass.CONV_INPUT:
        return task
    return task._replace(results=(_form(task)._replace(dtype=arrays.sum_dtype(_form(task).dtype)),))


def _form(task: Task) -> arrays.Format:
    """That of the array that is shaped like the input."""
    return task.results[0] if task.pass_ is Pass.CONV_INPUT else task.operands[0]


def _bytes(task: Task) -> int:
    return prod(task.problem.input_shape) * _form(task).dtype.itemsize


def _insides(problem: ConvProblem) -> Iterator[tuple[int, int]]:
    for length, window in zip(problem.lengths, problem.windows, strict=True):
        yield (0 if window.mode == "zeros" else window.before), length


def _margins(problem: ConvProblem) -> Iterator[tuple[tuple, tuple]]:
    """The index of each slice of padding, and of the slice that it copies."""
    for axis, (length, window) in enumerate(zip(problem.lengths, problem.windows, strict=True), 2):
        if window.mode != "zeros":
            outer = (slice(None),) * axis
            for position in (*range(-window.before, 0), *range(length, length + window.after)):
                cell = source_index(position, length, MODES[window.mode])
                yield (*outer, window.before + position), (*outer, window.before + cell)
