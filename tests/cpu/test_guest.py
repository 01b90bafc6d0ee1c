"""Threads, forks, imports and the disk cache."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import numbaconv as nc
from numbaconv.core import cache
from numbaconv.cpu.runtime import threads
from tests.helpers import TBB, interrupted_everywhere, needs, needs_tbb, run_python

PRELUDE = """
import numpy as np, numbaconv as nc
random = np.random.default_rng(0)
x, weight = random.random((4, 16, 30, 30), "f4"), random.random((32, 16, 3, 3), "f4")
def convolve(_=None):
    return nc.conv2d(x, weight).tobytes()
"""
COUNT_COMPILATIONS = """
from numba.core import event
with event.install_recorder("numba:compile") as recorder:
    convolve()
print(len(recorder.buffer) > 0)
"""
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork on this system")


def test_importing_and_counting_are_light(tmp_path):
    code = """
        import sys
        from numba.core import event
        with event.install_recorder("numba:compile") as recorder:
            import numbaconv as nc
            nc.profile(nc.models.simple_cnn(), (1, 3, 32, 32), measure=False).to_dict()
        heavy = {"matplotlib", "torch", "cupy", "numba.cuda", "numba_cuda"} & set(sys.modules)
        print(len(recorder.buffer), heavy)
    """
    assert run_python(code, NUMBA_CACHE_DIR=tmp_path) == "0 set()"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("layer", ["default", "workqueue"])
def test_python_threads(layer):
    code = """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(4) as pool:
    print(len({*pool.map(convolve, range(200)), convolve()}))
import multiprocessing
multiprocessing.set_start_method("spawn")  # raises if the kernels have fixed the method
"""
    assert run_python(PRELUDE + code, NUMBA_THREADING_LAYER=layer, NUMBA_NUM_THREADS=2) == "1"


@needs_fork
def test_forked_children():
    code = """
import multiprocessing
expected = convolve()
multiprocessing.set_start_method("fork")  # raises if the kernels have fixed the method
with multiprocessing.Pool(2) as pool:
    print(pool.map_async(convolve, range(4)).get(60) == [expected] * 4, convolve() == expected)
"""
    assert run_python(PRELUDE + code, NUMBA_NUM_THREADS=2) == "True True"


@needs_fork
def test_first_import_in_a_child_of_pytorch():
    pytest.importorskip("torch")
    code = f"""
import multiprocessing, torch
torch.ones(2**22).exp()
def work():
    exec({PRELUDE + "convolve()"!r}, {{}})
child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
child.start()
child.join(60)
print(child.exitcode)
"""
    assert run_python(code, NUMBA_NUM_THREADS=2, OMP_NUM_THREADS=2) == "0"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux marks a forked process")
def test_first_import_after_a_bare_fork():
    pytest.importorskip("torch")
    code = f"""
import os, signal, torch
torch.ones(2**22).exp()
if os.fork() == 0:
    signal.alarm(60)
    exec({PRELUDE + "convolve()"!r}, {{}})
    os._exit(0)
from numbaconv.cpu.runtime import threads
print(os.wait()[1], threads._forked)
"""
    assert run_python(code, NUMBA_NUM_THREADS=2, OMP_NUM_THREADS=2) == "0 False"


@needs_tbb
def test_forking_is_silent_under_tbb():
    code = """
import multiprocessing, numba, os
os.dup2(1, 2)  # TBB's complaint comes from C
expected = convolve()
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(numba.threading_layer(), pool.map_async(convolve, range(4)).get(60) == [expected] * 4)
"""
    settings = {"LD_LIBRARY_PATH": TBB.parent, "PYTHONWARNINGS": "ignore::DeprecationWarning"}
    assert run_python(PRELUDE + code, NUMBA_NUM_THREADS=2, **settings) == "tbb True"


def test_a_missing_threading_layer_gets_numbas_message():
    code = """
import multiprocessing, os, sys
os.dup2(1, 2)
sys.modules["numba.np.ufunc.tbbpool"] = None
for _ in range(2):
    try:
        convolve()
    except ValueError as error:
        print(str(error).splitlines()[0])
multiprocessing.set_start_method("spawn")
"""
    lines = run_python(PRELUDE + code, NUMBA_THREADING_LAYER="tbb").splitlines()
    assert lines == ["No threading layer could be loaded."] * 2


def test_an_interrupt_leaves_the_threads_free(replan):
    replan(2, SMALLEST_PART=1)
    x = np.ones((2, 3, 8), np.float32)
    nc.avg_pool1d(x, 2)
    locks = [
        threads._pool_in_use.locked() for _ in interrupted_everywhere(lambda: nc.avg_pool1d(x, 2))
    ]
    assert set(locks) == {False}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param(
            {"LD_LIBRARY_PATH": TBB.parent, "NUMBA_THREADING_LAYER": "omp"}, marks=needs_tbb
        ),
    ],
    ids=["default", "OpenMP beside TBB"],
)
def test_pytorch_keeps_its_thread_count(settings):
    pytest.importorskip("torch")
    code = "import torch; torch.set_num_threads(1); torch.ones(9).sum()"
    code += PRELUDE + "convolve(); print(torch.get_num_threads())"
    assert run_python(code, NUMBA_NUM_THREADS=2, **settings) == "1"


def test_the_thread_count_is_numbas_and_subnormals_survive():
    code = """
