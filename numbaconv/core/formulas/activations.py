"""Activations and their gradients, alone and after a residual sum."""

from math import pi

from numbaconv.core.formulas.primitives import (
    Value,
    clamp,
    exponential,
    positive_part,
    where_positive,
)


def relu(x: Value) -> tuple:
    return (positive_part(x),)


def add_relu(x: Value, addend: Value) -> tuple:
    return (positive_part(x + addend),)


def relu_gradient(dy: Value, gate: Value) -> tuple:
    return (where_positive(dy, gate),)


def add_relu_gradient(dy: Value, addend: Value, gate: Value) -> tuple:
    return (where_positive(dy + addend, gate),)


def tanh_gradient(dy: Value, y: Value) -> tuple:
    return (dy - dy * y * y,)


# The rest are for the CPU alone, where a constant takes the type of the vector beside it.


def relu6(x: Value) -> tuple:
    return (clamp(x, 0, 6),)


def hardswish(x: Value) -> tuple:
    return (x * (clamp(x + 3, 0, 6) * (1 / 6)),)


def silu(x: Value) -> tuple:
    return (x / (1 + exponential(-x)),)


def gelu(x: Value) -> tuple:
    """The normal distribution's tail is Abramowitz and Stegun's 7.1.26: too rough for float64."""
    size = clamp(abs(x), 0, 16)  # beyond that the tail is zero, and must not meet an infinity
    t = 1 / (1 + 0.3275911 * 0.5**0.5 * size)
    series = 0.254829592 + t * (
        -0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))
    )
    tail = 0.5 * t * series * exponential(-0.5 * size * size)
    return (positive_part(x) - size * tail,)


def tanh_gelu(x: Value) -> tuple:
    """`x * (1 + tanh(u)) / 2` is `x / (1 + exp(-2 * u))`."""
    u = (2 / pi) ** 0.5 * x * (1 + 0.044715 * x * x)
    return (x / (1 + exponential(-2 * u)),)
