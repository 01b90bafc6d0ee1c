"""Floating-point arithmetic that NumPy lacks: fused, rounded one way, or flushed to zero."""

from collections.abc import Callable

import numpy as np

from numbaconv.emulator.lanes import Lanes

DIRECTIONS = {"rz": 0.0, "rm": -np.inf, "rp": np.inf}


def fused_multiply_add(left: Lanes, right: Lanes, addend: Lanes) -> Lanes:
    """A float32 product is exact in float64. A float64 one gets back what its rounding lost."""
    product = left.astype(np.float64, copy=False) * right
    total = product + addend
    if left.itemsize < 8:
        return total.astype(left.dtype)
    (left_high, left_low), (right_high, right_low) = _halves(left), _halves(right)
    lost = left_high * right_high - product + left_high * right_low + left_low * right_high
    lost = lost + left_low * right_low + _lost_in_sum(product, addend, total)
    return np.where(np.isfinite(lost) & (lost != 0), total + lost, total)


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
