"""A kernel's scratch memory: laid out, counted and allocated in this one place."""

from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numba import from_dtype, types
from numpy.typing import DTypeLike

from numbaconv.core import arrays
from numbaconv.core.arrays import CACHE_LINE, AbstractArray, Array, Format
from numbaconv.core.window import ceil_div
from numbaconv.cpu.runtime import limits

Buffers = TypeVar("Buffers", bound=tuple)
BYTES = Format(np.dtype(np.uint8))


class Buffer(NamedTuple):
    """One flat array that each part has for itself. By default it is a table of offsets."""

    size: int
    dtype: DTypeLike = np.int64
    is_zeroed: bool = False  # otherwise it starts as junk


class NoBuffers(NamedTuple):
    """For a kernel that needs none."""


class Workspace(Generic[Buffers]):
    """The buffers of all parts, as one allocation of `[part, byte]`. Each starts on a cache line.

    A part gets its own as a `record`, a named tuple with an array for each keyword given here.
    There may be fewer `parts` than were asked for, if their buffers would take too much memory.
    """

    def __init__(self, record: type[Buffers], parts: int, **buffers: Buffer) -> None:
        self.buffers: Any = record(**buffers)
        rows, end = [], 0
        for size, dtype, is_zeroed in self.buffers:
            size_bytes = size * np.dtype(dtype).itemsize
            rows.append((end, size, size_bytes * is_zeroed))
            end += ceil_div(size_bytes, CACHE_LINE) * CACHE_LINE
        self.part_bytes = end and end + CACHE_LINE  # a core also fetches the line after its last
        self.parts = min(parts, limits.affordable(self.part_bytes))
        self.bytes = self.parts * self.part_bytes
        self.layout = np.array(rows, np.int64).reshape(-1, 3)  # as `simd.carve` takes it
        self.numba_type = _numba_type(record, tuple(buffer.dtype for buffer in self.buffers))

    def allocate(self, neighbour: Array) -> Array:
        shape = self.parts, self.part_bytes
        if self.bytes or isinstance(neighbour, AbstractArray):
            return arrays.empty_beside(neighbour, shape, BYTES)
        return np.empty(shape, np.uint8)

    def starts(self, name: str) -> np.ndarray:
        """Where each part has this buffer, counted in its elements from the start of the memory."""
        number = self.buffers._fields.index(name)
        in_bytes = self.layout[number, 0] + np.arange(self.parts) * self.part_bytes
        return in_bytes // np.dtype(self.buffers[number].dtype).itemsize


@cache
def _numba_type(record: type, dtypes: tuple[DTypeLike, ...]) -> types.BaseTuple:
    fields = [types.Array(from_dtype(np.dtype(dtype)), 1, "C") for dtype in dtypes]
    return types.BaseTuple.from_types(fields, record)
