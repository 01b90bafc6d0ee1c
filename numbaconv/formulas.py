"""What happens to one cell, as plain functions that each device compiles for itself.

A formula takes a value from each operand, then its channel's coefficients, and returns a tuple.
The CPU runs it on vectors, a GPU on single numbers, and the reference on whole arrays. It may use
arithmetic and the three primitives below, but no constants, which would make it float64.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Formula = Callable[..., tuple]


def positive_part(x: Any) -> Any:
    return np.where(x < 0, 0, x)


def where_positive(value: Any, gate: Any) -> Any:
    """`value`, or zero where `gate` is zero or less. A NaN is neither."""
    return np.where(gate <= 0, 0, value)


def square_root(x: Any) -> Any:
    return np.sqrt(x)


def identity(x: Any) -> tuple:
    return (x,)


def add(x: Any, addend: Any) -> tuple:
    return (x + addend,)


def multiply(x: Any, factor: Any) -> tuple:
    return (x * factor,)


def tanh_gradient(dy: Any, y: Any) -> tuple:
    return (dy - dy * y * y,)


def rectify(x: Any) -> tuple:
    return (positive_part(x),)


def add_rectify(x: Any, addend: Any) -> tuple:
    return (positive_part(x + addend),)


def mask(dy: Any, gate: Any) -> tuple:
    return (where_positive(dy, gate),)


def add_mask(dy: Any, addend: Any, gate: Any) -> tuple:
    return (where_positive(dy + addend, gate),)


def squared_deviation(x: Any, mean: Any) -> tuple:
    return ((x - mean) * (x - mean),)


def normalise(x: Any, mean: Any, scale: Any, shift: Any) -> tuple:
    return ((x - mean) * scale + shift,)


def normalise_rectify(x: Any, mean: Any, scale: Any, shift: Any) -> tuple:
    return (positive_part((x - mean) * scale + shift),)


def normalise_add_rectify(x: Any, addend: Any, mean: Any, scale: Any, shift: Any) -> tuple:
    return (positive_part((x - mean) * scale + shift + addend),)


def normalise_sums(dy: Any, x: Any, mean: Any) -> tuple:
    return dy, dy * (x - mean)


def normalise_gradient(dy: Any, x: Any, mean: Any, scale: Any, mean_dy: Any, slope: Any) -> tuple:
    return ((dy - mean_dy - (x - mean) * slope) * scale,)


# An infinite parameter times a decay of zero would be NaN, hence each `where_positive`.
def descend(data: Any, grad: Any, decay: Any, rate: Any) -> tuple:
    return (data - rate * (grad + decay * where_positive(data, decay)),)


def descend_with_momentum(
    data: Any,
    grad: Any,
    velocity: Any,
    decay: Any,
    momentum: Any,
    undamped: Any,
    velocity_rate: Any,
    grad_rate: Any,
) -> tuple:
    grad = grad + decay * where_positive(data, decay)
    velocity = momentum * velocity + undamped * grad
    return data - (velocity_rate * velocity + grad_rate * grad), velocity


def approach_one(share: Any, weight: Any) -> tuple:
    """A running average of ones."""
    return (share + weight - weight * share,)


def adam(
    data: Any,
    grad: Any,
    mean: Any,
    mean_square: Any,
    decay: Any,
    rate: Any,
    epsilon: Any,
    mean_weight: Any,
    square_weight: Any,
    mean_share: Any,
    square_share: Any,
) -> tuple:
    """The averages start at zero, so each is divided by the share that it has reached."""
    grad = grad + decay * where_positive(data, decay)
    mean = mean + mean_weight * (grad - mean)
    mean_square = mean_square + square_weight * (grad * grad - mean_square)
    size = (square_root(mean_square / square_share) + epsilon) * mean_share
    return data - rate * mean / size, mean, mean_square


BUSY_ROUNDS = 400
BUSY_FLOPS = 2 * 12 * BUSY_ROUNDS


def keep_busy(x: Any) -> tuple:
    """Nothing but multiply-adds, in twelve chains so that none waits for another."""
    a, b, c = x + x, x * x, x - x
    d, e, f, g, h, i, j, k, m = a + x, b + x, a + a, b + b, a * a, b * b, a + b, a * b, a - b
    for _ in range(BUSY_ROUNDS):
        a, b, c, d, e, f = a * x + x, b * x + x, c * x + x, d * x + x, e * x + x, f * x + x
        g, h, i, j, k, m = g * x + x, h * x + x, i * x + x, j * x + x, k * x + x, m * x + x
    return (a + b + c + d + e + f + g + h + i + j + k + m,)
