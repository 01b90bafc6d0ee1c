"""Where an element lies in a dense array of either memory order."""

from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from numbaconv.core.arrays import Format, dense_steps
from numbaconv.core.problem import Shape
from numbaconv.cuda.runtime.aliases import DeviceArray, Pointer, Scalar
from numbaconv.cuda.runtime.compiler import device_function
from numbaconv.cuda.runtime.launch import NullPointer

# An integer for each axis. If this were a tuple, mypy would think that `x[n, c]` might be one.
PerAxis: TypeAlias = Any
Triple = tuple[int, int, int]  # something for each of depth, height and width


class ArraySteps(NamedTuple):
    """The distances, in elements, in an array `[image, channel, pixel]`. Pixels are flat."""

    image: int
    channel: int
    pixel: int


class Tensor(NamedTuple):
    """An array that a kernel indexes as NumPy would, whatever its dtype and memory order.

        value = x[n, c, d, h, w]        # converted to the type of `x.zero`
        y[n, k, o, p, q] = value        # rounded to the dtype of `y`
        four = weight[c, k : k + 4]     # the only slice: a vec4, in one aligned load

    No bound is checked. `intrinsics.py` has the code behind the brackets.
    """

    data: Pointer
    zero: Scalar  # of the type in which elements are read
    steps: PerAxis  # between neighbours along each axis, in elements
    shape: PerAxis  # may be empty, if the kernel never asks for it

    def __getitem__(self, index: object) -> Scalar:
        raise TypeError("a tensor can be indexed only in a kernel")

    def __setitem__(self, index: object, value: Scalar) -> None:
        raise TypeError("a tensor can be indexed only in a kernel")

    @classmethod
    def of(cls, shape: Shape, form: Format, read_as: np.dtype) -> "Tensor":
        """A tensor as a plan holds it, with no data yet."""
        steps = dense_steps(shape, form.channels_last)
        return cls(NullPointer(form.dtype), read_as.type(0), steps, shape)

    @property
    def flat_steps(self) -> ArraySteps:
        return ArraySteps(self.steps[0], self.steps[1], self.steps[-1])

    def over(self, array: DeviceArray | None) -> "Tensor":
        return self if array is None else self._replace(data=array)


def with_flat_pixels(shape: Shape) -> Shape:
    return (*shape[:2], prod(shape[2:]))


def with_three_axes(shape: Shape) -> Shape:
    """Depth, height and width: a lower rank gets spatial axes of length one in front."""
    return (*shape[:2], *(1,) * (5 - len(shape)), *shape[2:])


@device_function
def unravel(pixel: int, height: int, width: int) -> Triple:
    """The layer, row and column of a pixel's flat number."""
    line, column = divmod(pixel, width)
    layer, row = divmod(line, height)
    return layer, row, column