import numba
from numbaconv.cpu.runtime.threads import thread_count
convolve()
numba.set_num_threads(3)
convolve()
(subnormal,) = nc.conv1d(np.float32([1e-40]), np.float32([1]))
print(thread_count(), numba.get_num_threads(), subnormal > 0)
"""
    assert run_python(PRELUDE + code, NUMBA_NUM_THREADS=4) == "3 3 True"


def test_new_sizes_orders_and_channels_compile_nothing_for_one_algorithm():
    code = """
nc.conv2d(np.ones((1, 1, 3, 3), "f4"), np.ones((1, 1, 2, 2), "f4"))
x.flags.writeable = False
def convolve():
    nc.conv2d(x, weight, algorithm="gemm")
    nc.conv2d(nc.channels_last(x)[:, :, ::2], weight[:5], weight[:5, 0, 0, 0], 2, "same")
    nc.conv3d(np.ones((2, 70, 4, 5, 6), "f4"), np.ones((100, 70, 1, 2, 3), "f4"))
from numba.core.caching import NullCache
from numbaconv.cpu.runtime.numba_internals import KernelCache
KernelCache.load_overload = NullCache.load_overload
"""
    assert run_python(PRELUDE + code + COUNT_COMPILATIONS) == "False"


@pytest.fixture
def package(tmp_path):
    """A copy of the sources, which a test may edit."""
    skipped = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(Path(nc.__file__).parent, tmp_path / "numbaconv", ignore=skipped)


def test_the_disk_cache(package, tmp_path):
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r})" + PRELUDE
    code += "def convolve(): assert nc.avg_pool1d([1.0, 2.0], 2) == 1.5" + COUNT_COMPILATIONS

    def compiles():
        return run_python(code, NUMBA_CACHE_DIR=tmp_path / "cache") == "True"

    assert [compiles(), compiles()] == [True, False]
    for entry in (tmp_path / "cache").rglob("*.nbc"):
        content = entry.read_bytes()
        entry.write_bytes(content[:1024] + bytes(4096) + content[5120:])
    assert [compiles(), compiles()] == [True, False]
    with (package / "cpu" / "simd" / "memory.py").open("a") as source:
        source.write("# An edit to a file that the kernel only calls into.\n")
    assert compiles()


def test_no_damaged_entry_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_folder", lambda: tmp_path)
    disk, value = cache.DiskCache("cpu"), ("a symbol", b"machine code")
    disk.save(value, "kernel")
    assert disk.load("kernel") == value
    (entry,) = tmp_path.iterdir()
    content = entry.read_bytes()
    for at, byte in enumerate(content):
        for damaged in content[:at], content[:at] + bytes([byte ^ 0x80]) + content[at + 1 :]:
            entry.write_bytes(damaged)
            assert disk.load("kernel") is None


def test_an_entry_belongs_to_the_sources_that_were_imported(package, tmp_path):
    """A kernel compiles in constants from outside its folder, and files can change under it."""
    code = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        from numbaconv.core.cache import DiskCache
        disk = DiskCache("cpu")
        open({str(package / "core/arrays/layout.py")!r}, "a").write({{!r}})
        print(disk.load("kernel"))
        disk.save("saved", "kernel")
    """
    edits = "", "CACHE_LINE = 128\n", ""
    loaded = [run_python(code.format(edit), NUMBA_CACHE_DIR=tmp_path / "cache") for edit in edits]
    assert loaded == ["None", "saved", "None"]


def test_numbas_simulator_is_named():
    code = """
        import numbaconv as nc
        print(*nc.devices(), nc.avg_pool1d([1.0, 2.0], 2), sep="\\n")
    """
    _, *others, average = run_python(code, NUMBA_ENABLE_CUDASIM=1).splitlines()
    assert ["unset NUMBA_ENABLE_CUDASIM" in line for line in others] == [True, True]
    assert average == "[1.5]"


@pytest.mark.parametrize(
    ("missing", "device", "advice"),
    [
        ("cupy", "cuda", 'pip install ".[cuda13]"'),
        ("numba_cuda", "emulator", 'pip install ".[emulator]"'),
    ],
)
def test_a_missing_extra_is_named(missing, device, advice):
    code = f"""
        import sys
        sys.modules["{missing}"] = None
        import numbaconv as nc
        try:
            nc.max_pool1d([1.0], 1, device="{device}")
        except ValueError as error:
            print(error, *nc.devices())
    """
    assert run_python(code).count(advice) >= 2


@needs("emulator")
def test_cuda_kernels_are_cached_on_disk():
    code = """
        import numbaconv as nc
        from numbaconv.cuda.runtime import compiler
        {}
        print(nc.avg_pool1d([1.0, 2.0], 2, device="emulator"))
    """
    assert run_python(code.format("")) == run_python(code.format("del compiler.cuda.compile_ptx"))


def test_kernels_cached_by_different_processes_work_together(tmp_path):
    """Both come from one factory, and each is the first that its process compiles."""
    code = """
        import numpy as np, numbaconv as nc
        x = nc.channels_last(np.ones((1, 16, 20, 20), "f4"))
        for taps in {}:
            y = nc.conv2d(x, np.ones((16, 1, taps, taps), "f4"), groups=16, algorithm="depthwise")
            print(*np.unique(y))
    """
    runs = [run_python(code.format(taps), NUMBA_CACHE_DIR=tmp_path) for taps in ([3], [5], [3, 5])]
    assert runs == ["9.0", "25.0", "9.0\n25.0"]


def test_no_writable_folder(tmp_path):
    (tmp_path / "file").touch()
    code = "import numbaconv as nc; print(nc.avg_pool1d([1.0, 2.0], 2))"
    nowhere = {
        "NUMBA_CACHE_DIR": tmp_path / "file" / "cache",
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    assert run_python(code, **nowhere) == "[1.5]"
