"""The one place that imports numba-cuda, and compiles with it."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 looks it up, but NumPy 2.5 dropped it
    vars(np)["row_stack"] = np.vstack

from numba import cuda
from numba.cuda import dispatcher, types
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.cudadrv import driver, nvvm
from numba.cuda.debuginfo import CUDADIBuilder
from numba.cuda.extending import intrinsic, lower_builtin, type_callable
from numba.cuda.np.numpy_support import from_dtype

from numbaconv.arrays import is_bfloat16
from numbaconv.cache import DiskCache

__all__ = ["cuda", "intrinsic", "lower_builtin", "type_callable", "types"]

MOST_THREADS = 256
# Two such blocks must fit a multiprocessor, which holds a thread to 128 registers.
LAUNCH_BOUNDS = MOST_THREADS, 2
# Line information costs nothing at run time. It lets the emulator and the sanitizer name a line.
kernel = partial(cuda.jit, lineinfo=True, launch_bounds=LAUNCH_BOUNDS, lto=False)
device_function = partial(cuda.jit, device=True, lineinfo=True, forceinline=True)

_CACHE = DiskCache("cuda")


def check_compiler() -> None:
    """Raise if NVIDIA's compiler library cannot be loaded."""
    nvvm.NVVM()


def signature(dtypes: tuple, constants: tuple) -> tuple:
    """A kernel takes a bare pointer for each array, then integers. Either may come in tuples."""
    return tuple(map(_type_of, dtypes + constants))


def ptx(function: Any, argument_types: tuple, capability: tuple[int, int]) -> str:
    """A kernel's PTX. This needs no GPU and no driver."""

    def build() -> str:
        # Device functions ask the driver which GPU to compile for, so answer in its place.
        gpu = SimpleNamespace(compute_capability=capability)
        bounds = function.targetoptions["launch_bounds"]
        with mock.patch.object(dispatcher, "get_current_device", return_value=gpu):
            options = {"cc": capability, "lineinfo": True, "launch_bounds": bounds}
            return cuda.compile_ptx(function.py_func, types.void(*argument_types), **options)[0]

    return _cached(build, function, argument_types, capability, "ptx")


def loadable(function: Any, argument_types: tuple, capability: tuple[int, int]) -> Any:
    """A kernel for the current GPU, with the method `launch`."""

    def build() -> dict[str, Any]:
        compiled = function.compile(argument_types)
        compiled.bind()  # makes the machine code for this GPU, so that it is saved too
        return compiled._reduce_states()

    return dispatcher._Kernel._rebuild(
        **_cached(build, function, argument_types, capability, "gpu")
    )


def _cached(build: Callable[[], Any], function: Any, *key: object) -> Any:
    name = function.py_func.__qualname__
    key += version("numba-cuda"), nvvm.NVVM().get_version()
    result = _CACHE.load(name, *key)
    if result is None:
        # Line information brings notes on variables along, and those can make NVVM 13.0 fail.
        no_notes: dict[str, Any] = dict.fromkeys(
            ("mark_variable", "update_variable"), lambda *_, **__: None
        )
        with global_compiler_lock, mock.patch.multiple(CUDADIBuilder, **no_notes):
            result = build()
        _CACHE.save(result, name, *key)
    return result


def _type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([*map(_type_of, value)], type(value))
    if isinstance(value, np.dtype):
        return types.CPointer(types.bfloat16 if is_bfloat16(value) else from_dtype(value))
    return types.int32 if isinstance(value, np.int32) else types.int64


def launch_stream(handle: int) -> Any:
    """A CuPy stream, which Numba rejects, as `launch` takes it."""
    return driver._to_core_stream(cuda.external_stream(handle))
