"""Memory orders: C-contiguous or channels-last, and how to tell which an array is nearest to."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from numbaconv.core.arrays.abstract import Array, on_gpu
from numbaconv.core.arrays.dtypes import native_dtype

CACHE_LINE = 64

Layout = tuple[tuple[int, ...], tuple[int, ...], np.dtype]  # an array's shape, strides and type


class Format(NamedTuple):
    """How an array is stored. It is dense, unless it has a `pitch`."""

    dtype: np.dtype
    channels_last: bool = False
    pitch: int = 0  # for some channels of a channels-last array: the channels of the whole

    def steps(self, shape: tuple[int, ...], unit: int = 1) -> tuple[int, ...]:
        whole = (shape[0], self.pitch, *shape[2:]) if self.pitch else shape
        return dense_steps(whole, self.channels_last, unit)


@lru_cache(maxsize=1024)
def dense_steps(shape: tuple[int, ...], channels_last: bool, unit: int = 1) -> tuple[int, ...]:
    """The distance between neighbours along each axis of a dense array."""
    steps = [0] * len(shape)
    for axis in _innermost_first(len(shape), channels_last):
        steps[axis] = unit
        unit *= max(shape[axis], 1)
    return tuple(steps)


def format_of(array: np.ndarray) -> Format:
    """The format of `array`, or of its dense copy if it needs one."""
    return format_for((array.shape, array.strides, array.dtype))


@lru_cache(maxsize=1024)
def format_for(layout: Layout) -> Format:
    shape, strides, dtype = layout
    native = native_dtype(dtype)
    if len(shape) < 3 or strides[1] == 0:
        return Format(native)
    spatial = [axis for axis in range(2, len(shape)) if shape[axis] > 1 and strides[axis]]
    if not spatial:  # the order shows only in the strides written on axes of length one
        return Format(native, shape[1] > 1 and strides[-1] == shape[1] * strides[1])
    batch = [0] if shape[0] > 1 and strides[0] else []
    steps = [abs(strides[axis]) for axis in (1, *reversed(spatial), *batch)]
    return Format(native, steps == sorted(steps))


def pitched_format(array: Array) -> Format | None:
    """The format in which a channels-last array, or a slice of its channels, needs no copy."""
    dense = Format(native_dtype(array.dtype), channels_last=True)
    pitched = dense._replace(pitch=max(array.strides[-1] // array.itemsize, array.shape[1]))
    return next((form for form in (dense, pitched) if is_usable(array, form)), None)


def is_usable(array: np.ndarray, form: Format) -> bool:
    """Whether kernels can use `array` as it is, as an array of this format."""
    return is_aligned(array) and is_dense((array.shape, array.strides, array.dtype), form)


@lru_cache(maxsize=1024)
def is_dense(layout: Layout, form: Format) -> bool:
    shape, strides, dtype = layout
    axes = zip(shape, strides, form.steps(shape, dtype.itemsize), strict=True)
    return dtype == form.dtype and all(size < 2 or stride == step for size, stride, step in axes)


def is_aligned(array: Array) -> bool:
    """A GPU faults on a 16-byte access that does not start on 16 bytes."""
    return array.data.ptr % 16 == 0 if on_gpu(array) else array.flags.aligned


def _innermost_first(ndim: int, channels_last: bool) -> list[int]:
    axes = list(reversed(range(ndim)))
    return [1, *axes[:-2], 0] if channels_last and ndim > 2 else axes
