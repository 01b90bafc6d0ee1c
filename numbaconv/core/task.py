"""What a device is asked to do, and the plan that it makes for that."""

from collections.abc import Callable, Hashable
from enum import StrEnum
from typing import Any, NamedTuple, TypeVar

from numbaconv.core.arrays import Array, Format
from numbaconv.core.formulas import Formula, activations

Derived = TypeVar("Derived")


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
    CROSS_ENTROPY = "cross-entropy"  # logits, labels -> dlogits, each label's loss
    SOFTMAX = "softmax"  # x -> y, along the last axis
    RESIZE = "resizing"  # x -> y, along one axis; or dy -> dx


class Task(NamedTuple):
    """Everything that a plan may depend on."""

    pass_: Pass
    problem: Any  # whichever kind of `Problem` suits the pass
    operands: tuple[Format, ...]
    results: tuple[Format, ...]
    precision: str = "full"
    is_frozen: bool = False  # whether the weights are packed only once
    has_prologue: bool = False  # whether the source will come with one
    is_literal: bool = False  # whether the edges must have just the definition's terms
    holds_pairs: bool = False  # whether each float32 of the operands stands for two bfloat16 values


class Prologue(NamedTuple):
    """What happens to the source of a convolution, before it is padded. It is one of:

    activation((x - mean) * scale + shift)
    x * gate
    """

    norm: tuple[Array, Array, Array] | None = None  # each channel's mean, scale and shift
    activation: Formula | None = None  # only ReLU
    gate: Array | None = None  # a value for each channel of each image


class Epilogue(NamedTuple):
    """What happens to a result before it is stored:

    gate(activation(result * scale + shift + addend))
    """

    addend: Array | None = None
    activation: Formula | None = None  # on a GPU, only ReLU
    gate: Array | None = None  # the result is zero wherever this is zero or less
    norm: tuple[Array, Array] | None = None  # each channel's scale and shift; only on the CPU

    def __bool__(self) -> bool:
        return any(each is not None for each in self)


NO_EPILOGUE, RELU = Epilogue(), Epilogue(activation=activations.relu)


class Extras(NamedTuple):
    """What a caller may add to one run of a plan."""

    epilogue: Epilogue = NO_EPILOGUE  # only for a plan that `fuses_epilogue`
    dbias: Array | None = None  # receives the bias gradient; only for a plan that `sums_bias`
    weight_cache: dict | None = None  # given by a layer whose weights never change
    prologue: Prologue = Prologue()  # only for a task that `has_prologue`

    def cached(self, key: Hashable, derive: Callable[[], Derived]) -> Derived:
        """Something derived from the weights, such as their packing. A cache makes it once."""
        if self.weight_cache is None:
            return derive()
        if key not in self.weight_cache:
            self.weight_cache[key] = derive()
        return self.weight_cache[key]


NO_EXTRAS = Extras()


class Plan(NamedTuple):
    """A task made ready to run. It holds tables and launch geometry, never weights.

    Call `run(*operands, *results, extras=...)`, with arrays that are dense and not empty. One
    with a pitch comes as its `span`. `extras` has no default, so that a plan that wraps another
    cannot forget to pass it on.
    """

    run: Callable[..., object]
    workspace_bytes: int
    macs: int | None = None  # the multiply-adds executed, if not those of the definition
    fuses_epilogue: bool = False  # whether it can apply an epilogue as it stores its result
    sums_bias: bool = False  # whether this weight gradient can sum the bias gradient on its way
    fuses_prologue: bool = False  # whether it can apply one as it packs a source of any pitch
    takes_pitch: bool = False  # whether its result may have one

    def wrapped(self, run: Callable[..., None], more_bytes: int = 0) -> "Plan":
        """A plan whose `run` calls this one's on dense arrays, and so can do what this one can."""
        size = self.workspace_bytes + more_bytes
        return Plan(run, size, self.macs, self.fuses_epilogue, self.sums_bias)


Planner = Callable[[Task, int], Plan]  # takes the device's threads or multiprocessors
