"""Resize one axis, as a product with a sparse matrix. The gradient uses that matrix's transpose.

Both arrays are read as `[outer, position, inner]`, where `position` runs along the axis:

    for each outer index and target position, shared out among the threads:
        target[outer, position, :] = the sum over its terms of weight * source[outer, pixel, :]
"""

from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.problem import ResizeProblem
from numbaconv.core.task import Plan, Task
from numbaconv.cpu import simd
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.kernel import Flat, Part, Table, parallel, share_of
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result


class Matrix(NamedTuple):
    """In compressed sparse rows: a row for each target position."""

    bounds: Table  # [position + 1]: its first term
    pixels: Table  # [term]
    weights: Flat  # [term]
    source_length: int
    inner: int


@parallel
def resize(part: Part, source: Flat, target: Flat, matrix: Matrix, _: tuple) -> None:
    simd.keep_small()
    weights, inner, lanes = matrix.weights, matrix.inner, simd.lanes_of(matrix.weights)
    for line in range(*share_of(part, len(target) // inner)):
        outer, position = divmod(line, len(matrix.bounds) - 1)
        for index in range(0, inner, lanes):
            total, count = simd.splat(weights, 0), min(lanes, inner - index)
            for term in range(matrix.bounds[position], matrix.bounds[position + 1]):
                pixel = outer * matrix.source_length + simd.read(matrix.pixels, term)
                values = simd.load(weights, source, pixel * inner + index, count)
                total += values * simd.read(weights, term)
            simd.store(total, target, line * inner + index, count)


def plan(task: Task, threads: int) -> Plan:
    problem: ResizeProblem = task.problem
    form, shape, axis = task.results[0], problem.output_shape, problem.axis
    rows, pixels, weights = problem.sampling.terms()
    if problem.is_backward:
        rows, pixels = pixels, rows
    order = np.argsort(rows, kind="stable")
    matrix = Matrix(
        bounds=np.searchsorted(rows[order], np.arange(shape[axis] + 1)),
        pixels=pixels[order],
        weights=weights[order].astype(arrays.sum_dtype(form.dtype)),
        source_length=problem.shape[axis],
        inner=form.steps(shape)[axis],
    )
    launch = Launch(resize, matrix, limits.parts_for(prod(shape) * limits.MOVE_COST, threads))
    return Plan(lambda source, target, extras: launch(flat_operand(source), flat_result(target)), 0)
