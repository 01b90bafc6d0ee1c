"""Decide which of a transform's sums to keep, and add up the others by the definition.

A sum's error stays below `ERROR * norm(block) * norm(filter)`, and so does that of adding its terms
in float64. If both ends of that interval round to the same float32, the result has the very
bits that the definition gives, and nothing else in the block has left a trace in it. This is Ziv's
rounding test. On ordinary data, about one sum in ten thousand fail it.

A float64 result has no bits to spare. It is kept if it lies far above its error, which keeps signs
and zeros, and confines outliers. Calls that need more than that get another algorithm.
"""

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.runtime.kernel import Flat, Table, compiled, inlined

ERROR = 2.0**-49  # a few times the worst that has been seen, and a thousand times the usual
# A sum is kept only if it is so many times its error: in float32, and in float64.
SINGLE_MARGIN, DOUBLE_MARGIN = 2.0**8, 2.0**17
DOUBLE_LANES = simd.lanes(8)
LEAST_NORM = 1e-150  # the squares of smaller values may have underflowed
BURST = 512  # terms that are added in registers, before their sum joins the total


@inlined
def is_settled(like: Flat, total: float, error: float, bias: float) -> bool:
    """Whether a sum may be stored in the type of `like`. A NaN may not."""
    if simd.lanes_of(like) == DOUBLE_LANES:
        return abs(total) > error * DOUBLE_MARGIN
    rounds_alike = np.float32(total - error + bias) == np.float32(total + error + bias)
    return rounds_alike & (abs(total) > error * SINGLE_MARGIN)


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
