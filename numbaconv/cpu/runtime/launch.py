"""Run a kernel with the constants and the workspace that a plan has chosen for it."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import TypeVar, cast, get_type_hints

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.runtime import threads
from numbaconv.cpu.runtime.kernel import Kernel
from numbaconv.cpu.runtime.numba_internals import Pretyped
from numbaconv.cpu.runtime.workspace import NoBuffers, Workspace

Row = TypeVar("Row", bound=tuple)


class Launch:
    """A kernel with its geometry and its workspace or, if it needs none, its number of parts."""

    def __init__(self, kernel: Kernel, geometry: object, workspace: Workspace | int) -> None:
        workspace = Workspace(NoBuffers, workspace) if isinstance(workspace, int) else workspace
        self._kernel, self.workspace = kernel, workspace
        self._constants = Pretyped((geometry, workspace.numba_type, workspace.layout))

    def __call__(self, *arrays: np.ndarray | tuple) -> np.ndarray:
        """Run every part. Return the workspace's memory, where some kernels leave their sums."""
        memory = self.workspace.allocate()
        if threads.run(self._kernel, len(memory), memory, self._constants, *arrays):
            # This is only possible under NUMBA_BOUNDSCHECK=1.
            raise IndexError(f"{self._kernel.__name__} went out of bounds")
        return memory


def table(rows: Iterable[Row]) -> Sequence[Row]:
    """Named tuples of integers, as an array in which a kernel reads `table[row].field`."""
    rows = list(rows)
    return cast(Sequence[Row], np.array(rows, row_dtype(type(rows[0]))))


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
