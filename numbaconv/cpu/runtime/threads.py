"""Choose the threads that run a kernel, and leave the process's forks and thread counts alone."""

import ctypes
import multiprocessing
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from numba import config

from numbaconv.cpu import simd
from numbaconv.cpu.runtime import numba_internals
from numbaconv.cpu.runtime.numba_internals import compiler_lock

Result = TypeVar("Result")
PF_FORKNOEXEC = 0x40  # Linux's flag for a process that was forked and has run no new program
# What runs a kernel's parts. Any other runner is an OpenMP runtime, from `openmp_runner`.
IN_TURN, NUMBAS_POOL = 0, 1


class Team(NamedTuple):
    runner: int
    most_threads: int = sys.maxsize


def _was_forked() -> bool:
    """Whether this process came from a fork, before it imported this module."""
    with suppress(OSError):
        after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        if int(after_name[6]) & PF_FORKNOEXEC:
            return True
    is_child = multiprocessing.parent_process() is not None
    return is_child and multiprocessing.get_start_method(allow_none=True) == "fork"


_pool_in_use = threading.Lock()
_team = ContextVar("team", default=Team(NUMBAS_POOL))  # noqa: B039 (it is immutable)
_openmp_tables: list[ctypes.Array] = []
# GNU OpenMP does not survive a fork, whichever library started it in the parent.
_forked = _was_forked()


def _note_fork() -> None:
    global _forked
    _forked = True
    compiler_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiler_lock.acquire,
        after_in_parent=compiler_lock.release,
        after_in_child=_note_fork,
    )


def run(kernel: Callable[..., Result], parts: int, *arguments: object) -> Result:
    """`kernel(runner, *arguments)`, which may use several threads only if that is safe."""
    # Numba's workqueue layer aborts on concurrent use, so a second caller works alone.
    if parts == 1 or _forked or _pool_in_use.locked():
        return kernel(IN_TURN, *arguments)
    with _pool_in_use:  # unlike `acquire` and `try`, this leaves no gap for an interrupt
        return kernel(_team.get().runner, *arguments)


def on_team(team: Team, work: Callable[..., Result], *arguments: object) -> Result:
    """`work(*arguments)` in a context of its own, so that no interrupt can leave `team` behind."""
    context = copy_context()
    context.run(_team.set, team)
    return context.run(work, *arguments)


def openmp_runner(library: Path) -> int:
    """The OpenMP runtime that a shared library calls or, if it has none, Numba's pool."""
    # As for the linker, one that was preloaded comes before the library's own.
    scopes = ctypes.CDLL(None), ctypes.CDLL(str(library))
    linked = next((each for each in scopes if hasattr(each, "GOMP_parallel")), None)
    if linked is None:
        return NUMBAS_POOL
    addresses = [ctypes.cast(linked[name], ctypes.c_void_p) for name in simd.OPENMP_FUNCTIONS]
    _openmp_tables.append(table := (ctypes.c_void_p * len(addresses))(*addresses))
    return ctypes.addressof(table)


def safely_in_prange(work: Callable[[], Result]) -> Result:
    """A thread that Python did not start may be one of the pool's own, and so works alone."""
    if type(threading.current_thread()).__name__ != "_DummyThread":
        return work()
    try:
        return on_team(Team(IN_TURN), work)
    except Exception:
        traceback.print_exc()  # Numba drops what the pool's threads raise
        raise


@cache
def _start_pool() -> None:
    """OpenMP sets the thread count of the thread that starts it, which PyTorch would inherit, so a
    spare thread does that. TBB lets only the thread that started it fork, so this one must.
    """
    with compiler_lock:
        start_method = multiprocessing.get_start_method(allow_none=True)
        try:
            if not _numba_takes_tbb():
                spare = threading.Thread(target=_try_launch)
                spare.start()
                spare.join()
            numba_internals.start_pool()
        finally:
            multiprocessing.set_start_method(start_method, force=True)  # Numba has just fixed it


def _try_launch() -> None:
    with suppress(Exception):
        numba_internals.start_pool()


def _numba_takes_tbb() -> bool:
    layer = config.THREADING_LAYER.lower()
    first_choice = config.THREADING_LAYER_PRIORITY[0] if layer == "default" else layer
    return first_choice not in ("omp", "workqueue") and numba_internals.can_load_tbb()


def thread_count() -> int:
    """`numba.get_num_threads()`, or the team's limit if that is lower."""
    _start_pool()
    return min(numba_internals.get_thread_count(), _team.get().most_threads)
