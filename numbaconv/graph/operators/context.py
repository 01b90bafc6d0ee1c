"""The table of operators, and what the executor gives each beside its node's arguments."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from numbaconv.core.arrays import Array
from numbaconv.core.problem import Shape
from numbaconv.functional.formulas import Formulas

Operator = Callable[..., Array]
Defined = TypeVar("Defined", bound=Operator)
OPERATORS: dict[str, Operator] = {}


class Context(NamedTuple):
    formulas: Formulas
    packed: dict | None = None  # for the node's packed weights, if they never change
    # Where a result of this shape and dtype should go. An operator need not ask: it saves a copy.
    target: Callable[[Shape, np.dtype], Array | None] = lambda shape, dtype: None

    @property
    def device(self) -> str | None:
        return self.formulas.device


def operator(function: Defined) -> Defined:
    """Register a function under its own name, less the underscore of one that Python has taken."""
    OPERATORS[function.__name__.removesuffix("_")] = function
    return function


@operator
def call(context: Context, x: Array, function: Callable[[Array], Array]) -> Array:
    """A user's own code, which runs on every call."""
    return function(x)


@operator
def on_sizes(context: Context, function: Callable[..., np.ndarray], **sizes: Array) -> np.ndarray:
    """Arithmetic on the results of `shape`. It is done while planning, and launches nothing."""
    return function(*sizes.values())
