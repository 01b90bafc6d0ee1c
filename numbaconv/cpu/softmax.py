"""Softmax along the rows of a matrix.

for each row, shared out among the threads:
    y[row] = exp(x[row] - max(x[row])) / the sum of those
"""

from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.formulas.primitives import exponential
from numbaconv.core.task import Plan, Task
from numbaconv.cpu import simd
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.kernel import Flat, Part, parallel, share_of
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result


class Rows(NamedTuple):
    length: int
    like: Flat  # empty, of the dtype to compute in


@parallel
def softmax(part: Part, x: Flat, y: Flat, rows: Rows, _: tuple) -> None:
    simd.keep_small()
    like, lanes = rows.like, simd.lanes_of(rows.like)
    for row in range(*share_of(part, len(x) // rows.length)):
        start, stop = row * rows.length, (row + 1) * rows.length
        largest, total = -np.inf, 0.0
        for index in range(start, stop):
            largest = max(largest, simd.read(x, index))
        for index in range(start, stop, lanes):
            count = min(lanes, stop - index)
            powers = exponential(simd.load(like, x, index, count) - largest)
            total += simd.sum_of(simd.first_lanes(powers, count))
        for index in range(start, stop, lanes):
            count = min(lanes, stop - index)
            powers = exponential(simd.load(like, x, index, count) - largest)
            simd.store(powers / total, y, index, count)


def plan(task: Task, threads: int) -> Plan:
    shape = task.problem.shape
    rows = Rows(shape[-1], np.empty(0, arrays.sum_dtype(task.results[0].dtype)))
    launch = Launch(softmax, rows, limits.parts_for(4 * prod(shape) * limits.MOVE_COST, threads))
    return Plan(lambda x, y, extras: launch(flat_operand(x), flat_result(y)), 0)
