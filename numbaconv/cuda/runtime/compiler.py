"""Declare kernels, and compile them to PTX. The emulator runs that; a GPU gets it assembled."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from importlib.metadata import version
from typing import Any

import numpy as np
from cuda.bindings import nvjitlink
from numba import cuda
from numba.cuda import extending, types

from numbaconv.core.arrays import is_bfloat16
from numbaconv.core.cache import DiskCache
from numbaconv.cuda.runtime import numba_internals
from numbaconv.cuda.runtime.aliases import KernelFunction, NumbaType

__all__ = ["cuda", "extending", "types"]

# Numba widens all integer arithmetic to 64 bits, but a GPU's registers have 32. Wrapping a result
# in one of these lets the compiler do the whole expression in 32 bits.
int32, uint32 = types.int32, types.uint32

THREADS = 256  # of a block, unless its kernel says otherwise
# Line information costs nothing at run time. It lets the emulator and the sanitizer name a line.
# Two blocks must fit a multiprocessor, which holds a thread to 128 registers.
kernel = partial(cuda.jit, lineinfo=True, launch_bounds=(THREADS, 2), lto=False)
INLINED = {"device": True, "lineinfo": True, "forceinline": True}
device_function = partial(cuda.jit, **INLINED)

_CACHE = DiskCache("cuda")


def named_kernel(name: str, threads: int = THREADS) -> Callable[[Callable], KernelFunction]:
    """`@kernel` inside a factory. The name tells its kernels apart in the cache and a profiler."""

    def declare(function: Callable) -> KernelFunction:
        function.__name__ = function.__qualname__ = name
        return kernel(function, launch_bounds=(threads, 2))

    return declare


def signature(dtypes: tuple, constants: tuple) -> tuple[NumbaType, ...]:
    """A dtype stands for a pointer, and a Python integer for an int64. Records may hold either."""
    return tuple(map(_type_of, dtypes + constants))


def _type_of(value: object) -> NumbaType:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([*map(_type_of, value)], type(value))
    if isinstance(value, np.dtype):
        element = types.bfloat16 if is_bfloat16(value) else numba_internals.from_dtype(value)
        return types.CPointer(element)
    return numba_internals.from_dtype(value.dtype) if isinstance(value, np.generic) else types.int64


def compile_ptx(function: KernelFunction, signature: tuple, capability: tuple[int, int]) -> str:
    """A kernel's PTX, with its lines and the names of its shared arrays. This needs no driver."""
    option = partial(numba_internals.jit_option, function)
    options = {name: option(name) for name in ("fastmath", "launch_bounds")}
    with numba_internals.compiling(capability):
        void = types.void(*signature)
        return cuda.compile_ptx(function.py_func, void, cc=capability, lineinfo=True, **options)[0]


def ptx(function: KernelFunction, signature: tuple, capability: tuple[int, int]) -> str:
    """The same through the disk cache, which notices edits to the library's own kernels only."""
    build = partial(compile_ptx, function, signature, capability)
    return _cached(build, function.py_func.__qualname__, signature, capability)


def machine_code(text: str, capability: tuple[int, int]) -> bytes:
    """A cubin, through the disk cache. A driver would refuse PTX that is newer than itself."""
    return _cached(lambda: _assemble([text], capability, "-lineinfo")[0], "cubin", text, capability)


def _cached(build: Callable[[], Any], name: str, *key: object) -> Any:
    # NVVM's own version does not tell CUDA 12 from 13.
    key += version("numba-cuda"), version("cuda-bindings"), numba_internals.compiler_version()
    result = _CACHE.load(name, *key)
    if result is None:
        result = build()
        _CACHE.save(result, name, *key)
    return result


def _assemble(texts: Sequence[str], capability: tuple[int, int], *more: str) -> tuple[bytes, str]:
    """The machine code, and the assembler's log."""
    options = ["-arch=sm_{}{}".format(*capability), *more]
    linker = nvjitlink.create(len(options), options)
    try:
        for source in map(str.encode, texts):
            nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin), log.decode()


@lru_cache(maxsize=64)
def resources(
    texts: tuple[str, ...], capability: tuple[int, int], most_registers: int | None
) -> tuple[int, int, int]:
    """A thread's registers, spilled bytes and bytes of local memory, by NVIDIA's assembler."""
    limit = [f"-maxrregcount={most_registers}"] if most_registers else []
    _, log = _assemble(texts, capability, "-verbose", "-no-cache", "-Xptxas=-v", *limit)
    registers, spilled, local = (
        max(map(int, re.findall(rf"(\d+) {unit}", log)))
        for unit in ("registers", "bytes spill stores", "bytes stack frame")
    )
    return registers, spilled, local
