"""Make a kernel out of a serial function, and run it with its constants and its workspace.

Every kernel has the same form:

    @parallel
    def kernel(part: Part, *arrays, geometry: Geometry, buffers: Buffers) -> None

The arrays are flat and change from call to call. `Geometry` and `Buffers` are named tuples that
are defined beside the kernel: the sizes and tables of the plan, and the part's scratch memory.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import TypeVar, cast, get_type_hints

import numpy as np
from numba import njit, prange, types

from numbaconv.cpu import simd
from numbaconv.cpu.runtime import threads
from numbaconv.cpu.runtime.compiler import compiled
from numbaconv.cpu.runtime.numba_internals import KERNEL_OPTIONS, KernelCache, Pretyped
from numbaconv.cpu.runtime.parts import COUNTER_PITCH, Part
from numbaconv.cpu.runtime.workspace import NoBuffers, Workspace

Kernel = Callable[..., bool]  # returns whether a part raised
Row = TypeVar("Row", bound=tuple)


@compiled(parallel=True)
def _run_side_by_side(closure: tuple[int, ...], parts: int) -> None:
    for number in prange(parts):
        simd.call_closure(closure, number)


def parallel(function: Callable[..., None], name: str = "") -> Kernel:
    """The parts are the same whether they run side by side or in turn, and so are the results.

    `name` tells apart the kernels that one factory makes.
    """
    function.__name__ = function.__qualname__ = name or function.__name__
    worker = compiled(function)

    @compiled
    def run_part(
        number: int, jobs_taken: types.CPointer, memory: np.ndarray, constants: tuple, arrays: tuple
    ) -> None:
        geometry, buffers_type, layout = constants
        buffers = simd.by_reference(simd.carve(buffers_type, memory[number], layout))
        worker(Part(number, len(memory), jobs_taken), *arrays, simd.by_reference(geometry), buffers)

    def run(side_by_side: bool, memory: np.ndarray, constants: tuple, *arrays: np.ndarray) -> bool:
        parts = len(memory)
        jobs_taken = simd.zeros_on_stack(parts * COUNTER_PITCH)
        closure = simd.make_closure(run_part, (jobs_taken, memory, constants, arrays))
        if side_by_side:
            _run_side_by_side(closure, parts)
        else:
            for number in range(parts):
                simd.call_closure(closure, number)
        return simd.has_raised(closure)

    run.__name__ = run.__qualname__ = f"{function.__name__}_kernel"
    kernel = njit(run, **KERNEL_OPTIONS)
    KernelCache(kernel)
    return kernel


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
