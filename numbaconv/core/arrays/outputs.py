"""Check an `out=` array: above all, that writing to it overwrites no input."""

import mmap
import os
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from numbaconv.core.arrays.abstract import AbstractArray, Array, is_dask, on_gpu


def check_out(out: Any, shape: tuple[int, ...], dtype: np.dtype, *inputs: np.ndarray) -> np.ndarray:
    """Check that a result of this shape and type can be written to `out`."""
    is_numpy = isinstance(out, np.ndarray) and not isinstance(out, np.ma.MaskedArray)
    if is_dask(out):
        raise TypeError("out is a Dask array, which cannot be written to; leave it out")
    if not is_numpy and not on_gpu(out):
        raise TypeError(f"out must be a NumPy or CuPy array, got {type(out).__name__}")
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {out.shape}")
    if out.dtype.newbyteorder("=") != dtype:
        raise TypeError(f"out must have dtype {dtype}, got {out.dtype}")
    if is_numpy and not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array")
    if _overlaps_itself(out):
        raise ValueError(
            f"out has strides {out.strides}, whose elements overlap; pass a plain array"
        )
    # CuPy's exact test would wait for the GPU, so there the arrays' address ranges must be apart.
    overlaps = np.shares_memory if is_numpy else may_overlap
    if any(overlaps(out, array) for array in inputs):
        raise ValueError("out shares memory with an input; pass a separate array")
    if is_numpy and any(_overwrites_in_file(out, array) for array in inputs):
        raise ValueError(
            "out shares memory with an input: they map the same bytes of one file; "
            "pass a separate array"
        )
    return np.asarray(out) if is_numpy else out


def may_overlap(first: Array, second: Array) -> bool:
    """Whether the address ranges of two arrays meet."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.may_share_memory(first, second)
    if isinstance(first, AbstractArray) and isinstance(second, AbstractArray):
        return first.memory is second.memory
    if not (on_gpu(first) and on_gpu(second) and first.size and second.size):
        return False
    start, stop = _extent(first.shape, first.strides, first.itemsize)
    other_start, other_stop = _extent(second.shape, second.strides, second.itemsize)
    return start - other_stop < second.data.ptr - first.data.ptr < stop - other_start


@lru_cache(maxsize=1024)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """Where an array's bytes start and stop, counted from its first element."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches) + itemsize


def _overwrites_in_file(out: np.ndarray, array: np.ndarray) -> bool:
    """Two mappings of one file lie at different addresses, so compare their places in the file."""
    written = _memmap_under(out)
    if written is None or written.mode == "c" or (read := _memmap_under(array)) is None:
        return False
    paths = [each.filename for each in (written, read) if each.filename is not None]
    if len(paths) < 2:
        return False
    is_one_file = (
        os.path.samefile(*paths) if all(map(os.path.exists, paths)) else paths[0] == paths[1]
    )
    return is_one_file and np.shares_memory(_in_file(out, written), _in_file(array, read))


def _memmap_under(array: Array) -> np.memmap | None:
    """The whole `np.memmap` that `array` is a view of, if any."""
    while array is not None:
        base = getattr(array, "base", None)
        if isinstance(array, np.memmap) and isinstance(base, mmap.mmap):
            return array
        array = base
    return None


def _in_file(view: np.ndarray, whole: np.memmap) -> np.ndarray:
    """An array, never to be read, whose addresses follow the view's offsets in its file."""
    offset = whole.offset + view.ctypes.data - whole.ctypes.data
    interface = view.__array_interface__ | {"data": (mmap.PAGESIZE + offset, True)}  # not null
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _overlaps_itself(array: np.ndarray) -> bool:
    reach = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return array.size > 0
        reach += stride * (size - 1)
    return False
