"""A public call, checked and planned but not yet run."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import Concatenate, Generic, NamedTuple

import numpy as np

from numbaconv import dispatch
from numbaconv.core import arrays
from numbaconv.core.arrays import AbstractArray, Array, Format, Layout
from numbaconv.core.device import Device
from numbaconv.core.problem import ConvProblem, Problem, Shape
from numbaconv.core.ranks import RANKS, Arguments, Result, for_rank, named_for_rank
from numbaconv.core.task import NO_EXTRAS, Epilogue, Pass, Task
from numbaconv.cpu.runtime.replay import Placeholder, Unrecordable
from numbaconv.functional import from_numba, repeats


class Step:
    """One pass over given arrays. Its results have one shape, unless they are given as `out`."""

    def __init__(
        self,
        device: Device,
        algorithm: str,
        pass_: Pass,
        problem: Problem,
        operands: Sequence[np.ndarray],
        shape: Shape,
        results: tuple[Format, ...],
        out: Sequence[np.ndarray] = (),
        precision: str = "full",
    ) -> None:
        self.device, self.operands, self.shape, self.out = device, operands, shape, out
        layouts = tuple([(array.shape, array.strides, array.dtype) for array in operands])
        self.task, self.is_dense = _task_for(pass_, problem, layouts, results, precision)
        self.choice = dispatch.choose(device, self.task, algorithm)
        self.algorithm = algorithm
        self.extras = NO_EXTRAS

    def keep_weights_in(self, cache: dict) -> None:
        """Plan for weights that never change. Call this first: another algorithm may then win."""
        self.task = self.task._replace(is_frozen=True)
        self.choice = dispatch.choose(self.device, self.task, self.algorithm)
        self.extras = self.extras._replace(weight_cache=cache)

    def with_operands(self, operands: Sequence[Array]) -> "Step":
        """The same step for other operands, which must have the same layouts."""
        step = object.__new__(Step)
        vars(step).update(vars(self), operands=operands)
        step.choice = dispatch.choose(self.device, self.task, self.algorithm)  # for today's threads
        return step

    def without_operands(self) -> "Step":
        """One that may be kept, since it holds no array and no plan."""
        step = self.with_operands(())
        del step.choice
        return step

    def repeat(self, operands: Sequence[Array]) -> Array:
        """The one result for other operands of the same layouts."""
        return self.with_operands(operands).run()[0]

    def fuse(self, epilogue: Epilogue) -> bool:
        """Have the kernel apply `epilogue` as it stores its result. Return whether it can."""
        form = self.task.results[0]
        if self.choice.plan.fuses_epilogue and all(
            array is None or (array.shape == self.shape and arrays.is_usable(array, form))
            for array in (epilogue.addend, epilogue.gate)
        ):
            self.extras = self.extras._replace(epilogue=epilogue)
        return self.extras.epilogue is epilogue

    @property
    def macs(self) -> int:
        """The multiply-adds that a convolution executes."""
        return self.choice.plan.macs or self.task.problem.macs

    @property
    def workspace_bytes(self) -> int:
        """The plan's scratch, and the dense copies of arrays that need one."""
        given = [*zip(self.operands, self.task.operands, strict=True)]
        given += zip(self.out, self.task.results, strict=False)
        copies = sum(array.nbytes for array, form in given if not arrays.is_usable(array, form))
        return self.choice.plan.workspace_bytes + copies

    def run(self) -> list[np.ndarray]:
        first: Array = self.operands[0]
        if not arrays.on_gpu(first):
            return self._run()
        with first.device:  # CuPy copies only on the current GPU
            return self._run()

    def _run(self) -> list[np.ndarray]:
        task, operands, out = self.task, self.operands, self.out
        results = [
            target
            if target is not None and arrays.is_usable(target, form)
            else arrays.empty_beside(operands[0], self.shape, form)
            for target, form in zip_longest(out, task.results)
        ]
        if not (self.is_dense and all(map(arrays.is_aligned, operands))):
            operands = [*map(arrays.as_dense, operands, task.operands)]
        if isinstance(operands[0], AbstractArray):
            operands[0].dry_run(self, operands, results)
        else:
            self.choice.plan.run(*operands, *results, extras=self.extras)
        for target, result in zip(out, results, strict=False):
            if target is not result:
                target[...] = result
        return results


@lru_cache(maxsize=1024)
def _task_for(
    pass_: Pass,
    problem: Problem,
    layouts: tuple[Layout, ...],
    results: tuple[Format, ...],
    precision: str,
) -> tuple[Task, bool]:
    """The task, and whether the operands are already laid out as it says."""
    formats = tuple(map(arrays.format_for, layouts))
    if not isinstance(problem, ConvProblem) and pass_ is not Pass.CHANNEL_SUM:
        # Pools and formulas walk all their arrays in one memory order.
        formats = tuple(Format(form.dtype, results[0].channels_last) for form in formats)
    return Task(pass_, problem, formats, results, precision), all(
        map(arrays.is_dense, layouts, formats)
    )


class Call(NamedTuple, Generic[Result]):
    steps: Sequence[Step]
    run: Callable[[], Result]
    is_bare: bool = False  # whether `run` does nothing but return its one step's one result


def kernels(
    prepare: Callable[Concatenate[int, Arguments], Call[Result]],
) -> list[Callable[Arguments, Result]]:
    """The public `1d`, `2d` and `3d` functions."""
    return [_kernel(prepare, rank) for rank in RANKS]


def _kernel(
    prepare: Callable[Concatenate[int, Arguments], Call[Result]], rank: int
) -> Callable[Arguments, Result]:
    """The public function, which prepares a call and runs it. `explain` only prepares it."""
    prepare_for_rank = for_rank(prepare, rank)

    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        call = prepare_for_rank(*args, **kwargs)
        kinds = {type(operand) for step in call.steps for operand in step.operands}
        if Placeholder in kinds and len(kinds) > 1:
            raise Unrecordable("an operand that was given as a list")
        return call.run()

    def make_repeat(_: object, args: tuple, kwargs: dict, given: list[Array]) -> repeats.Repeat:
        call = prepare_for_rank(*args, **kwargs)
        if kwargs.get("out") is not None:
            raise Unrecordable("whether it overlaps an input depends on the addresses")
        if all(step.device is dispatch.CPU for step in call.steps):
            return repeats.by_recording(run, args, kwargs, given)
        # Which GPU "cuda" names can change from one call to the next.
        if (
            call.is_bare
            and kwargs.get("device") != "cuda"
            and _are_same(call.steps[0].operands, given)
        ):
            return call.steps[0].without_operands().repeat
        raise Unrecordable("another device")

    def function(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return repeats.call(run, args, kwargs, make_repeat)

    vars(function)["prepare"] = prepare_for_rank
    from_numba.register(named_for_rank(function, prepare, rank), rank)
    return function


def _are_same(operands: Sequence[Array], given: Sequence[Array]) -> bool:
    """Whether a step takes the call's arrays as they are. One array given twice would not tell."""
    identities = [*map(id, given)]
    return [*map(id, operands)] == identities and len(set(identities)) == len(identities)
