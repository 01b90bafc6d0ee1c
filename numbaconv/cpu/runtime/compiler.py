"""The decorator for functions that only kernels call."""

from functools import partial

from numba import njit

from numbaconv.cpu.runtime.numba_internals import KERNEL_OPTIONS, StopAtIR

compiled = partial(
    njit, pipeline_class=StopAtIR, no_cpython_wrapper=True, forceinline=False, **KERNEL_OPTIONS
)
inlined = compiled(forceinline=True)
