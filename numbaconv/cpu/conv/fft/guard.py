"""Decide which of a transform's sums to keep, and add up the others by the definition.

A sum's error is far below `ERROR * norm(block) * norm(filter)`. So is that of adding its terms one
by one in float64. If both ends of that interval round to the same float32, the result has the very
bits that the definition gives, and nothing else in the block has left a trace in it. This is Ziv's
rounding test. On ordinary data, a few sums in ten thousand fail it.

A float64 result has no bits to spare. It is kept if it lies far above its error, which keeps signs
and zeros, and confines outliers. Calls that need more than that get another algorithm.
"""

import numpy as np

from numbaconv.core.window import Numbers
from numbaconv.cpu import simd
from numbaconv.cpu.runtime.kernel import Flat, Table, compiled

ERROR = 2.0**-45
DOUBLE_MARGIN = 2.0**13  # errors; a smaller float64 sum is not kept
LEAST_NORM = 1e-150  # the squares of smaller values may have underflowed
BURST = 2048  # terms that are added in registers, before their sum joins the total


def is_settled(total: Numbers, error: Numbers, bias: Numbers, is_double: bool) -> Numbers:
    """For arrays, or in a kernel for numbers. A NaN fails."""
    if is_double:
        return np.abs(total) > error * DOUBLE_MARGIN
    rounds_alike = np.float32(total - error + bias) == np.float32(total + error + bias)
    return rounds_alike & (np.abs(total) > error)  # or a zero could get either sign


@compiled(fastmath={"reassoc", "contract"})
def _short_dot(a: Flat, b: Flat, length: int) -> float:
    total = 0.0
    for index in range(length):
        total += simd.read(a, index) * simd.read(b, index)
    return total


@compiled
def dot(a: Flat, b: Flat, length: int) -> float:
    total = 0.0
    for start in range(0, length, BURST):
        total += _short_dot(a[start:], b[start:], min(BURST, length - start))
    return total


@compiled
def count_zeros(block: Flat, rows: Table, most: int) -> int:
    """For how many columns all these rows hold zeros. Blank regions would cost whole sums."""
    simd.keep_small()
    lanes = simd.lanes_of(block)
    for row in rows:
        for column in range(0, most, lanes):
            values = simd.load(block, block, row + column, min(lanes, most - column))
            others = simd.lane_bits(values != 0.0)
            if others:
                most = column + simd.lowest_bit(others)
                break
    return most
