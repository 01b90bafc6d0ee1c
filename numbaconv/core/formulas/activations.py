"""Activations and their gradients, alone and after a residual sum."""

from math import pi

from numbaconv.core.formulas.primitives import (
    Value,
    clamp,
    exponential,
    exponential_minus_one,
    normal_cdf,
    positive_part,
    where_positive,
)

GELU_SLOPE, GELU_CUBIC = (8 / pi) ** 0.5, 0.044715  # of its approximation by tanh


def relu(x: Value) -> tuple:
    return (positive_part(x),)


def add_relu(x: Value, addend: Value) -> tuple:
    return (positive_part(x + addend),)


def relu_gradient(dy: Value, gate: Value) -> tuple:
    return (where_positive(dy, gate),)


def add_relu_gradient(dy: Value, addend: Value, gate: Value) -> tuple:
    return (where_positive(dy + addend, gate),)


def relu6(x: Value) -> tuple:
    return (clamp(x, 0, 6),)


def relu6_gradient(dy: Value, x: Value) -> tuple:
    return (where_positive(where_positive(dy, x), 6 - x),)


def clip(x: Value, low: Value, high: Value) -> tuple:
    return (clamp(x, low, high),)


def leaky_relu(x: Value, slope: Value) -> tuple:
    return (positive_part(x) - slope * positive_part(-x),)


def leaky_relu_gradient(dy: Value, x: Value, slope: Value) -> tuple:
    return (dy * (slope + where_positive(1 - slope, x)),)


def tanh(x: Value) -> tuple:
    growth = exponential_minus_one(clamp(x + x, -40, 40))  # beyond that, the result is 1 or -1
    return (growth / (growth + 2),)


def tanh_gradient(dy: Value, y: Value) -> tuple:
    return (dy - dy * y * y,)


def sigmoid(x: Value) -> tuple:
    return (1 / (1 + exponential(-x)),)


def sigmoid_gradient(dy: Value, x: Value) -> tuple:
    decay = exponential(-abs(x))
    return (dy * decay / ((1 + decay) * (1 + decay)),)


def hardsigmoid(x: Value, slope: Value, offset: Value) -> tuple:
    return (clamp(x * slope + offset, 0, 1),)


def hardsigmoid_gradient(dy: Value, x: Value, slope: Value, offset: Value) -> tuple:
    """For an `offset` of one half, which centres the ramp on zero."""
    return (where_positive(dy * slope, offset - abs(x) * slope),)


def hardswish(x: Value) -> tuple:
    return (x * (clamp(x + 3, 0, 6) * (1 / 6)),)


def hardswish_gradient(dy: Value, x: Value) -> tuple:
    slope = 1 + where_positive(x / 3 - 0.5, 3 - x)
    return (where_positive(dy * slope, x + 3),)


def silu(x: Value) -> tuple:
    return (x / (1 + exponential(-x)),)


def silu_gradient(dy: Value, x: Value) -> tuple:
    gate = 1 / (1 + exponential(-x))
    return (dy * gate * (1 + x * (1 - gate)),)


def gelu(x: Value) -> tuple:
    return (x * normal_cdf(x),)


def gelu_gradient(dy: Value, x: Value) -> tuple:
    density = exponential(-0.5 * x * x) * (2 * pi) ** -0.5
    return (dy * (normal_cdf(x) + x * density),)


def tanh_gelu(x: Value) -> tuple:
    """`x * (1 + tanh(u / 2)) / 2` is `x / (1 + exp(-u))`."""
    u = GELU_SLOPE * x * (1 + GELU_CUBIC * x * x)
    return (x / (1 + exponential(-u)),)


def tanh_gelu_gradient(dy: Value, x: Value) -> tuple:
    x = clamp(x, -30, 30)  # beyond that the slope is 0 or 1, and the cube could overflow
    u = GELU_SLOPE * x * (1 + GELU_CUBIC * x * x)
    slope_of_u = GELU_SLOPE * (1 + 3 * GELU_CUBIC * x * x)
    gate = 1 / (1 + exponential(-u))
    return (dy * gate * (1 + x * (1 - gate) * slope_of_u),)
