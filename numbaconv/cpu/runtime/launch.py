"""Run a kernel with the constants and the workspace that a plan has chosen for it."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, TypeVar, cast, get_type_hints

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import AbstractArray, Array, Format
from numbaconv.cpu import simd
from numbaconv.cpu.runtime import threads
from numbaconv.cpu.runtime.kernel import Kernel
from numbaconv.cpu.runtime.numba_internals import Pretyped
from numbaconv.cpu.runtime.workspace import NoBuffers, Workspace

Row = TypeVar("Row", bound=tuple)
MOST_WORDS = 2048  # of an exported launch; the largest has a few hundred
FLAGS = Format(np.dtype(np.int64))


class Launch:
    """A kernel with its geometry and its workspace or, if it needs none, its number of parts."""

    def __init__(self, kernel: Kernel, geometry: object, workspace: Workspace | int) -> None:
        workspace = Workspace(NoBuffers, workspace) if isinstance(workspace, int) else workspace
        self._kernel, self.workspace = kernel, workspace
        self._constants = Pretyped((geometry, workspace.numba_type, workspace.layout))

    def __call__(self, *given: Any) -> Array:
        """Run every part. Return the workspace's memory, where some kernels leave their sums.

        On placeholders, it is only recorded.
        """
        first = given[0] if given else None
        while isinstance(first, tuple):
            first = first[0]
        memory = self.workspace.allocate(first)
        if isinstance(first, AbstractArray):
            first.recorder.launch(self, memory, given)  # type: ignore[attr-defined]
        elif threads.run(self._kernel, len(memory), 0, memory, self._constants, *given):
            # This is only possible under NUMBA_BOUNDSCHECK=1.
            raise IndexError(f"{self._kernel.__name__} went out of bounds")
        return memory

    def export(self, memory: np.ndarray, *given: Any) -> tuple[int, list[int], list[int]]:
        """The kernel's address, its arguments as words, and which of those point to arrays."""
        words = np.empty(MOST_WORDS, np.int64)
        self._kernel(threads.IN_TURN, words.ctypes.data, memory, self._constants, *given)
        function, length, addresses = words[:3].tolist()
        return function, words[3 + addresses :][:length].tolist(), words[3:][:addresses].tolist()


def new_flags(neighbour: Array, count: int = 1) -> Array:
    """Zeros, for a kernel to set and for `unless` to test."""
    flags = arrays.empty_beside(neighbour, (count,), FLAGS)
    flags[...] = 0
    return flags


def unless(
    flag: Array,
    usual: Callable[[], object],
    unusual: Callable[..., object],
    *given: Any,
    **options: Any,
) -> None:
    """`unusual(*given, **options) if flag[0] else usual()`, in a form that can be recorded.

    It is the only way for a plan to depend on its arrays' values, and still be repeated cheaply.
    """
    if isinstance(flag, AbstractArray):
        flag.recorder.unless(flag, usual, unusual, given, options)  # type: ignore[attr-defined]
    elif flag[0]:
        unusual(*given, **options)
    else:
        usual()


def table(rows: Iterable[Row], row_type: type[Row] | None = None) -> Sequence[Row]:
    """Named tuples of integers, as an array in which a kernel reads `table[row].field`."""
    rows = list(rows)
    return cast(Sequence[Row], np.array(rows, row_dtype(row_type or type(rows[0]))))


@cache  # Numba remembers every dtype object that it meets
def row_dtype(row_type: type) -> np.dtype:
    return np.dtype([(name, np.int64) for name in get_type_hints(row_type)])


def flat_result(array: np.ndarray) -> np.ndarray:
    """A dense array as kernels take it: one-dimensional, in memory order."""
    flat = array.ravel("K")
    short_float = simd.SHORT_FLOATS.get(flat.dtype.char)
    return flat if short_float is None else flat.view(short_float)


def flat_operand(array: np.ndarray) -> np.ndarray:
    """The same, always read-only: writable and read-only operands then share one compilation."""
    flat = flat_result(array)
    flat.setflags(write=False)
    return flat


def flat_or_empty(array: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
    """An optional operand. Kernels tell by its length whether it is there."""
    return _absent(dtype) if array is None else flat_operand(array)


@cache
def _absent(dtype: np.dtype) -> np.ndarray:
    return flat_operand(np.empty(0, dtype))
