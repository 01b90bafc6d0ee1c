"""The arithmetic and memory that a dry run adds up."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from inspect import signature
from math import prod
from typing import Any

from numpy.lib.mixins import NDArrayOperatorsMixin

from numbaconv.core.arrays import Array
from numbaconv.core.formulas import Formula, activations
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Pass, Task
from numbaconv.functional.call import Step

# Each counts as one function, however it is computed.
ACTIVATIONS = {
    *(activations.relu6, activations.leaky_relu, activations.hardsigmoid, activations.hardswish),
    *(activations.tanh, activations.sigmoid, activations.silu),
    *(activations.gelu, activations.tanh_gelu),
}


@dataclass
class Work:
    """What one pass of one layer does."""

    macs: int = 0
    flops: int = 0
    executed_flops: int = 0
    moved_bytes: int = 0  # each operation's operands and results, once
    workspace_bytes: int = 0
    algorithm: str | None = None
    uncounted: set[str] = field(default_factory=set)  # the operations that have no rule

    def add(self, later: "Work") -> None:
        self.macs += later.macs
        self.flops += later.flops
        self.executed_flops += later.executed_flops
        self.moved_bytes += later.moved_bytes
        self.workspace_bytes = max(self.workspace_bytes, later.workspace_bytes)
        self.algorithm = self.algorithm or later.algorithm
        self.uncounted |= later.uncounted


class Ledger:
    def __init__(self) -> None:
        self.live_bytes = self.peak_bytes = 0
        self.work = Work()  # of the layer that is running

    def add_operation(self, flops: int, arrays: Sequence[Array]) -> None:
        self.work.flops += flops
        self.work.executed_flops += flops
        self.work.moved_bytes += sum(getattr(array, "nbytes", 0) for array in arrays)

    def add_step(self, step: Step, arrays: Sequence[Array]) -> None:
        work, task, plan = self.work, step.task, step.choice.plan
        self.add_operation(_flops(task), arrays)
        if step.extras.dbias is not None:
            self.add_operation(prod(task.problem.output_shape), [step.extras.dbias])
        if isinstance(task.problem, ConvProblem):
            work.macs += task.problem.macs
            work.executed_flops -= 0 if plan.macs is None else 2 * (task.problem.macs - plan.macs)
        work.workspace_bytes = max(work.workspace_bytes, step.workspace_bytes)
        work.algorithm = work.algorithm or step.choice.algorithm
        Allocation(self, plan.workspace_bytes)


class Allocation:
    """Memory that counts for as long as this object lives."""

    is_resident = False  # whether the model owns it

    def __init__(self, ledger: Ledger, nbytes: int) -> None:
        self.ledger, self.nbytes = ledger, nbytes
        ledger.live_bytes += nbytes
        ledger.peak_bytes = max(ledger.peak_bytes, ledger.live_bytes)

    def __del__(self) -> None:
        self.ledger.live_bytes -= self.nbytes


def _flops(task: Task) -> int:
    problem = task.problem
    match task.pass_:
        case Pass.CONV | Pass.CONV_INPUT | Pass.CONV_WEIGHT:
            result = problem.output_shape if task.pass_ is Pass.CONV else problem.input_shape
            has_bias = len(task.operands) > 2
            return 2 * problem.macs + has_bias * prod(result)
        case Pass.APPLY:
            return operations_in(problem.formula) * prod(problem.shape)
        case Pass.CHANNEL_SUM | Pass.FORMULA_SUM:
            return (operations_in(problem.formula) + len(task.results)) * prod(problem.shape)
        case Pass.RESIZE:  # the nearest pixel is only copied
            return 0 if problem.sampling.rounding and not problem.is_backward else 2 * problem.reads
        case Pass.MAX_ROUTE:
            return prod(problem.output_shape)
        case Pass.MAX_INPUT:
            return problem.reads + prod(problem.output_shape)
    return problem.reads


class _OperationCounter(NDArrayOperatorsMixin):
    """A value that counts the arithmetic and comparisons done with it."""

    operations = 0

    def __array_ufunc__(self, *_: Any, **__: Any) -> "_OperationCounter":
        self.operations += 1
        return self

    def __array_function__(self, *_: Any) -> "_OperationCounter":
        return self


@cache
def operations_in(formula: Formula) -> int:
    if formula in ACTIVATIONS:
        return 1
    counter = _OperationCounter()
    formula(*[counter] * len(signature(formula).parameters))
    return counter.operations
