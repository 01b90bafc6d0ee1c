"""One kernel text for two widths of access: a vec4 where the sizes allow it, or else one element.

A lane is one element's tuple of values, one from each array. A vec4 access gives four lanes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from numbaconv.core.formulas import Formula
from numbaconv.cuda.common.intrinsics import like, read_each, read_vec4, write_each, write_vec4
from numbaconv.cuda.common.vectors import splat
from numbaconv.cuda.runtime.aliases import DeviceFunction, NumbaType, Pointer, Scalar
from numbaconv.cuda.runtime.compiler import INLINED, device_function, extending

Lanes: TypeAlias = Any  # one lane, or a tuple of four


def read_four_lanes(zero: Scalar, arrays: tuple[Pointer, ...], offset: int) -> Lanes:
    """`read_each` of four consecutive elements, with one load from each array."""
    raise TypeError("lanes can be read only in a kernel")


def write_four_lanes(arrays: tuple[Pointer, ...], offset: int, lanes: Lanes) -> None:
    """`write_each` of four consecutive elements, with one store to each array."""
    raise TypeError("lanes can be written only in a kernel")


# The arrays' dtypes may differ, so no loop can run over them. These two recurse as they compile.
@extending.overload(read_four_lanes, jit_options=INLINED, strict=False)
def _read_in_kernels(zero: NumbaType, arrays: NumbaType, offset: NumbaType) -> Callable:
    def read_one(zero: Scalar, arrays: tuple[Pointer], offset: int) -> Lanes:
        a, b, c, d = read_vec4(arrays[0], offset)
        return (like(zero, a),), (like(zero, b),), (like(zero, c),), (like(zero, d),)

    def read_more(zero: Scalar, arrays: tuple[Pointer, ...], offset: int) -> Lanes:
        first = read_four_lanes(zero, arrays[:1], offset)
        rest = read_four_lanes(zero, arrays[1:], offset)
        return first[0] + rest[0], first[1] + rest[1], first[2] + rest[2], first[3] + rest[3]

    def read_none(zero: Scalar, arrays: tuple[()], offset: int) -> Lanes:
        return ()  # numba-cuda cannot give line information for a tuple of four empty lanes

    if len(arrays) == 0:
        return read_none
    return read_one if len(arrays) == 1 else read_more


@extending.overload(write_four_lanes, jit_options=INLINED, strict=False)
def _write_in_kernels(arrays: NumbaType, offset: NumbaType, lanes: NumbaType) -> Callable:
    def write_one(arrays: tuple[Pointer], offset: int, lanes: Lanes) -> None:
        write_vec4(arrays[0], offset, (lanes[0][0], lanes[1][0], lanes[2][0], lanes[3][0]))

    def write_more(arrays: tuple[Pointer, ...], offset: int, lanes: Lanes) -> None:
        a, b, c, d = lanes
        write_four_lanes(arrays[:1], offset, (a[:1], b[:1], c[:1], d[:1]))
        write_four_lanes(arrays[1:], offset, (a[1:], b[1:], c[1:], d[1:]))

    return write_one if len(arrays) == 1 else write_more


@device_function
def _alone(lane: tuple) -> Lanes:
    return lane


class Access(NamedTuple):
    name: str
    width: int  # in elements
    read: DeviceFunction  # (zero, arrays, offset) -> lanes
    write: DeviceFunction  # (arrays, offset, lanes)
    splat: DeviceFunction  # a lane -> lanes that all equal it

    @staticmethod
    def widest_for(*lengths: int) -> "Access":
        return SCALAR if any(length % VEC4.width for length in lengths) else VEC4

    def on_each_lane(self, function: Callable[[tuple], tuple]) -> DeviceFunction:
        of = device_function(function)

        def on_four(lanes: Lanes) -> Lanes:
            return of(lanes[0]), of(lanes[1]), of(lanes[2]), of(lanes[3])

        return of if self.width == 1 else device_function(on_four)

    def on_each_pair(self, function: Callable[[tuple, tuple], tuple]) -> DeviceFunction:
        of = device_function(function)

        def on_four(a: Lanes, b: Lanes) -> Lanes:
            c = b + ((), (), (), ())  # noqa: RUF005 (`b` is empty if it was read from no arrays)
            return of(a[0], c[0]), of(a[1], c[1]), of(a[2], c[2]), of(a[3], c[3])

        return of if self.width == 1 else device_function(on_four)

    def evaluator(self, formula: Formula) -> DeviceFunction:
        """The formula as a function of the operands' lanes and the coefficients'."""
        evaluate = device_function(formula)
        return self.on_each_pair(lambda operands, coefficients: evaluate(*operands + coefficients))


SCALAR = Access("scalar", 1, read_each, write_each, _alone)
VEC4 = Access("vec4", 4, read_four_lanes, write_four_lanes, splat)
