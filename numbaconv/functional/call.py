"""A public call, checked and planned but not yet run."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Concatenate, Generic, NamedTuple

import numpy as np

from numbaconv import arrays, dispatch
from numbaconv.algorithm import Pass, Task
from numbaconv.arrays import Format
from numbaconv.device import Device
from numbaconv.problem import PoolProblem, Problem, Shape
from numbaconv.ranks import Arguments, Result, named_for_rank


class Step:
    """One pass over given arrays. All its results have one shape."""

    def __init__(
        self,
        device: Device,
        algorithm: str,
        pass_: Pass,
        problem: Problem,
        operands: Sequence[np.ndarray],
        shape: Shape,
        results: tuple[Format, ...],
        out: np.ndarray | None = None,
    ) -> None:
        formats = tuple(map(arrays.format_of, operands))
        if isinstance(problem, PoolProblem) and pass_ is not Pass.CHANNEL_SUM:
            # Pools walk all their arrays in one memory order.
            formats = tuple(Format(form.dtype, results[0].channels_last) for form in formats)
        self.device, self.operands, self.shape, self.out = device, operands, shape, out
        self.task = Task(pass_, problem, formats, results)
        self.choice = dispatch.choose(device, self.task, algorithm)

    @property
    def workspace_bytes(self) -> int:
        """The plan's scratch, and the clean copies of arrays that need one."""
        given = [*zip(self.operands, self.task.operands, strict=True)]
        if self.out is not None:
            given.append((self.out, self.task.results[0]))
        copies = sum(array.nbytes for array, form in given if not arrays.is_clean(array, form))
        return self.choice.plan.workspace_bytes + copies

    def run(self) -> list[np.ndarray]:
        task, out = self.task, self.out
        in_place = [out] if out is not None and arrays.is_clean(out, task.results[0]) else []
        results = in_place + [
            arrays.empty(self.shape, form) for form in task.results[len(in_place) :]
        ]
        self.choice.plan.run(*map(arrays.clean, self.operands, task.operands), *results)
        if out is not None and not in_place:
            out[...] = results[0]
        return results


class Call(NamedTuple, Generic[Result]):
    steps: Sequence[Step]
    run: Callable[[], Result]


def kernel(
    prepare: Callable[Concatenate[int, Arguments], Call[Result]], rank: int
) -> Callable[Arguments, Result]:
    """The public function, which prepares a call and runs it. `explain` only prepares it."""

    def function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return prepare(rank, *args, **kwargs).run()

    vars(function)["prepare"] = partial(prepare, rank)
    return named_for_rank(function, prepare, rank)
