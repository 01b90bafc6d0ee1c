"""Floating-point arithmetic that NumPy lacks: fused, rounded one way, flushed to zero, or short."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np

from numbaconv.emulator.lanes import Lanes

DIRECTIONS = {"rz": 0.0, "rm": -np.inf, "rp": np.inf}


def fused_multiply_add(left: Lanes, right: Lanes, addend: Lanes) -> Lanes:
    """A float64 product gets back what its rounding lost. A shorter one is exact in float64."""
    if left.dtype == np.float32:
        return _float32_fma()(left, right, addend)
    product = left.astype(np.float64, copy=False) * right
    total = product + addend
    if left.itemsize < 8:
        return total.astype(left.dtype)
    (left_high, left_low), (right_high, right_low) = _halves(left), _halves(right)
    lost = left_high * right_high - product + left_high * right_low + left_low * right_high
    lost = lost + left_low * right_low + _lost_in_sum(product, addend, total)
    return np.where(np.isfinite(lost) & (lost != 0), total + lost, total)


@cache
def _float32_fma() -> Callable[..., Lanes]:
    """Compiled, since it is most of the emulator's work."""
    lost_in_sum = numba.njit(_lost_in_sum)

    @numba.vectorize(["float32(float32, float32, float32)"])
    def fma(left: Any, right: Any, addend: Any) -> Any:
        product = np.float64(left) * right
        total = np.float64(product + addend)
        lost = lost_in_sum(product, addend, total)
        # If an inexact sum is rounded to odd, its second rounding gives what one alone would.
        odd = (total.view(np.int64) - ((lost < 0) != (total < 0))) | 1
        return np.int64(odd).view(np.float64) if abs(lost) > 0 else total

    return fma


def _halves(value: Lanes) -> tuple[Lanes, Lanes]:
    """Two parts of 26 bits, whose products are exact (Dekker)."""
    scaled = value * (2**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


def _lost_in_sum(left: Lanes, right: Lanes, total: Lanes) -> Lanes:
    arrived = total - left
    return (left - (total - arrived)) + (right - arrived)


def toward(direction: float, function: Callable[..., Lanes], *operands: Lanes) -> Lanes:
    """The function's float32 result, rounded toward `direction` instead of to the nearest."""
    exact = function(*(operand.astype(np.float64) for operand in operands))
    nearest = exact.astype(np.float32)
    has_overshot = np.where(exact > direction, nearest > exact, nearest < exact)
    return np.where(has_overshot, np.nextafter(nearest, np.float32(direction)), nearest)


def flushing(function: Callable[..., Lanes], *operands: Lanes) -> Lanes:
    """`ftz`: subnormal float32 operands and results become zero."""

    def flush(value: Lanes) -> Lanes:
        if value.dtype != np.float32:
            return value
        return np.where(abs(value) < np.finfo(np.float32).tiny, value * 0, value)

    return flush(function(*map(flush, operands)))


def from_bfloat16(bits: Lanes) -> Lanes:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bfloat16(value: Lanes) -> Lanes:
    """The bits of the nearest: eight significant ones, or fewer if it is subnormal."""
    value = value.astype(np.float64)
    unit = np.ldexp(1.0, np.maximum(np.frexp(value)[1], -125) - 8)
    return ((np.rint(value / unit) * unit).astype(np.float32).view(np.uint32) >> 16).astype("u2")
