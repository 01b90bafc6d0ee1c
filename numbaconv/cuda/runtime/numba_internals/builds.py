"""Compile a user's kernel for the tracer, with the code that it links to."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from cuda.core import _program
from numba.cuda import compiler, dispatcher, types
from numba.cuda.cudadrv import nvrtc
from numba.cuda.cudadrv.linkable_code import LinkableCode

from numbaconv.cuda.runtime.aliases import KernelFunction
from numbaconv.cuda.runtime.numba_internals import compiling, is_users, jit_option, patched
from numbaconv.cuda.runtime.numba_internals.checks import adding_checks

RESHAPING = Path(dispatcher.__file__).with_name("reshape_funcs.cu")

# By whether they are checked: each device function's compilations, apart from those for a GPU.
_overloads: dict[bool, WeakKeyDictionary] = {False: WeakKeyDictionary(), True: WeakKeyDictionary()}


def build(
    kernel: KernelFunction, signature: tuple, capability: tuple[int, int], is_checked: bool
) -> tuple[str, ...]:
    """The kernel's PTX, then that of each file that it needs, such as float16's arithmetic."""
    options = {name: jit_option(kernel, name) for name in ("fastmath", "launch_bounds")}
    options |= {"lineinfo": True, "debug": False, "opt": True, "device": False, "abi": "numba"}
    with compiling(capability), _own_overloads(is_checked), ExitStack() as stack:
        if is_checked:
            stack.enter_context(adding_checks())
        library, _ = compiler._compile_pyfunc_with_fixup(
            kernel.py_func, types.void(*signature), cc=capability, **options
        )
        text = library.get_asm_str(capability)
    files = {*library._linking_files, *(jit_option(kernel, "link") or ())}
    if any(name in text for name in dispatcher.reshape_funcs):
        files.add(str(RESHAPING))
    codes = [LinkableCode.from_path_or_obj(each) for each in files]
    return text, *sorted({_ptx_of(each.kind, each.data, each.name, capability) for each in codes})


@lru_cache(maxsize=256)
def _ptx_of(kind: Any, source: str | bytes, name: str, capability: tuple[int, int]) -> str:
    if kind == "cu":
        # It asks only so that it can warn of a driver that is older than the PTX.
        with patched(_program, driver_version=lambda: (99, 0, 0)):
            source = nvrtc.compile(source, name, capability)[0].code
    elif not name.endswith(".ptx") and "PTX" not in str(kind).upper():
        raise NotImplementedError(f"the emulator can link only CUDA C++ and PTX, not {name}")
    return (source.decode() if isinstance(source, bytes) else source).rstrip("\0")


@contextmanager
def _own_overloads(is_checked: bool) -> Iterator[None]:
    """Numba compiles a device function once, and no GPU may get one with checks in it."""

    def overloads(function: Any) -> dict:
        usual = vars(function)["overloads"]
        if not is_users(function.py_func):
            return usual
        if function not in _overloads[is_checked]:
            _overloads[is_checked][function] = OrderedDict()
            for arguments, compiled in usual.items() if not function._can_compile else ():
                function.compile_device(arguments, compiled.signature.return_type)
        return _overloads[is_checked][function]

    own = property(overloads, lambda function, value: vars(function).update(overloads=value))
    compile_cuda = dispatcher.compile_cuda

    def optimised(*given: Any, nvvm_options: dict, **options: Any) -> Any:
        fastmath = {"opt": 3, "fastmath": nvvm_options["fastmath"]}
        return compile_cuda(*given, nvvm_options=fastmath, **options | {"debug": False})

    dispatcher.CUDADispatcher.overloads = own
    try:
        with patched(dispatcher, compile_cuda=optimised):
            yield
    finally:
        del dispatcher.CUDADispatcher.overloads
