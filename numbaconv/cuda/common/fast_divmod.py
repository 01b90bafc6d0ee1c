"""Index arithmetic in 32 bits, for the tuned kernels.

A GPU has no instruction for integer division. A divisor that is known ahead turns it into a
multiplication: Granlund and Montgomery's division by invariant integers.
"""

from typing import NamedTuple

from numbaconv.cuda.common.intrinsics import scale_down
from numbaconv.cuda.runtime.compiler import device_function, int32, uint32


class FastDivmod(NamedTuple):
    """A divisor, with its reciprocal."""

    value: int
    multiplier: int  # the low 32 bits of a 33-bit reciprocal
    shift: int

    @classmethod
    def of(cls, value: int) -> "FastDivmod":
        shift = (value - 1).bit_length()
        multiplier = 2 ** (32 + shift) // value + 1
        return cls(value, (multiplier + 2**31) % 2**32 - 2**31, shift)


@device_function
def fast_divmod(number: int, divisor: FastDivmod) -> tuple[int, int]:
    """`divmod(number, divisor.value)`, for a number below 2**31."""
    quotient = scale_down(int32(number), divisor.multiplier, divisor.shift)
    return quotient, int32(number - quotient * divisor.value)


@device_function
def is_below(number: int, limit: int) -> bool:
    """`0 <= number < limit` in one comparison: as unsigned, a negative number is huge."""
    return uint32(number) < uint32(limit)
