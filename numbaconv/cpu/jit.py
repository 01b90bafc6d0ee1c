"""Compile the functions that only kernels call.

Numba would optimise each one and emit machine code for it, and then do both again inside every
caller. These stay as LLVM IR until a kernel links them, which nearly halves a first call's time.
"""

from functools import partial
from typing import Any

from numba import njit
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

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
    def compile_extra(self, function: Any) -> Any:
        self.state.flags.no_compile = True
        self.state.library = _Unfinished(self.state.targetctx.codegen(), function.__qualname__)
        result = super().compile_extra(function)
        # Callers look a function up by its entry point. Any unique built-in can stand in for it.
        key = object().__dir__
        self.state.targetctx.insert_user_function(key, result.fndesc, [result.library])
        return result._replace(entry_point=key)


compiled = partial(njit, pipeline_class=_StopAtIR, no_cpython_wrapper=True, **OPTIONS)
