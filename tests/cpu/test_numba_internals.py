"""Each use of Numba's internals does its job, so that a new Numba fails here and not elsewhere."""

import ast
from pathlib import Path
from typing import NamedTuple

import numba
import numpy as np
import pytest
from numba import njit
from numba.core import dispatcher

import numbaconv
from numbaconv.core import cache
from numbaconv.cpu import simd
from numbaconv.cpu.runtime import numba_internals, threads
from numbaconv.cpu.runtime.kernel import compiled, parallel
from numbaconv.cpu.runtime.launch import Launch
from numbaconv.cpu.runtime.numba_internals import KERNEL_OPTIONS, KernelCache, Pretyped
from tests.helpers import run_python

PUBLIC = {"numba", "numba.extending", "numba.core.cgutils", "numba.core.event"}  # in its manual


class Inner(NamedTuple):
    flag: bool
    values: np.ndarray


class Outer(NamedTuple):
    scale: float
    inner: Inner


def test_no_other_file_imports_them():
    package = Path(numbaconv.__file__).parent
    importers = set()
    for path in set(package.rglob("*.py")) - set((package / "cuda").rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "numba":
                names = {f"{node.module}.{each.name}" for each in node.names}
                if node.module not in PUBLIC and not names <= PUBLIC:
                    importers.add(path)
    assert importers == {Path(numba_internals.__file__)}


def test_kernels_count_no_references():
    def first(array):
        return array[1:][0]

    for options, counts in ({}, True), (KERNEL_OPTIONS, False):
        function = njit(first, **options)
        function(np.ones(2))
        assert ("NRT_decref" in function.inspect_llvm(function.signatures[0])) == counts


def test_the_features_are_those_that_numba_compiles_for():
    *_, features = njit(lambda: 0).targetctx.codegen().magic_tuple()
    assert numba_internals.target_features() == features


def test_a_helper_stays_unoptimised_until_a_kernel_links_it():
    helper = compiled(lambda x: x * 2)
    assert njit(lambda x: helper(x), **KERNEL_OPTIONS)(21) == 42
    (result,) = helper.overloads.values()
    assert " mul " in result.library.get_llvm_str()  # the optimiser would make it a shift


def test_closures_of_one_factory_get_different_symbols_in_each_process():
    code = """
        from numba import njit
        from numbaconv.cpu.runtime.kernel import compiled
        helper = compiled(lambda: 1)
        njit(lambda: helper())()
        print(helper.overloads[()].fndesc.mangled_name)
    """
    assert run_python(code) != run_python(code)


def test_a_kernel_comes_back_from_the_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_folder", lambda: tmp_path)
    hits = []
    for _ in range(2):
        kernel = njit(lambda x: 3 * x)
        KernelCache(kernel)
        assert kernel(2) == 6
        hits.append(sum(kernel.stats.cache_hits.values()))
    assert hits == [0, 1]


def test_a_pretyped_tuple_is_not_looked_into(monkeypatch):
    read = njit(lambda given: given[0].inner.values[2] * given[1])
    given = [(Outer(2.0, Inner(True, np.arange(3, dtype=dtype))), 2) for dtype in ("i8", "f4")]
    assert [read(Pretyped(each)) for each in given] == [4, 4]
    monkeypatch.setattr(dispatcher.Dispatcher, "typeof_pyval", None)
    assert [read(Pretyped(each)) for each in given] == [4, 4]
    assert read.signatures == [(numba.typeof(each),) for each in given]


def test_a_reference_has_the_fields_of_its_record():
    @compiled
    def read(outer):
        return outer.scale * outer.inner.values[2] if outer.inner.flag else -1.0

    call = njit(lambda outer: read(simd.by_reference(outer)), **KERNEL_OPTIONS)
    assert [call(Outer(2.0, Inner(flag, np.arange(3)))) for flag in (True, False)] == [4, -1]


def test_an_exception_in_any_part_reaches_the_caller(tmp_path, monkeypatch):
    @parallel
    def fail_in(part, number, _):
        if part.number == number:
            raise IndexError

    monkeypatch.setattr(cache, "_folder", lambda: tmp_path)
    threads.thread_count()
    Launch(fail_in, 3, 3)()
    with pytest.raises(IndexError, match="fail_in"):
        Launch(fail_in, 2, 3)()


def test_the_lock_is_the_one_that_compiling_takes():
    held = []

    @numba.extending.intrinsic
    def look(_):
        held.append(numba_internals.compiler_lock.is_locked())
        return numba.types.void(), lambda *_: None

    njit(lambda: look())()
    assert held == [True]
    assert not numba_internals.compiler_lock.is_locked()


def test_the_pool_is_the_public_one():
    code = """
        import numba
        from numbaconv.cpu.runtime import numba_internals
        numba_internals.start_pool()
        seen = numba_internals.get_thread_count()
        numba.set_num_threads(2)
        uses_tbb = numba.threading_layer() == "tbb"
        print(seen, numba_internals.get_thread_count(), uses_tbb == numba_internals.can_load_tbb())
    """
    assert run_python(code, NUMBA_NUM_THREADS=4, NUMBA_THREADING_LAYER="default") == "4 2 True"
