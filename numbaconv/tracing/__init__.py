"""`nc.trace` and `nc.emulate`: run CUDA kernels on the emulator, and report what each line did."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from numbaconv import cuda

if TYPE_CHECKING:
    from numbaconv.tracing.report import Trace
    from numbaconv.tracing.tracer import Tracer


def trace(kernel: Callable[..., object]) -> "Tracer":
    """Trace a `@cuda.jit` kernel on NumPy arrays, with no GPU.

    `trace(kernel)[blocks, threads](*arguments)` runs it and returns a `Trace`, which prints as a
    table and plots. A race, an out-of-bounds access or the like raises `RuntimeError`.

    Given one of the library's functions, `trace(nc.conv2d)(x, weight)` returns a list, with a
    `Trace` for each kernel that the call launches.
    """
    _require_compiler()
    from numbaconv.tracing.tracer import Tracer

    return Tracer(kernel)


def emulate() -> AbstractContextManager[list["Trace"]]:
    """Inside `with emulate() as traces:`, ordinary Numba CUDA host code runs on the emulator.

    `traces` gains a `Trace` for each launch. Afterwards `numba.cuda` is as it was.
    """
    _require_compiler()
    from numbaconv.tracing.emulation import emulating

    return emulating()


def _require_compiler() -> None:
    emulator = cuda.emulator_device()
    if not emulator.available:
        raise ValueError(f"tracing cannot be used: {emulator.reason}; {emulator.fix}")
