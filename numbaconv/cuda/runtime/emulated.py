"""The runtime that executes kernels' PTX on the CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import cache, partial

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.task import Plan
from numbaconv.cuda.runtime import compiler
from numbaconv.cuda.runtime.aliases import KernelFunction
from numbaconv.cuda.runtime.launch import GpuLaunch, flatten
from numbaconv.emulator import Program

# Plans and PTX are those of an H100.
CAPABILITY, MULTIPROCESSORS = (9, 0), 132


class Emulated:
    capability = CAPABILITY

    def multiprocessors(self) -> int:
        return MULTIPROCESSORS

    def active(self) -> AbstractContextManager:
        return nullcontext()

    def empty(self, size: int, dtype: np.dtype) -> np.ndarray:
        array = arrays.empty((size,), Format(dtype))
        array.view(np.uint8).fill(0xFF)  # NaNs, so that an element that is never written shows
        return array

    def upload(self, array: np.ndarray) -> np.ndarray:
        copy = arrays.empty(array.shape, Format(array.dtype))
        copy[:] = array
        copy.flags.writeable = False
        return copy

    def download(self, array: np.ndarray, destination: np.ndarray) -> None:
        destination[:] = array

    def synchronize(self) -> None:
        """An emulated launch has finished when it returns."""

    def runner(self, plan: Plan) -> Callable[..., object]:
        return partial(plan.run, self)

    def launch(self, launch: GpuLaunch, *arrays: object) -> None:
        launcher.get()(launch, arrays)


def _run(launch: GpuLaunch, arrays: tuple) -> None:
    arguments = [*flatten(arrays + launch.constants)]
    program(launch.kernel, launch.signature(arrays)).run(launch.blocks, launch.threads, arguments)


# The tracer puts its own in its place.
launcher: ContextVar[Callable[[GpuLaunch, tuple], None]] = ContextVar("launcher", default=_run)


@cache
def program(kernel: KernelFunction, signature: tuple) -> Program:
    return Program(compiler.ptx(kernel, signature, CAPABILITY))
