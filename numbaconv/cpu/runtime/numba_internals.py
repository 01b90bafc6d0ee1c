"""Every use of Numba's internals on the CPU, each with its reason.

`tests/cpu/test_numba_internals.py` fails when one of them changes, and `pyproject.toml` bounds
Numba's version because of them.
"""

import pickle
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib import import_module
from typing import Any, TypeAlias
from uuid import uuid4

from numba import config, typeof, types
from numba._dispatcher import compute_fingerprint
from numba.core.base import BaseContext
from numba.core.caching import NullCache
from numba.core.codegen import Codegen, JITCodeLibrary, get_host_cpu_features
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.imputils import lower_getattr_generic
from numba.core.serialize import dumps
from numba.core.typing import Signature
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import typeof_impl
from numba.np.ufunc import parallel as pool

from numbaconv.core.cache import DiskCache

LlvmObject: TypeAlias = Any  # a module, builder or value of llvmlite's

# Kernels never allocate, so they need no reference counts (`_nrt`), and nothing calls them from C.
KERNEL_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

# A fork must not happen while another thread holds this, or the child would inherit it locked.
compiler_lock = global_compiler_lock


def target_features() -> str:
    """LLVM's names for the instructions that Numba will use. It has no public way to ask."""
    return get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


class _UnoptimisedLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: LlvmObject) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class StopAtIR(Compiler):
    """Numba would optimise each helper and emit its machine code, then do both again inside every
    caller. These stay as LLVM IR until a kernel links them, which shortens a first call by a third.
    """

    def compile_extra(self, function: Callable[..., object]) -> CompileResult:
        # Numba tells a factory's closures apart by a counter that each process starts afresh. Two
        # cached kernels could then define one symbol, and both would call the first one loaded.
        name = function.__qualname__ = f"{function.__name__}_{uuid4().hex}"
        self.state.flags.no_compile = True
        self.state.library = _UnoptimisedLibrary(self.state.targetctx.codegen(), name)
        result = super().compile_extra(function)
        # Callers look a function up by its entry point. Any unique built-in can serve as one.
        key = object().__dir__
        self.state.targetctx.insert_user_function(key, result.fndesc, [result.library])
        return result._replace(entry_point=key)


class KernelCache(NullCache):
    """Takes the place of a dispatcher's own disk cache, whose faults `core/cache.py` lists."""

    _disk = DiskCache("cpu")

    def __init__(self, dispatcher: Any) -> None:
        self._name, dispatcher._cache = dispatcher.py_func.__qualname__, self

    def load_overload(self, signature: Signature, context: BaseContext) -> CompileResult | None:
        saved = self._disk.load(self._name, *self._key(signature, context.codegen()))
        context.refresh()
        return saved and CompileResult._rebuild(context, *pickle.loads(saved))

    def save_overload(self, signature: Signature, result: CompileResult) -> None:
        saved = dumps(result._reduce())  # plain pickle cannot save the functions that it refers to
        self._disk.save(saved, self._name, *self._key(signature, result.codegen))

    def _key(self, signature: Signature, codegen: Codegen) -> tuple:
        return signature, codegen.magic_tuple(), config.BOUNDSCHECK


class Pretyped(tuple):
    """A tuple that states its own type. Numba would spend microseconds on finding it, each call."""

    @cached_property
    def _numba_type_(self) -> types.Type:
        """`typeof` takes a millisecond for a nested record, so remember it as a dispatcher does."""
        key = tuple(map(_fingerprint, self))
        if key not in _tuple_types:
            _tuple_types[key] = types.Tuple([*map(typeof, self)])
        return _tuple_types[key]


_tuple_types: dict[tuple, types.Type] = {}


def _fingerprint(value: object) -> object:
    return value if isinstance(value, types.Type) else (type(value), compute_fingerprint(value))


typeof_impl.register(Pretyped, lambda value, _: value._numba_type_)


def emit_call(
    context: BaseContext,
    builder: LlvmObject,
    function: types.Dispatcher,
    signature: Signature,
    arguments: Sequence[LlvmObject],
) -> LlvmObject:
    """Call a compiled function from plain IR, which cannot raise. Return whether it raised."""
    result = function.dispatcher.get_compile_result(signature)
    context.add_linking_libs([result.library])
    status, _ = context.call_internal_no_propagate(builder, result.fndesc, signature, arguments)
    return status.is_error


def define_attributes(
    kind: type, type_of: Callable[..., object], emit: Callable[..., object]
) -> None:
    """Give a type attributes, by `type_of(own, name)` and `emit(own, builder, value, name)`.

    The public `overload_attribute` needs each name beforehand.
    """
    members = {"key": kind, "generic_resolve": lambda _, *given: type_of(*given)}
    infer_getattr(type(f"{kind.__name__}Attributes", (AttributeTemplate,), members))
    lower_getattr_generic(kind)(lambda _, builder, own, *rest: emit(own, builder, *rest))


# The public `get_num_threads` takes a lock that every forked process shares, and starts the pool on
# whichever thread comes first. These do neither.
def start_pool() -> None:
    """After a success this does nothing, and after a failure it raises again."""
    pool._launch_threads()


def get_thread_count() -> int:
    return pool._get_num_threads()


def can_load_tbb() -> bool:
    """Numba tells which threading layer it took only once the pool has started."""
    try:
        pool._check_tbb_version_compatible()
        import_module("numba.np.ufunc.tbbpool")
    except ImportError:
        return False
    return True
