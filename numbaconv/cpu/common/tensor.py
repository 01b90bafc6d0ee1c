"""An array that a kernel indexes as `x[n, c, d, h, w]`, whatever its memory order and dtype.

Numba's own arrays cannot hold 16-bit floats, and would be compiled for each memory order.
"""

import operator
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba import types
from numba.extending import overload

from numbaconv.core import arrays
from numbaconv.core.problem import Shape
from numbaconv.cpu import simd
from numbaconv.cpu.runtime.kernel import Flat, inlined


class StridedArray(NamedTuple):
    values: Flat  # flat
    shape: Shape
    steps: Shape


# A `StridedArray` in a kernel. Its elements are read as float64, and rounded as they are written.
Tensor: TypeAlias = Any


def tensor(values: np.ndarray, shape: Shape, form: arrays.Format, spatial_axes: int) -> Tensor:
    """Missing spatial axes come first, with a length of one. A single one stands for them all."""
    spatial = (prod(shape[2:]),) if spatial_axes == 1 else shape[2:]
    shape = (*shape[:2], *[1] * (spatial_axes - len(spatial)), *spatial)
    return StridedArray(values, shape, arrays.dense_steps(shape, form.channels_last))


@inlined
def offset_of(array: Tensor, index: Shape) -> int:
    offset = 0
    for axis in range(len(index)):
        offset += index[axis] * array.steps[axis]
    return offset


def _is_tensor(kind: types.Type) -> bool:
    return getattr(kind, "instance_class", None) is StridedArray


@overload(operator.getitem, strict=False)
def _read(array: types.Type, index: types.Type) -> Callable[..., float] | None:
    if _is_tensor(array) and isinstance(index, types.BaseTuple):
        return lambda array, index: np.float64(simd.read(array.values, offset_of(array, index)))
    return None


@overload(operator.setitem, strict=False)
def _write(array: types.Type, index: types.Type, value: types.Type) -> Callable[..., None] | None:
    if _is_tensor(array):
        return lambda array, index, value: simd.write(array.values, offset_of(array, index), value)
    return None
