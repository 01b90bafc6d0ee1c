"""What a device is asked to do, and the record of one way to do it."""

from collections.abc import Callable, Collection, Hashable
from enum import StrEnum
from typing import Any, NamedTuple, TypeVar

from numbaconv.arrays import Format

Kept = TypeVar("Kept")


class Pass(StrEnum):
    """One computation. The comments give its operands and results, in order."""

    CONV = "forward"  # x, weight, [bias] -> y
    CONV_INPUT = "input gradient"  # dy, weight, [bias] -> dx; also the transposed convolution
    CONV_WEIGHT = "weight gradient"  # x, dy -> dweight
    CHANNEL_SUM = "bias gradient"  # dy -> dbias
    AVERAGE = "average"  # x -> y
    AVERAGE_INPUT = "average gradient"  # dy -> dx
    MAX = "maximum"  # x -> y, [indices]
    MAX_INPUT = "maximum gradient"  # dy, x -> dx
    MAX_ROUTE = "maximum gradient by indices"  # dy, indices -> dx
    APPLY = "formula"  # operands, coefficients -> the formula's results
    FORMULA_SUM = "sum of a formula"  # the same -> each result's sum by channel


class Task(NamedTuple):
    """Everything that a plan may depend on."""

    pass_: Pass
    problem: Any  # a ConvProblem, a PoolProblem or a CellProblem, to suit the pass
    operands: tuple[Format, ...]
    results: tuple[Format, ...]
    precision: str = "full"
    is_frozen: bool = False  # whether the weights are packed only once
    is_literal: bool = False  # whether the edges must have just the definition's terms


class Epilogue(NamedTuple):
    """What happens to a result before it is stored: a sum, then a ReLU or a ReLU's gradient."""

    addend: Any = None
    rectifies: bool = False
    gate: Any = None  # the result is zero wherever this is zero or less

    def __bool__(self) -> bool:
        return self.rectifies or self.addend is not None or self.gate is not None


NOTHING, RECTIFY = Epilogue(), Epilogue(rectifies=True)


class Plan(NamedTuple):
    """A task made ready to run. It holds tables and launch geometry, never weights.

    `extras` names the keywords that `run` can also take:

    - `epilogue`, to apply to the result as it is stored
    - `store`, a dictionary in which to keep the packed weights of a layer that never changes
    - `dbias`, an array for the bias gradient, which a weight gradient can sum on its way
    """

    run: Callable[..., None]  # takes the operands, then the results, all dense and not empty
    workspace_bytes: int
    macs: int | None = None  # the multiply-adds executed, if not those of the definition
    extras: Collection[str] = ()


def kept(store: dict | None, key: Hashable, derive: Callable[[], Kept]) -> Kept:
    """Something derived from the weights, such as their packing. With a store, it is made once."""
    if store is None:
        return derive()
    if key not in store:
        store[key] = derive()
    return store[key]


Planner = Callable[[Task, int], Plan]


class Algorithm(NamedTuple):
    """One of a device's ordered list. `auto` takes the first that accepts and prefers a task."""

    name: str
    planners: dict[Pass, Planner]  # each takes the task and the device's `workers()`
    rejects: Callable[[Task], str | None] = lambda task: None  # why it cannot run
    prefers: Callable[[Task], bool] = lambda task: True  # whether it is fast there

    def rejection(self, task: Task) -> str | None:
        if task.pass_ not in self.planners:
            return f"it has no kernel for the {task.pass_}"
        return self.rejects(task)
