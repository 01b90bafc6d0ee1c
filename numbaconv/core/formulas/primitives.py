"""What a formula may call. These bodies serve NumPy; each device has its own for the same names."""

from math import erfc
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


def clamp(x: Value, low: Value, high: Value) -> Value:
    """A NaN stays one. If the bounds cross, `high` wins."""
    return np.minimum(np.maximum(x, low), high)


def exponential(x: Value) -> Value:
    return np.exp(x)


def exponential_minus_one(x: Value) -> Value:
    """Accurate near zero too."""
    return np.expm1(x)


def normal_cdf(x: Value) -> Value:
    """The share of the standard normal distribution that lies below `x`."""
    cdf = np.frompyfunc(lambda z: erfc(-z * 0.5**0.5) / 2, 1, 1)(x)
    return cdf.astype(x.dtype) if isinstance(cdf, np.ndarray) else cdf
