"""What a kernel is written with. Each has the same form:

    @parallel
    def kernel(part: Part, source: Flat, target: Flat, geometry: Geometry, buffers: Buffers) -> None

It runs as several *parts*, one for each thread, which share the work out among them. The arrays
change from call to call. `Geometry` and `Buffers` are named tuples that are defined beside the
kernel: the sizes and tables that were planned, and the part's own scratch memory.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba import njit, prange, types

from numbaconv.core.arrays import CACHE_LINE
from numbaconv.cpu import simd
from numbaconv.cpu.runtime.numba_internals import KERNEL_OPTIONS, KernelCache, StopAtIR
from numbaconv.cpu.runtime.threads import IN_TURN, NUMBAS_POOL

Flat: TypeAlias = np.ndarray  # one-dimensional values; a comment gives the shape they stand for
Table: TypeAlias = np.ndarray  # one-dimensional integers, mostly offsets into a `Flat`
Kernel = Callable[..., bool]  # to be run by a `Launch`; it returns whether a part raised

COUNTER_PITCH = 2 * CACHE_LINE // 8  # so that two parts' counts of jobs share no cache line

# The decorators for functions that only kernels call.
compiled = partial(
    njit, pipeline_class=StopAtIR, no_cpython_wrapper=True, forceinline=False, **KERNEL_OPTIONS
)
inlined = compiled(forceinline=True)


class Part(NamedTuple):
    number: int
    parts: int
    jobs_taken: types.CPointer  # for each part, a count of its own jobs that have been taken


@inlined
def share_of(part: Part, items: int) -> tuple[int, int]:
    """Static scheduling: where this part's even share of the items starts and stops."""
    return items * part.number // part.parts, items * (part.number + 1) // part.parts


@compiled
def take_jobs(part: Part, jobs: int) -> Iterator[int]:
    """Work stealing: the jobs of this part's share, then what is left of the other parts' shares.

    Own jobs come first because their data tends to be in that core's caches, from the last call.
    """
    for turn in range(part.parts):
        owner = (part.number + turn) % part.parts
        first, stop = jobs * owner // part.parts, jobs * (owner + 1) // part.parts
        while True:
            job = first + simd.fetch_and_increment(part.jobs_taken, owner * COUNTER_PITCH)
            if job >= stop:
                break
            yield job


@compiled(parallel=True)
def _run_side_by_side(closure: tuple[int, ...], parts: int) -> None:
    for number in prange(parts):
        simd.call_closure(closure, number)


@inlined
def run_closure(closure: tuple[int, ...], parts: int, runner: int) -> None:
    if runner == IN_TURN or parts == 1:
        for number in range(parts):
            simd.call_closure(closure, number)
    elif runner == NUMBAS_POOL:
        _run_side_by_side(closure, parts)
    else:
        simd.call_on_openmp(runner, closure, parts)


def entry_point(function: Callable[..., object]) -> Any:
    """Compile a function that Python calls, and keep it on disk."""
    dispatcher = njit(function, **KERNEL_OPTIONS)
    KernelCache(dispatcher)
    return dispatcher


def parallel(function: Callable[..., None], name: str = "") -> Kernel:
    """The parts are the same whether they run side by side or in turn, and so are the results.

    `name` tells apart the kernels that one factory makes.
    """
    function.__name__ = function.__qualname__ = name or function.__name__
    worker = compiled(function)

    @compiled
    def run_part(
        number: int, jobs_taken: types.CPointer, memory: np.ndarray, arrays: tuple, constants: tuple
    ) -> None:
        geometry, buffers_type, layout = constants
        buffers = simd.by_reference(simd.carve(buffers_type, memory[number], layout))
        worker(Part(number, len(memory), jobs_taken), *arrays, simd.by_reference(geometry), buffers)

    def run(
        runner: int,
        export_to: int,
        memory: np.ndarray,
        constants: tuple,
        *arrays: np.ndarray,
    ) -> bool:
        """Given an address to export to, it only describes the launch there."""
        jobs_taken = simd.zeros_on_stack(len(memory) * COUNTER_PITCH)
        arguments = jobs_taken, memory, arrays, constants
        closure = simd.make_closure(run_part, arguments)
        if export_to:
            simd.export_closure(closure, arguments, (jobs_taken, memory, arrays), export_to)
        else:
            run_closure(closure, len(memory), runner)
        return simd.has_raised(closure)

    run.__name__ = run.__qualname__ = f"{function.__name__}_kernel"
    return entry_point(run)
