"""What a formula may call. These bodies serve NumPy; each device has its own for the same names."""

from typing import Any, TypeAlias

import numpy as np

Value: TypeAlias = Any  # a number on a GPU, a vector on the CPU, or an array in the reference


def positive_part(x: Value) -> Value:
    return np.where(x < 0, 0, x)


def where_positive(value: Value, gate: Value) -> Value:
    """`value`, or zero where `gate` is zero or less. A NaN is neither."""
    return np.where(gate <= 0, 0, value)


def square_root(x: Value) -> Value:
    return np.sqrt(x)


# A GPU has no bodies for the rest.


def clamp(x: Value, low: float, high: float) -> Value:
    """A NaN stays one."""
    return np.clip(x, low, high)


def exponential(x: Value) -> Value:
    return np.exp(x)
