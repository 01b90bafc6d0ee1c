"""A public call, checked and planned but not yet run."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Concatenate, Generic, NamedTuple

import numpy as np

from numbaconv import arrays, dispatch
from numbaconv.algorithm import Pass, Task
from numbaconv.arrays import Format, Layout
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
        self.device, self.operands, self.shape, self.out = device, operands, shape, out
        layouts = tuple([(array.shape, array.strides, array.dtype) for array in operands])
        self.task, self.is_dense = _describe(pass_, problem, layouts, results)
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
        first: Any = self.operands[0]
        if not arrays.on_gpu(first):
            return self._run()
        with first.device:  # CuPy copies only on the current GPU
            return self._run()

    def _run(self) -> list[np.ndarray]:
        task, operands, out = self.task, self.operands, self.out
        results = [out] if out is not None and arrays.is_clean(out, task.results[0]) else []
        for form in task.results[len(results) :]:
            results.append(arrays.empty_beside(operands[0], self.shape, form))
        if not (self.is_dense and all(map(arrays.is_aligned, operands))):
            operands = [*map(arrays.clean, operands, task.operands)]
        self.choice.plan.run(*operands, *results)
        if out is not None and out is not results[0]:
            out[...] = results[0]
        return results


@lru_cache(maxsize=1024)
def _describe(
    pass_: Pass, problem: Problem, layouts: tuple[Layout, ...], results: tuple[Format, ...]
) -> tuple[Task, bool]:
    """The task, and whether the operands are already laid out as it says."""
    formats = tuple(map(arrays.format_for, layouts))
    if isinstance(problem, PoolProblem) and pass_ is not Pass.CHANNEL_SUM:
        # Pools walk all their arrays in one memory order.
        formats = tuple(Format(form.dtype, results[0].channels_last) for form in formats)
    return Task(pass_, problem, formats, results), all(map(arrays.is_dense, layouts, formats))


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
