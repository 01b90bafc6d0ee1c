"""Loads, stores and arithmetic on four values at a time.

A vec4 is a tuple of four values, and a patch is a 4x4 matrix, as a tuple of four rows. Unlike an
array, a tuple always lives in registers.
"""

from numbaconv.core.window import ceil_div
from numbaconv.cuda.common.intrinsics import advance, like, read, read_vec4, write, write_vec4
from numbaconv.cuda.runtime.aliases import Pointer, Scalar
from numbaconv.cuda.runtime.compiler import device_function, uint32

Vec4 = tuple[Scalar, Scalar, Scalar, Scalar]
Patch = tuple[Vec4, Vec4, Vec4, Vec4]


def round_up(count: int, multiple: int = 4) -> int:
    return ceil_div(count, multiple) * multiple


@device_function
def splat(value: Scalar) -> Vec4:
    return value, value, value, value


@device_function
def add_products(sums: Vec4, left: Vec4, right: Vec4) -> Vec4:
    return (
        sums[0] + left[0] * right[0],
        sums[1] + left[1] * right[1],
        sums[2] + left[2] * right[2],
        sums[3] + left[3] * right[3],
    )


@device_function
def add_outer(sums: Patch, column: Vec4, row: Vec4) -> Patch:
    """`sums[i][j] + column[i] * row[j]`: sixteen multiply-adds for eight values."""
    return (
        add_products(sums[0], splat(column[0]), row),
        add_products(sums[1], splat(column[1]), row),
        add_products(sums[2], splat(column[2]), row),
        add_products(sums[3], splat(column[3]), row),
    )


@device_function
def load_vec4(
    array: Pointer, offset: int, step: int, count: int, is_inside: bool, zero: Scalar
) -> Vec4:
    """`load_scalars` in one access, for a step of one and a count that is a multiple of four."""
    if not (is_inside & (count > 0)):
        return splat(zero)
    four = read_vec4(array, uint32(offset))
    return like(zero, four[0]), like(zero, four[1]), like(zero, four[2]), like(zero, four[3])


@device_function
def load_scalars(
    array: Pointer, offset: int, step: int, count: int, is_inside: bool, zero: Scalar
) -> Vec4:
    """Four values that lie `step` apart. All but the first `count`, or all outside, are zeros."""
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
def store_four(
    array: Pointer, offset: int, step: int, count: int, as_vec4: int, values: Vec4
) -> None:
    """Store the first `count` values, `step` apart, or else all in one access."""
    if as_vec4:
        if count > 0:
            write_vec4(array, uint32(offset), values)
        return
    if count > 0:
        write(array, uint32(offset), values[0])
    if count > 1:
        write(array, uint32(offset + step), values[1])
    if count > 2:
        write(array, uint32(offset + 2 * step), values[2])
    if count > 3:
        write(array, uint32(offset + 3 * step), values[3])
