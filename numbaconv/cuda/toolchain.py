"""The one place that imports numba-cuda, and compiles with it."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from importlib.metadata import version
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

if not hasattr(np, "row_stack"):  # numba-cuda 0.30 looks it up, but NumPy 2.5 dropped it
    vars(np)["row_stack"] = np.vstack

from cuda.bindings import nvjitlink
from numba import cuda
from numba.cuda import cudaimpl, dispatcher, types
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.core.errors import NumbaDebugInfoWarning
from numba.cuda.cudadrv import driver, nvvm
from numba.cuda.debuginfo import CUDADIBuilder
from numba.cuda.extending import intrinsic, lower_builtin, type_callable
from numba.cuda.lowering import Lower
from numba.cuda.np.numpy_support import from_dtype
from numba.cuda.typing.typeof import typeof

from numbaconv.core.arrays import is_bfloat16
from numbaconv.core.cache import DiskCache

__all__ = ["cuda", "intrinsic", "lower_builtin", "type_callable", "typeof", "types"]

MOST_THREADS = 256
# Two such blocks must fit a multiprocessor, which holds a thread to 128 registers.
LAUNCH_BOUNDS = MOST_THREADS, 2
# Line information costs nothing at run time. It lets the emulator and the sanitizer name a line.
kernel = partial(cuda.jit, lineinfo=True, launch_bounds=LAUNCH_BOUNDS, lto=False)
device_function = partial(cuda.jit, device=True, lineinfo=True, forceinline=True)

WITH_LINES = {"lineinfo": True}
_CACHE = DiskCache("cuda")


def check_compiler() -> None:
    """Raise if NVIDIA's compiler library cannot be loaded."""
    nvvm.NVVM()


def signature(dtypes: tuple, constants: tuple) -> tuple:
    """A kernel takes a bare pointer for each array, then integers. Either may come in tuples."""
    return tuple(map(_type_of, dtypes + constants))


def is_kernel(function: Any) -> bool:
    is_jitted = isinstance(function, dispatcher.CUDADispatcher)
    return is_jitted and not function.targetoptions.get("device")


def compile_ptx(function: Any, argument_types: tuple, capability: tuple[int, int]) -> str:
    """A kernel's PTX, with its lines and the names of its shared arrays. This needs no driver."""
    # Device functions ask the driver which GPU to compile for, so answer in its place.
    gpu = SimpleNamespace(compute_capability=capability)
    compile_function = dispatcher.compile_cuda
    options = {name: function.targetoptions.get(name) for name in ("fastmath", "launch_bounds")}
    with (
        _compiling(),
        _naming_shared_arrays(),
        warnings.catch_warnings(action="ignore", category=NumbaDebugInfoWarning),  # at a prompt
        mock.patch.multiple(
            dispatcher,
            get_current_device=lambda: gpu,
            compile_cuda=lambda *given, **rest: compile_function(*given, **rest | WITH_LINES),
        ),
    ):
        void = types.void(*argument_types)
        return cuda.compile_ptx(function.py_func, void, cc=capability, **WITH_LINES, **options)[0]


def ptx(function: Any, argument_types: tuple, capability: tuple[int, int]) -> str:
    """The same through the disk cache, which notices edits to the library's own kernels only."""
    build = partial(compile_ptx, function, argument_types, capability)
    return _cached(build, function, argument_types, capability, "ptx")


@lru_cache(maxsize=64)
def resources(
    text: str, capability: tuple[int, int], most_registers: int | None
) -> tuple[int, int, int]:
    """A thread's registers, spilled bytes and bytes of local memory, by NVIDIA's assembler."""
    options = ["-arch=sm_{}{}".format(*capability), "-verbose", "-no-cache", "-Xptxas=-v"]
    options += [f"-maxrregcount={most_registers}"] if most_registers else []
    linker, source = nvjitlink.create(len(options), options), text.encode()
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(linker)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
    finally:
        nvjitlink.destroy(linker)
    registers, spilled, local = (
        max(map(int, re.findall(rf"(\d+) {unit}", log.decode())))
        for unit in ("registers", "bytes spill stores", "bytes stack frame")
    )
    return registers, spilled, local


def loadable(function: Any, argument_types: tuple, capability: tuple[int, int]) -> Any:
    """A kernel for the current GPU, with the method `launch`."""

    def build() -> dict[str, Any]:
        with _compiling():
            compiled = function.compile(argument_types)
            compiled.bind()  # makes the machine code for this GPU, so that it is saved too
        return compiled._reduce_states()

    return dispatcher._Kernel._rebuild(
        **_cached(build, function, argument_types, capability, "gpu")
    )


def _cached(build: Callable[[], Any], function: Any, *key: object) -> Any:
    name = function.py_func.__qualname__
    # NVVM's own version does not tell CUDA 12 from 13.
    key += version("numba-cuda"), version("cuda-bindings"), nvvm.NVVM().get_version()
    result = _CACHE.load(name, *key)
    if result is None:
        result = build()
        _CACHE.save(result, name, *key)
    return result


@contextmanager
def _compiling() -> Iterator[None]:
    """Line information brings notes on variables along, and those can make NVVM 13.0 fail."""

    def ignore(*_: Any, **__: Any) -> None: ...

    with (
        global_compiler_lock,
        mock.patch.multiple(CUDADIBuilder, mark_variable=ignore, update_variable=ignore),
    ):
        yield


@contextmanager
def _naming_shared_arrays() -> Iterator[None]:
    """Put each one's variable, shape and item size into its symbol, for the emulator to read."""
    assign, allocate = Lower.lower_assign, cudaimpl._generic_array
    latest: tuple = ()

    def note_variable(lowering: Any, kind: Any, statement: Any) -> Any:
        nonlocal latest
        latest = lowering.func_ir, statement.target
        return assign(lowering, kind, statement)

    def name_array(context: Any, builder: Any, *, shape: tuple, dtype: Any, **rest: Any) -> Any:
        itemsize = context.get_abi_sizeof(context.get_data_type(dtype))
        label = f"{_variable_name(*latest)}__{'x'.join(map(str, shape))}_of_{itemsize}__"
        rest["symbol_name"] = label + rest["symbol_name"]
        return allocate(context, builder, shape=shape, dtype=dtype, **rest)

    with (
        mock.patch.object(Lower, "lower_assign", note_variable),
        mock.patch.object(cudaimpl, "_generic_array", name_array),
    ):
        yield


def _variable_name(function: Any, target: Any) -> str:
    # In `a, b = f(), g()`, each result goes to a temporary first.
    statements = (each for block in function.blocks.values() for each in block.body)
    copies = (each.target for each in statements if getattr(each, "value", None) is target)
    names = (each.unversioned_name for each in (target, *copies))
    return next((name for name in names if name.isascii() and name.isidentifier()), "array")


def _type_of(value: Any) -> Any:
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([*map(_type_of, value)], type(value))
    if isinstance(value, np.dtype):
        return types.CPointer(types.bfloat16 if is_bfloat16(value) else from_dtype(value))
    return types.int32 if isinstance(value, np.int32) else types.int64


def launch_stream(handle: int) -> Any:
    """A CuPy stream, which Numba rejects, as `launch` takes it."""
    return driver._to_core_stream(cuda.external_stream(handle))
