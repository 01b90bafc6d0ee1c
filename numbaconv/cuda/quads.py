"""What the tuned kernels are made of: 32-bit division, and arithmetic on fours of values.

A quad is a tuple of four values and a patch is four quads. Tuples live in registers.
"""

from typing import Any, NamedTuple

from numbaconv.cuda.intrinsics import advance, like, read, read_quad, scale_down, write, write_quad
from numbaconv.cuda.toolchain import device_function, types

int32, uint32 = types.int32, types.uint32
Quad = tuple[Any, Any, Any, Any]
Patch = tuple[Quad, Quad, Quad, Quad]


class Divisor(NamedTuple):
    """A GPU has no integer division. Knowing the divisor ahead turns it into a multiplication."""

    value: int
    multiplier: int  # the low 32 bits of a 33-bit reciprocal
    shift: int

    @classmethod
    def of(cls, value: int) -> "Divisor":
        shift = (value - 1).bit_length()
        multiplier = 2 ** (32 + shift) // value + 1
        return cls(value, (multiplier + 2**31) % 2**32 - 2**31, shift)


@device_function
def divide(number: int, divisor: Divisor) -> tuple[int, int]:
    """`divmod`, for a number below 2**31."""
    quotient = scale_down(int32(number), divisor.multiplier, divisor.shift)
    return quotient, int32(number - quotient * divisor.value)


@device_function
def is_below(number: int, limit: int) -> bool:
    """`0 <= number < limit` in one comparison: as unsigned, a negative number is huge."""
    return uint32(number) < uint32(limit)


@device_function
def four(value: Any) -> Quad:
    return value, value, value, value


@device_function
def add_products(sums: Quad, left: Quad, right: Quad) -> Quad:
    return (
        sums[0] + left[0] * right[0],
        sums[1] + left[1] * right[1],
        sums[2] + left[2] * right[2],
        sums[3] + left[3] * right[3],
    )


@device_function
def add_outer(sums: Patch, column: Quad, row: Quad) -> Patch:
    """Sixteen multiply-adds for eight values read: the point of a register tile."""
    return (
        add_products(sums[0], four(column[0]), row),
        add_products(sums[1], four(column[1]), row),
        add_products(sums[2], four(column[2]), row),
        add_products(sums[3], four(column[3]), row),
    )


@device_function
def load_together(
    array: Any, offset: int, step: int, count: int, is_inside: bool, zero: Any
) -> Quad:
    """Four channels in one access, or zeros if there are none or they are outside."""
    if not (is_inside & (count > 0)):
        return four(zero)
    quad = read_quad(array, uint32(offset))
    return like(zero, quad[0]), like(zero, quad[1]), like(zero, quad[2]), like(zero, quad[3])


@device_function
def load_apart(array: Any, offset: int, step: int, count: int, is_inside: bool, zero: Any) -> Quad:
    """The first `count` of four channels that lie `step` apart, and zeros for the rest."""
    first = advance(array, offset)
    second = advance(first, step)
    third = advance(second, step)
    return (
        like(zero, read(first, 0)) if is_inside & (count > 0) else zero,
        like(zero, read(second, 0)) if is_inside & (count > 1) else zero,
        like(zero, read(third, 0)) if is_inside & (count > 2) else zero,
        like(zero, read(advance(third, step), 0)) if is_inside & (count > 3) else zero,
    )


@device_function
def store(array: Any, offset: int, step: int, count: int, together: int, quad: Quad) -> None:
    """The first `count` values of a quad, `step` apart."""
    if together:
        if count > 0:
            write_quad(array, uint32(offset), quad)
        return
    if count > 0:
        write(array, uint32(offset), quad[0])
    if count > 1:
        write(array, uint32(offset + step), quad[1])
    if count > 2:
        write(array, uint32(offset + 2 * step), quad[2])
    if count > 3:
        write(array, uint32(offset + 3 * step), quad[3])
