"""How the CPU kernels are compiled and cached."""

from functools import partial
from typing import Any
from uuid import uuid4

from numba import config, njit
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult

from numbaconv.core.cache import DiskCache

# Kernels never allocate or raise, so they need no reference counts and no checks on division.
OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


class _Unfinished(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _StopAtIR(Compiler):
    """Numba would optimise each helper and emit its machine code, then do both again inside every
    caller. These stay as LLVM IR until a kernel links them, which shortens a first call by a third.
    """

    def compile_extra(self, function: Any) -> Any:
        # Numba tells a factory's closures apart by a counter that each process starts afresh. Two
        # cached kernels could then define one symbol, and both would call the first one loaded.
        function.__qualname__ = f"{function.__name__}_{uuid4().hex}"
        self.state.flags.no_compile = True
        self.state.library = _Unfinished(self.state.targetctx.codegen(), function.__qualname__)
        result = super().compile_extra(function)
        # Callers look a function up by its entry point. Any unique built-in can stand in for it.
        key = object().__dir__
        self.state.targetctx.insert_user_function(key, result.fndesc, [result.library])
        return result._replace(entry_point=key)


# For the functions that only kernels call.
compiled = partial(
    njit, pipeline_class=_StopAtIR, no_cpython_wrapper=True, forceinline=False, **OPTIONS
)


class KernelCache(NullCache):
    """Takes the place of a dispatcher's own cache."""

    _disk = DiskCache("cpu")

    def __init__(self, name: str) -> None:
        self._name = name

    def load_overload(self, signature: Any, context: Any) -> Any:
        saved = self._disk.load(self._name, *self._key(signature, context.codegen()))
        context.refresh()
        return saved and CompileResult._rebuild(context, *saved)

    def save_overload(self, signature: Any, result: Any) -> None:
        self._disk.save(result._reduce(), self._name, *self._key(signature, result.codegen))

    def _key(self, signature: Any, codegen: Any) -> tuple:
        return signature, codegen.magic_tuple(), config.BOUNDSCHECK
