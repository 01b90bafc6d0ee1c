"""The exponential function on vectors, and two functions that are made from it."""

from collections.abc import Sequence
from functools import cache
from math import erfc, exp, factorial, log

import numpy as np
from llvmlite import ir

from numbaconv.core.formulas import primitives
from numbaconv.cpu.simd.aliases import Builder, Value
from numbaconv.cpu.simd.vector import FUSABLE, absolute, as_integers, clamp, define

LOG_2 = 355 / 512, -2.1219444005469058e-4  # in two parts, the first of which multiplies exactly
KNEE, FAR_TAIL = 3, 12  # standard deviations


def _is_float32(x: Value) -> bool:
    return x.type.element == ir.FloatType()


def _constant(like: Value, number: float) -> Value:
    return like.type([number] * like.type.count)


def _multiply_add(builder: Builder, value: Value, factor: Value, addend: Value) -> Value:
    return builder.fadd(builder.fmul(value, factor, flags=FUSABLE), addend, flags=FUSABLE)


def _polynomial(builder: Builder, x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. The constant term comes first."""
    total = _constant(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = _multiply_add(builder, total, x, _constant(x, coefficient))
    return total


def _reduce_range(builder: Builder, x: Value) -> tuple[Value, Value]:
    """`2**n` and a small `r`, such that `exp(x) = 2**n * exp(r)`."""
    fraction_bits, bias = (23, 127) if _is_float32(x) else (52, 1023)
    x = clamp(builder, x, _constant(x, -bias * log(2)), _constant(x, (bias + 1) * log(2)))
    # Adding this rounds to an integer, and leaves the exponent of `2**n` in the lowest bits.
    rounder = _constant(x, 1.5 * 2**fraction_bits + bias)
    shifted = _multiply_add(builder, x, _constant(x, 1 / log(2)), rounder)
    n, exponent = builder.fsub(shifted, rounder), as_integers(builder, shifted)
    power = builder.shl(exponent, _constant(exponent, fraction_bits))
    for part in LOG_2:
        x = _multiply_add(builder, n, _constant(x, -part), x)
    return builder.bitcast(power, x.type), x


def _taylor_series(like: Value) -> list[float]:
    return [1 / factorial(degree) for degree in range(8 if _is_float32(like) else 14)]


def exponential(builder: Builder, x: Value) -> Value:
    """Within a factor of two of overflow it gives infinity, and for subnormal results zero."""
    power, r = _reduce_range(builder, x)
    return builder.fmul(_polynomial(builder, r, _taylor_series(x)), power)


def exponential_minus_one(builder: Builder, x: Value) -> Value:
    """`2**n * (exp(r) - 1) + (2**n - 1)`, where the series leaves out its first term."""
    power, r = _reduce_range(builder, x)
    growth = builder.fmul(_polynomial(builder, r, _taylor_series(x)[1:]), r)
    return _multiply_add(builder, growth, power, builder.fsub(power, _constant(x, 1)))


def normal_cdf(builder: Builder, x: Value) -> Value:
    """The tail beyond `z` is `exp(-z**2 / 2)` times a polynomial in `KNEE / (KNEE + z)`."""
    knee = _constant(x, KNEE)
    t = builder.fdiv(knee, builder.fadd(knee, absolute(builder, x)))
    bell = exponential(builder, builder.fmul(builder.fmul(x, x), _constant(x, -0.5)))
    tail = builder.fmul(bell, _polynomial(builder, t, _tail_series(7 if _is_float32(x) else 18)))
    is_left = builder.fcmp_ordered("<", x, _constant(x, 0))
    return builder.select(is_left, tail, builder.fsub(_constant(x, 1), tail))


@cache
def _tail_series(degree: int) -> list[float]:
    """Chebyshev's interpolation, which is within a few roundings at these degrees."""

    def over_bell_and_t(t: float) -> float:
        z = KNEE / t - KNEE
        return erfc(z * 0.5**0.5) / 2 * exp(z * z / 2) / t

    domain = KNEE / (KNEE + FAR_TAIL), 1
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(over_bell_and_t), degree, domain)
    series = fit.convert(kind=np.polynomial.Polynomial, domain=(-1, 1))
    return [0.0, *map(float, series.coef)]


define(primitives.exponential, exponential, 1)
define(primitives.exponential_minus_one, exponential_minus_one, 1)
define(primitives.normal_cdf, normal_cdf, 1)
