"""Each internal of numba-cuda that the package uses still does what the package relies on."""

import ast
import inspect
from pathlib import Path
from threading import Thread

import numpy as np
import pytest

import numbaconv as nc
from tests.helpers import needs, run_python

pytest.importorskip("numba_cuda")
from numbaconv.cuda.runtime import compiler, numba_internals
from numbaconv.cuda.runtime.compiler import cuda, types

pytestmark = needs("emulator")
SIGNATURE = (types.CPointer(types.float32),)
PATCHED = [
    (numba_internals.dispatcher, "get_current_device"),
    (numba_internals.dispatcher, "compile_cuda"),
    (numba_internals.CUDADIBuilder, "mark_variable"),
    (numba_internals.CUDADIBuilder, "update_variable"),
    (numba_internals.Lower, "lower_assign"),
    (numba_internals.cudaimpl, "_generic_array"),
]


def fresh_kernel():
    """Numba compiles a device function only once, so each test makes its own."""

    @cuda.jit(device=True)
    def doubled(value):
        return value + value  # the device function's line

    @cuda.jit(launch_bounds=96, fastmath=True)
    def kernel(x):
        left, right = cuda.shared.array((4, 8), np.float32), cuda.shared.array(32, np.int16)
        thread = cuda.threadIdx.x
        left[0, thread], right[thread] = x[thread], x[thread + 1]
        cuda.syncthreads()
        x[thread] = doubled(left[0, 7 - thread]) + right[7 - thread]

    return kernel, doubled


def test_no_other_module_imports_an_internal():
    public = {"numba.cuda", "numba.cuda.extending", "numba.cuda.types"}
    package, importers = Path(nc.__file__).parent, set()
    for path in package.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = {prefix + alias.name for alias in node.names} - public
                if any(name.startswith(("numba.cuda.", "numba_cuda.")) for name in names):
                    importers.add(path.parent.relative_to(package).as_posix())
    assert importers == {"cuda/runtime/numba_internals"}


@pytest.mark.parametrize("has_row_stack", [False, True])
def test_row_stack_is_as_it_was_after_an_import_and_a_compilation(has_row_stack):
    code = f"""
        import numpy as np, numba
        vars(np).pop("row_stack", None)
        np.__all__ = [name for name in np.__all__ if name != "row_stack"]
        own = lambda arrays: np.vstack(arrays)
        if {has_row_stack}:
            np.row_stack = own
        import numbaconv as nc
        from numbaconv.cuda.runtime import compiler
        found = [vars(np).get("row_stack")]

        @compiler.kernel
        def fill(x):
            x[compiler.cuda.grid(1)] = 3

        nc.trace(fill)[1, 2](x := np.zeros(2))
        found.append(vars(np).get("row_stack"))
        print(x, found == [own if {has_row_stack} else None] * 2)
    """
    assert run_python(code) == "[3. 3.] True"


def test_numba_cuda_still_needs_row_stack():
    """When this fails, `_lending_row_stack` can go."""
    code = """
        import numpy as np, numba
        vars(np).pop("row_stack", None)
        np.__all__ = [name for name in np.__all__ if name != "row_stack"]
        try:
            from numba.cuda import cudaimpl
        except AttributeError as error:
            print("row_stack" in str(error))
    """
    assert run_python(code) == "True"


def test_the_compiler_has_a_version():
    major, minor = numba_internals.compiler_version()
    assert (major, minor) >= (2, 0)


def test_the_types_of_dtypes_and_values():
    assert numba_internals.from_dtype(np.dtype(np.float16)) == types.float16
    assert numba_internals.typeof(np.zeros((2, 3), np.int8)) == types.int8[:, ::1]


def test_kernels_are_recognised_and_keep_their_options():
    kernel, device_function = fresh_kernel()
    assert [*map(numba_internals.is_kernel, (kernel, device_function, len))] == [True, False, False]
    assert numba_internals.jit_option(kernel, "fastmath") is True
    assert (
        numba_internals.jit_option(cuda.jit(max_registers=40)(lambda: None), "max_registers") == 40
    )
    assert ".maxntid 96" in compiler.compile_ptx(kernel, SIGNATURE, (9, 0))


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
def test_device_functions_compile_with_no_driver_and_keep_their_lines(capability):
    kernel, device_function = fresh_kernel()
    ptx = compiler.compile_ptx(kernel, SIGNATURE, capability)
    assert ".target sm_{}{}".format(*capability) in ptx
    lines, first = inspect.getsourcelines(device_function.py_func)
    located = {
        int(line.split()[2]) for line in ptx.splitlines() if line.strip().startswith(".loc\t")
    }
    assert first + len(lines) - 1 in located


def test_shared_arrays_are_named():
    ptx = compiler.compile_ptx(fresh_kernel()[0], SIGNATURE, (9, 0))
    assert "left__4x8_of_4__" in ptx
    assert "right__32_of_2__" in ptx


def test_no_variable_is_described(monkeypatch):
    modules, add = [], numba_internals.nvvm.CompilationUnit.add_module

    def record(unit, text):
        modules.append(text)
        add(unit, text)

    monkeypatch.setattr(numba_internals.nvvm.CompilationUnit, "add_module", record)
    compiler.compile_ptx(fresh_kernel()[0], SIGNATURE, (9, 0))
    assert any(b"DILocation" in text for text in modules)
    assert not any(b"DILocalVariable" in text for text in modules)


def test_a_kernel_with_no_source_file_gives_no_warning(recwarn):
    names = {"cuda": cuda}
    exec("@cuda.jit\ndef typed_at_a_prompt(x):\n    x[0] = 1", names)
    compiler.compile_ptx(names["typed_at_a_prompt"], SIGNATURE, (9, 0))
    assert not recwarn
    with numba_internals.compiling((9, 0)), pytest.warns(numba_internals.NumbaDebugInfoWarning):
        cuda.compile_ptx(names["typed_at_a_prompt"].py_func, SIGNATURE, cc=(9, 0), lineinfo=True)


def test_patches_hold_the_compilers_lock_and_are_undone_after_an_error():
    def current():
        return [getattr(owner, name) for owner, name in PATCHED]

    def fail_while_patched():
        with numba_internals.compiling((9, 0)):
            other.start()
            other.join(timeout=0.2)
            assert not seen  # the other thread waits for the lock
            assert all(new is not old for new, old in zip(current(), before, strict=True))
            raise KeyError

    def compile_elsewhere():
        with numba_internals.global_compiler_lock:
            seen.append(current())

    before, seen, other = current(), [], Thread(target=compile_elsewhere)
    with pytest.raises(KeyError):
        fail_while_patched()
    other.join()
    assert seen == [before]


def test_importing_the_cuda_device_brings_in_no_mock():
    code = """
        import sys, numba.cuda
        vars(sys.modules.get("unittest", sys)).pop("mock", None)  # in case Numba has imported it
        sys.modules["unittest.mock"] = None
        import numbaconv as nc
        print(nc.avg_pool1d([1.0, 2.0], 2, device="emulator"))
    """
    assert run_python(code) == "[1.5]"
