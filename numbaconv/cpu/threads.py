"""Spread a kernel's parts over Numba's threads without upsetting the process."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from numba import njit, prange
from numba.core.compiler_lock import global_compiler_lock
from numba.np.ufunc import parallel as pool

from numbaconv.cpu.jit import OPTIONS, KernelCache, compiled
from numbaconv.cpu.simd import SHORT_FLOATS, bind, has_failed, run_part

_pool_in_use = threading.Lock()
# GNU OpenMP does not survive a fork, whichever library started it in the parent.
_forked = (
    multiprocessing.parent_process() is not None
    and multiprocessing.get_start_method(allow_none=True) == "fork"
)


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
        if parts == 1 or _forked or not _pool_in_use.acquire(blocking=False):
            failed = dispatcher(parts, False, *arguments)
        else:
            try:
                failed = dispatcher(parts, True, *arguments)
            finally:
                _pool_in_use.release()
        if failed:  # only possible under NUMBA_BOUNDSCHECK=1
            raise IndexError(f"the kernel {function.__name__} went out of bounds")

    return kernel


@cache
def _start_pool() -> None:
    # Starting sets the OpenMP thread count of the thread that does it, which PyTorch would inherit.
    starter = threading.Thread(target=pool._launch_threads)
    with global_compiler_lock:
        start_method = multiprocessing.get_start_method(allow_none=True)
        starter.start()
        starter.join()
        multiprocessing.set_start_method(start_method, force=True)  # Numba has just fixed it


def thread_count() -> int:
    """`numba.get_num_threads()`, less a lock that it shares with every forked process."""
    _start_pool()
    return pool._get_num_threads()


@contextmanager
def at_most(threads: int) -> Iterator[None]:
    """Lower this thread's count for a while, again without that lock."""
    before = thread_count()
    pool._set_num_threads(min(before, threads))
    try:
        yield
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
