"""Every use of numba-cuda's internals, each with its reason.

This file has what the library's own kernels need. The others are for a user's, under the tracer:

    builds.py   compiles one, with the code that it links to
    checks.py   puts checks of indices and assertions into it
    host.py     runs the host code round it, with no driver

`tests/cuda/test_numba_internals.py` fails if one of this file's changes, and `tests/tracing` if
one of theirs does.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from numbaconv.cuda.runtime.aliases import KernelFunction


@contextmanager
def patched(owner: object, **replacements: object) -> Iterator[None]:
    """Replace attributes for a while. If one does not exist, this raises."""
    originals = {name: getattr(owner, name) for name in replacements}
    try:
        for name, replacement in replacements.items():
            setattr(owner, name, replacement)
        yield
    finally:
        for name, original in originals.items():
            setattr(owner, name, original)


@contextmanager
def _lending_row_stack() -> Iterator[None]:
    """NumPy 2.5 has no `row_stack`. numba-cuda 0.30 looks it up once, as `cudaimpl` is imported."""
    is_missing = not hasattr(np, "row_stack")
    if is_missing:
        vars(np)["row_stack"] = np.vstack
    try:
        yield
    finally:
        if is_missing:
            del vars(np)["row_stack"]


with _lending_row_stack():
    from numba.cuda import cudaimpl, dispatcher
    from numba.cuda.core.compiler_lock import global_compiler_lock
    from numba.cuda.core.errors import NumbaDebugInfoWarning
    from numba.cuda.cudadrv import nvvm
    from numba.cuda.debuginfo import CUDADIBuilder
    from numba.cuda.lowering import Lower
    from numba.cuda.np.numpy_support import from_dtype
    from numba.cuda.typing.typeof import typeof

# `numba.cuda` has no public way to find the type of a dtype or of a value.
__all__ = ["Lower", "from_dtype", "typeof"]


def compiler_version() -> tuple[int, int]:
    """That of NVVM. This loads the library, and so raises if it is missing. It needs no driver."""
    return nvvm.NVVM().get_version()


def jit_option(function: KernelFunction, name: str) -> Any:
    """An option that was given to `@cuda.jit`. `cuda.compile_ptx` must be told them again."""
    return function.targetoptions.get(name)


def is_users(function: Callable[..., object]) -> bool:
    """Whether a Python function is none of Numba's own. Its tests and examples are a user's."""
    module = function.__module__ or ""
    return module.partition(".")[0] not in ("numba", "numba_cuda") or ".tests." in module


def is_kernel(function: object) -> bool:
    """Whether this is under `@cuda.jit`, and no device function. The tracer checks its argument."""
    return isinstance(function, dispatcher.CUDADispatcher) and not jit_option(function, "device")


@contextmanager
def compiling(capability: tuple[int, int]) -> Iterator[None]:
    """Compile with no GPU, and keep what the emulator's messages need: lines and arrays' names.

    A device function asks the driver which GPU to compile for, so this answers in its place. It
    also gets line information only if its own decorator says so, which a user's seldom does. That
    information brings notes on variables along, and those can make NVVM 13.0 fail. The compiler's
    lock keeps other threads from meeting the patches. It warns of a function typed at a prompt.
    """
    gpu = SimpleNamespace(compute_capability=capability)

    def skip(*_: object, **__: object) -> None: ...

    quiet = warnings.catch_warnings(action="ignore", category=NumbaDebugInfoWarning)
    with global_compiler_lock, quiet, _naming_shared_arrays():
        compile_cuda = dispatcher.compile_cuda

        def with_lines(*given: object, **options: object) -> object:
            return compile_cuda(*given, **options | {"lineinfo": True})

        with (
            patched(CUDADIBuilder, mark_variable=skip, update_variable=skip),
            patched(dispatcher, get_current_device=lambda: gpu, compile_cuda=with_lines),
        ):
            yield


@contextmanager
def _naming_shared_arrays() -> Iterator[None]:
    """PTX knows only a shared array's bytes. Put its variable, shape and item size in its name."""
    assign, allocate = Lower.lower_assign, cudaimpl._generic_array
    function_ir = target = None  # of the assignment that is being compiled

    def note_variable(lowering: Any, kind: Any, statement: Any) -> Any:
        nonlocal function_ir, target
        function_ir, target = lowering.func_ir, statement.target
        return assign(lowering, kind, statement)

    def name_array(context: Any, builder: Any, *, shape: tuple, dtype: Any, **rest: Any) -> Any:
        itemsize = context.get_abi_sizeof(context.get_data_type(dtype))
        label = f"{_variable_name(function_ir, target)}__{'x'.join(map(str, shape))}"
        rest["symbol_name"] = f"{label}_of_{itemsize}__{rest['symbol_name']}"
        return allocate(context, builder, shape=shape, dtype=dtype, **rest)

    with patched(Lower, lower_assign=note_variable), patched(cudaimpl, _generic_array=name_array):
        yield


def _variable_name(function_ir: Any, target: Any) -> str:
    # In `a, b = f(), g()`, each result goes to a temporary first.
    statements = (each for block in function_ir.blocks.values() for each in block.body)
    copies = (each.target for each in statements if getattr(each, "value", None) is target)
    names = (each.unversioned_name for each in (target, *copies))
    return next((name for name in names if name.isascii() and name.isidentifier()), "array")
