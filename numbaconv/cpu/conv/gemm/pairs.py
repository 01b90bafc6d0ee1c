"""bfloat16 on the processor's own dot product, which multiplies two values in each lane at once.

Two neighbours along the summed axis make a *pair*, which is moved as if it were one float32. The
problem then has half the channels or, for the weight gradient, half the images, and only the
microkernel knows the difference. In channels-last, an array's channels are already in pairs.
"""

from dataclasses import replace
from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import Extras, Pass, Plan, Planner, Task
from numbaconv.cpu import simd
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.kernel import Flat, Part, parallel, share_of
from numbaconv.cpu.runtime.launch import Launch, flat_operand

PAIR = np.dtype(np.float32)


@parallel
def interleave(part: Part, values: Flat, pairs: Flat, step: int, _: tuple) -> None:
    """`pairs[i, j] = values[i, 0, j], values[i, 1, j]`, where `j` counts up to `step`."""
    first, stop = share_of(part, len(pairs))
    row, column = divmod(first, step)
    while first < stop:
        count = min(step - column, stop - first)
        for index in range(first, first + count):
            low, high = (
                simd.read(values, index + row * step),
                simd.read(values, index + (row + 1) * step),
            )
            simd.write(pairs, index, np.uint32(high) << 16 | low)
        first, row, column = first + count, row + 1, 0


class Pairing:
    """Pairs the neighbours along one axis of an operand. That leaves its memory order as it is."""

    def __init__(self, shape: Shape, form: Format, axis: int, threads: int) -> None:
        self._size, step = prod(shape) // 2, arrays.dense_steps(shape, form.channels_last)[axis]
        parts = limits.parts_for(self._size * limits.MOVE_COST, threads)
        self._launch = Launch(interleave, step, parts) if step > 1 else None
        self.bytes = self._size * PAIR.itemsize if self._launch else 0

    def pairs_of(self, array: np.ndarray) -> np.ndarray:
        halves = flat_operand(array).view(np.uint16)
        if self._launch is None:
            return halves.view(PAIR)
        pairs = arrays.empty_beside(array, (self._size,), Format(PAIR))
        self._launch(halves, pairs.view(np.uint32))
        return pairs


def plan(planner: Planner, task: Task, threads: int) -> Plan:
    problem: ConvProblem = task.problem
    x, weight, y = problem.input_shape, problem.weight_shape, problem.output_shape
    halved, shapes, axes = {
        Pass.CONV: ("in_channels", (x, weight), (1, 1)),
        Pass.CONV_INPUT: ("out_channels", (y, weight), (1, 0)),
        Pass.CONV_WEIGHT: ("batch", (x, y), (0, 0)),
    }[task.pass_]
    first, second = (
        Pairing(*each, threads) for each in zip(shapes, task.operands, axes, strict=False)
    )
    forms = [form._replace(dtype=PAIR) for form in task.operands[:2]]
    problem = replace(problem, **{halved: getattr(problem, halved) // 2})
    inner = planner(
        task._replace(problem=problem, operands=(*forms, *task.operands[2:]), holds_pairs=True),
        threads,
    )

    def run(source: np.ndarray, factor: np.ndarray, *others: np.ndarray, extras: Extras) -> None:
        paired = extras.cached("pairs", lambda: second.pairs_of(factor))
        inner.run(first.pairs_of(source), paired, *others, extras=extras)

    return Plan(
        run, inner.workspace_bytes + first.bytes + second.bytes, inner.macs and 2 * inner.macs
    )
