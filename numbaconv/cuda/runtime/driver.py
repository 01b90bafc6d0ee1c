"""The few calls of NVIDIA's driver that load and launch a kernel, through `cuda.bindings`."""

import re
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver

from numbaconv.cuda.runtime import compiler
from numbaconv.cuda.runtime.aliases import KernelFunction
from numbaconv.cuda.runtime.launch import GpuLaunch


class Address(NamedTuple):
    """A pointer that is known only at run time: so many bytes into one of a call's arrays."""

    array: int
    offset: int


def _checked(status: driver.CUresult, *results: Any) -> Any:
    """Every call returns its status first."""
    if status:
        raise RuntimeError(f"the CUDA driver reports {status.name}")
    return results[0] if results else None


@cache
def primary_context(gpu: int) -> driver.CUcontext:
    """The context that CuPy and PyTorch use too."""
    _checked(*driver.cuInit(0))
    return _checked(*driver.cuDevicePrimaryCtxRetain(_checked(*driver.cuDeviceGet(gpu))))


def make_current(gpu: int) -> None:
    """CuPy's choice of a GPU may not reach the driver until CuPy itself first calls that."""
    _checked(*driver.cuCtxSetCurrent(primary_context(gpu)))


stream_of = lru_cache(maxsize=64)(driver.CUstream)  # from a CuPy stream's `ptr`


@cache
def _load(kernel: KernelFunction, signature: tuple, gpu: int, capability: tuple[int, int]) -> tuple:
    """A kernel in the GPU's context, which must be current, and the size of each parameter."""
    text = compiler.ptx(kernel, signature, capability)
    ((name, parameters),) = re.findall(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)", text)
    module = _checked(*driver.cuModuleLoadData(compiler.machine_code(text, capability)))
    function = _checked(*driver.cuModuleGetFunction(module, name.encode()))
    return function, [int(bits) // 8 for bits in re.findall(r"\.param\s+\.[a-z](\d+)", parameters)]


class PackedLaunch:
    """A launch whose arguments are laid out once, so that a call only fills in its addresses."""

    def __init__(
        self,
        launch: GpuLaunch,
        signature: tuple,
        arguments: Sequence[np.generic | Address],
        gpu: int,
        capability: tuple[int, int],
    ) -> None:
        function, sizes = _load(launch.kernel, signature, gpu, capability)
        values = [np.uint64(0) if isinstance(each, Address) else each for each in arguments]
        if [value.itemsize for value in values] != sizes:
            raise TypeError(f"the arguments do not fit the parameters of {launch.kernel}")
        # The driver takes a pointer to each argument. Each has a slot of eight bytes here.
        slots = np.frombuffer(
            bytearray().join(each.tobytes().ljust(8, b"\0") for each in values), np.uint64
        )
        self._pointers = slots.ctypes.data + 8 * np.arange(len(slots), dtype=np.uint64)
        self._slots, self._in_use = slots.data.cast("B").cast("Q"), threading.Lock()
        self._addresses = [
            (slot, *each) for slot, each in enumerate(arguments) if isinstance(each, Address)
        ]
        self._grid = (
            function,
            launch.blocks,
            1,
            1,
            launch.threads,
            1,
            1,
            0,  # no dynamic shared memory
        )
        self._first_pointer = self._pointers.ctypes.data

    def __call__(self, arrays: Sequence[int], stream: driver.CUstream) -> None:
        """`arrays` has the address of each. The driver copies the arguments before it returns."""
        slots = self._slots
        with self._in_use:
            for slot, array, offset in self._addresses:
                slots[slot] = arrays[array] + offset
            _checked(*driver.cuLaunchKernel(*self._grid, stream, self._first_pointer, 0))
