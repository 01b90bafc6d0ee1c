"""Spread a kernel's parts over Numba's threads without upsetting the process."""

import multiprocessing
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numba import config, njit, prange
from numba.core.compiler_lock import global_compiler_lock
from numba.np.ufunc import parallel as pool

from numbaconv.cpu.jit import OPTIONS, KernelCache, compiled
from numbaconv.cpu.simd import SHORT_FLOATS, bind, has_failed, run_part

Result = TypeVar("Result")
PF_FORKNOEXEC = 0x40  # Linux's flag for a process that was forked and has run no new program


def _was_forked() -> bool:
    """Whether this process came from a fork, before it imported this module."""
    with suppress(OSError):
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        if int(after_name[6]) & PF_FORKNOEXEC:
            return True
    is_child = multiprocessing.parent_process() is not None
    return is_child and multiprocessing.get_start_method(allow_none=True) == "fork"


_pool_in_use = threading.Lock()
# GNU OpenMP does not survive a fork, whichever library started it in the parent.
_forked = _was_forked()


def _note_fork() -> None:
    global _forked
    _forked = True
    global_compiler_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=global_compiler_lock.acquire,  # or a child could inherit it locked for good
        after_in_parent=global_compiler_lock.release,
        after_in_child=_note_fork,
    )


@compiled(parallel=True)
def _run_side_by_side(job: tuple[int, ...], parts: int) -> None:
    for part in prange(parts):
        run_part(job, part)


def parallel(function: Callable[..., None], name: str = "") -> Callable[..., None]:
    """Turn `function(part, *arguments)` into `kernel(parts, *arguments)`, which runs every part.

    The parts are the same whether they run side by side or in turn, and so are the results.
    `name` tells apart the kernels that one factory makes.
    """
    function.__name__ = function.__qualname__ = name or function.__name__
    worker = compiled(function)

    def run(parts: int, side_by_side: bool, *arguments: Any) -> bool:
        job = bind(worker, arguments)
        if side_by_side:
            _run_side_by_side(job, parts)
        else:
            for part in range(parts):
                run_part(job, part)
        return has_failed(job)

    run.__qualname__ = f"{function.__name__}_kernel"
    dispatcher = njit(run, **OPTIONS)
    dispatcher._cache = KernelCache(run.__qualname__)

    def kernel(parts: int, *arguments: Any) -> None:
        # Numba's workqueue layer aborts on concurrent use, so a second caller works alone.
        if parts == 1 or _forked or _pool_in_use.locked():
            failed = dispatcher(parts, False, *arguments)
        else:
            with _pool_in_use:  # unlike `acquire` and `try`, this leaves no gap for an interrupt
                failed = dispatcher(parts, True, *arguments)
        if failed:  # only possible under NUMBA_BOUNDSCHECK=1
            raise IndexError(f"the kernel {function.__name__} went out of bounds")

    return kernel


@cache
def _start_pool() -> None:
    """OpenMP sets the thread count of the thread that starts it, which PyTorch would inherit, so a
    spare thread does that. TBB lets only the thread that started it fork, so this one must.
    """
    with global_compiler_lock:
        start_method = multiprocessing.get_start_method(allow_none=True)
        try:
            if not _numba_takes_tbb():
                spare = threading.Thread(target=_try_launch)
                spare.start()
                spare.join()
            pool._launch_threads()  # does nothing after a success, and raises again after a failure
        finally:
            multiprocessing.set_start_method(start_method, force=True)  # Numba has just fixed it


def _try_launch() -> None:
    with suppress(Exception):
        pool._launch_threads()


def _numba_takes_tbb() -> bool:
    layer = config.THREADING_LAYER.lower()
    first_choice = config.THREADING_LAYER_PRIORITY[0] if layer == "default" else layer
    if first_choice in ("omp", "workqueue"):
        return False
    try:
        pool._check_tbb_version_compatible()
        import_module("numba.np.ufunc.tbbpool")
    except ImportError:
        return False
    return True


def thread_count() -> int:
    """`numba.get_num_threads()`, less a lock that it shares with every forked process."""
    _start_pool()
    return pool._get_num_threads()


def at_most(threads: int, work: Callable[[], Result]) -> Result:
    """Do `work` with this thread's count lowered, again without that lock.

    A context manager would not do: an interrupt inside it could leave the count low.
    """
    before = thread_count()
    try:
        pool._set_num_threads(min(before, threads))
        return work()
    finally:
        pool._set_num_threads(before)


def flat_result(array: np.ndarray) -> np.ndarray:
    """A dense array as kernels take it: one-dimensional, in memory order."""
    flat = array.ravel("K")
    return flat.view(SHORT_FLOATS[flat.dtype.char]) if flat.dtype.char in SHORT_FLOATS else flat


def flat_operand(array: np.ndarray) -> np.ndarray:
    """The same, always read-only: writable and read-only operands then share one compilation."""
    flat = flat_result(array)
    flat.setflags(write=False)
    return flat
