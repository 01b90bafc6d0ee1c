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
from numbaconv.core.task import NO_EXTRAS, RELU, Epilogue, Pass, Plan, Prologue, Task
from numbaconv.cpu.runtime.replay import Placeholder, Unrecordable
from numbaconv.functional import from_numba, repeats

ON_CUDA = None, RELU.activation  # the activations that its epilogues have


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
        self.algorithm = algorithm
        self.extras = NO_EXTRAS
        if str(algorithm) != "auto":  # refuse a wrong one before any step has run
            dispatch.choose(device, self.task, algorithm)

    @property
    def choice(self) -> dispatch.Choice:
        """Planned on first use, so that a task which is still to be changed costs nothing."""
        return dispatch.choose(self.device, self.task, self.algorithm)

    def keep_weights_in(self, cache: dict) -> None:
        """Plan for weights that never change. Call this first: another algorithm may then win."""
        self.task = self.task._replace(is_frozen=True)
        self.extras = self.extras._replace(weight_cache=cache)

    def with_operands(self, operands: Sequence[Array]) -> "Step":
        """The same step for other operands, which must have the same layouts."""
        step = object.__new__(Step)
        vars(step).update(vars(self), operands=operands)
        return step

    def repeat(self, operands: Sequence[Array]) -> Array:
        """The one result for other operands of the same layouts."""
        return self.with_operands(operands).run()[0]

    def fuse_prologue(self, prologue: Prologue) -> bool:
        """Have the kernel apply `prologue` as it packs its source. Return whether it can."""
        source, gate = self.operands[0], prologue.gate
        form = arrays.pitched_format(source)
        if form is None or not self._are_rows(prologue.norm or (), source.shape[1:2]):
            return False
        if gate is not None and not self._are_rows([gate], source.shape[:2]):
            return False
        task = self.task._replace(operands=(form, *self.task.operands[1:]), has_prologue=True)
        if self._plan_for(task).fuses_prologue:
            self.task, self.extras = task, self.extras._replace(prologue=prologue)
        return self.task is task

    def write_to(self, target: Array) -> bool:
        """Have the kernel store its result there, even with a pitch. Return whether it can."""
        dense, form = self.task.results[0], arrays.pitched_format(target)
        if not arrays.is_usable(target, dense):
            if form is None or form._replace(pitch=0) != dense:
                return False
            task = self.task._replace(results=(form,))
            if not self._plan_for(task).takes_pitch:
                return False
            self.task = task
        self.out = [target]
        return True

    def fuse(self, epilogue: Epilogue) -> bool:
        """Have the kernel apply `epilogue` as it stores its result. Return whether it can."""
        form, norm = self.task.results[0], epilogue.norm or ()
        is_known = self.device is dispatch.CPU or (epilogue.activation in ON_CUDA and not norm)
        beside = [each for each in (epilogue.addend, epilogue.gate) if each is not None]
        if (
            self.choice.plan.fuses_epilogue
            and is_known
            and all(each.shape == self.shape and arrays.is_usable(each, form) for each in beside)
            and self._are_rows(norm, self.shape[1:2])
        ):
            self.extras = self.extras._replace(epilogue=epilogue)
        return self.extras.epilogue is epilogue

    def _plan_for(self, task: Task) -> Plan:
        return dispatch.choose(self.device, task, self.algorithm).plan

    def _are_rows(self, given: Sequence[Array], shape: Shape) -> bool:
        """Whether these have this shape, in C order and in the dtype of the result."""
        form = Format(self.task.results[0].dtype)
        return all(each.shape == shape and arrays.is_usable(each, form) for each in given)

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
        given = results
        if task.operands[0].pitch:
            operands = [arrays.span(operands[0]), *operands[1:]]
        if task.results[0].pitch:
            given = [arrays.span(results[0])]
        if isinstance(operands[0], AbstractArray):
            operands[0].dry_run(self, operands, given)
        else:
            self.choice.plan.run(*operands, *given, extras=self.extras)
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
            return call.steps[0].with_operands(()).repeat  # it is kept, so it holds no array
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
