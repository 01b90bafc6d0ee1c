"""Make, copy and move dense arrays, on the host or on a GPU."""

import sys
from contextlib import AbstractContextManager, nullcontext
from ctypes import addressof, c_char
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from numbaconv.core.arrays.abstract import AbstractArray, Array, on_gpu
from numbaconv.core.arrays.inputs import as_array
from numbaconv.core.arrays.layout import CACHE_LINE, Format, dense_steps, format_of, is_usable

ENDLESS = c_char * 2**56  # one type for every size, since ctypes never frees one


def flat(array: Array) -> Array:
    """A one-dimensional view of a dense array, in memory order."""
    return _view_on_gpu(array, (array.size,), None) if on_gpu(array) else array.ravel("K")


def span(array: Array) -> Array:
    """A one-dimensional view from the first element to the last, with any gaps. Not for a GPU."""
    last = sum((size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True))
    shape, strides = (last // array.itemsize + 1,), (array.itemsize,)
    if isinstance(array, AbstractArray):
        return array.with_strides(strides, shape)
    return _strided(array, shape, strides)


def as_dense(array: np.ndarray, form: Format) -> np.ndarray:
    """`array` itself if it has this format, otherwise a copy that has."""
    if is_usable(array, form):
        return array
    copy = empty_beside(array, array.shape, form)
    copy[...] = array
    return copy


def empty_beside(neighbour: Array, shape: tuple[int, ...], form: Format) -> np.ndarray:
    """A new array on the same device as `neighbour`."""
    if isinstance(neighbour, AbstractArray):
        strides = dense_steps(shape, form.channels_last, form.dtype.itemsize)
        return neighbour.like(shape, strides, form.dtype)
    if not on_gpu(neighbour):
        return empty(shape, form)
    with neighbour.device:
        try:
            memory = sys.modules["cupy"].empty(prod(shape), form.dtype)
        except MemoryError:
            raise _too_large(shape, form.dtype, "GPU") from None
    return _view_on_gpu(memory, shape, dense_steps(shape, form.channels_last, form.dtype.itemsize))


def empty(shape: tuple[int, ...], form: Format) -> np.ndarray:
    """A new array that starts on a cache line, so that no vector straddles two."""
    dtype, channels_last = form.dtype, form.channels_last
    size = prod(shape) * dtype.itemsize
    try:
        memory = np.empty(size + CACHE_LINE, np.uint8)
    except (MemoryError, ValueError):
        raise _too_large(shape, dtype, "machine") from None
    offset = -addressof(c_char.from_buffer(memory.data)) % CACHE_LINE
    strides = dense_steps(shape, channels_last, dtype.itemsize)
    return np.ndarray(shape, dtype, memory, offset, strides)


def at_address(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype
) -> np.ndarray:
    """An array over memory that the caller keeps alive. No stride may be negative."""
    if 0 in shape:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, memoryview(ENDLESS.from_address(address)), 0, strides)


def channels_last(x: ArrayLike) -> np.ndarray:
    """Return `x`, shaped `(batch, channels, *spatial)`, with the channels innermost in memory.

    This is the order in which the kernels are fastest, and their results keep it.
    """
    array: Array = as_array("x", x)
    if array.ndim < 3:
        raise ValueError(f"x must have shape (batch, channels, *spatial), got {array.shape}")
    form = Format(format_of(array).dtype, channels_last=True)
    with device_of(array):
        array = as_dense(array, form)
    # An axis of length one can have any stride, and with one channel only that shows the order.
    strides = dense_steps(array.shape, True, array.itemsize)
    if array.strides == strides:
        return array
    if isinstance(array, AbstractArray):
        return array.with_strides(strides)
    if on_gpu(array):
        return _view_on_gpu(array, array.shape, strides)
    return _strided(array, array.shape, strides)


def empty_like(array: Array, dtype: np.dtype) -> Array:
    """A new array with the shape, memory order and device of `array`."""
    return empty_beside(array, array.shape, Format(dtype, format_of(array).channels_last))


def copy_of(array: Array) -> Array:
    """A dense copy with the memory order and device of `array`."""
    if isinstance(array, AbstractArray):
        return array.duplicate()
    copy = empty_like(array, array.dtype)
    with device_of(array):
        copy[...] = array
    return copy


def zeros_like(array: Array, dtype: np.dtype) -> Array:
    zeros = empty_like(array, dtype)
    with device_of(array):
        zeros[...] = 0
    return zeros


def full_beside(neighbour: Array, length: int, value: float, dtype: np.dtype) -> Array:
    """A row of equal values, made on the device of `neighbour`, with no copy from the host."""
    row = empty_beside(neighbour, (length,), Format(dtype))
    with device_of(neighbour):
        row[...] = value
    return row


def device_of(array: Array) -> AbstractContextManager:
    """CuPy computes and copies on the current GPU, so make that the array's own."""
    return array.device if on_gpu(array) else nullcontext()


def arange_beside(neighbour: Array, count: int, dtype: type) -> Array:
    """`arange`, made on the device of `neighbour`, with no copy from the host."""
    if isinstance(neighbour, AbstractArray):
        return empty_beside(neighbour, (count,), Format(np.dtype(dtype)))
    with device_of(neighbour):
        return (sys.modules["cupy"] if on_gpu(neighbour) else np).arange(count, dtype=dtype)


def to_host(array: Array) -> Array:
    return array.get() if on_gpu(array) else array


def to_gpu(array: Array, number: int) -> Array:
    """`array` itself if it is on this GPU, otherwise a copy there in the same memory order."""
    if isinstance(array, AbstractArray) or (on_gpu(array) and array.device.id == number):
        return array
    cupy, form = sys.modules["cupy"], format_of(array)
    with cupy.cuda.Device(number):
        memory = cupy.asarray(flat(as_dense(to_host(array), form)), blocking=True)
    strides = dense_steps(array.shape, form.channels_last, form.dtype.itemsize)
    return _view_on_gpu(memory, array.shape, strides)


def beside(neighbour: Array, array: Array) -> Array:
    """`array`, moved to the device of `neighbour` if it is elsewhere."""
    return to_gpu(array, neighbour.device.id) if on_gpu(neighbour) else to_host(array)


def _strided(array: np.ndarray, shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """As bits, since `as_strided` would lose a dtype that NumPy does not have built in."""
    bits = array.view(f"u{array.itemsize}")
    return np.lib.stride_tricks.as_strided(bits, shape, strides).view(array.dtype)


def _view_on_gpu(array: Array, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> Array:
    return sys.modules["cupy"].ndarray(shape, array.dtype, array.data, strides)


def _too_large(shape: tuple[int, ...], dtype: np.dtype, owner: str) -> ValueError:
    return ValueError(
        f"a {dtype} array of shape {shape} takes {prod(shape) * dtype.itemsize / 2**30:,.0f} GiB, "
        f"more than this {owner} can allocate; check the options, or split the input"
    )
