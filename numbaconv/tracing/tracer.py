"""What `nc.trace` returns: a kernel, or one of the library's functions, ready to be launched."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from operator import index
from typing import Any

from numbaconv.core.window import ceil_div
from numbaconv.cuda.runtime import emulated, numba_internals
from numbaconv.tracing.arguments import signature_for
from numbaconv.tracing.builds import builds_of
from numbaconv.tracing.launches import trace_librarys, trace_users
from numbaconv.tracing.report import Trace

LAUNCH = "[blocks, threads] or [blocks, threads, stream, bytes of dynamic shared memory]"


class Tracer:
    def __init__(self, kernel: Any) -> None:
        self._kernel, self._is_kernel = kernel, numba_internals.is_kernel(kernel)
        if not self._is_kernel and not _takes_device(kernel):
            raise TypeError(
                "trace needs a kernel, which is a function under @cuda.jit without device=True, "
                f"or one of the library's functions such as nc.conv2d; got {kernel!r}"
            )

    def __getitem__(self, configuration: tuple) -> Callable[..., Trace]:
        if not self._is_kernel:
            raise TypeError("the library's functions choose their own grids: call one without []")
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise TypeError(f"a launch takes {LAUNCH}, got {configuration!r}")
        blocks, threads, _, dynamic_bytes, *_ = *configuration, 0, 0
        if index(dynamic_bytes) < 0:
            raise ValueError(f"shared memory cannot have {dynamic_bytes} bytes")
        grid = _sizes("blocks", blocks), _sizes("threads", threads), dynamic_bytes
        return partial(self._launch, grid)

    def forall(
        self, tasks: int, tpb: int = 0, stream: object = 0, sharedmem: int = 0
    ) -> Callable[..., Trace]:
        """A thread for each task. As in Numba, blocks are by default as large as they can be."""

        def launch(*given: Any) -> Trace:
            threads = (
                tpb or builds_of(self._kernel, signature_for(self._kernel, given)).most_threads
            )
            return self[ceil_div(tasks, threads), threads, stream, sharedmem](*given)

        return launch

    def __call__(self, *arguments: Any, **options: Any) -> list[Trace]:
        if self._is_kernel:
            raise TypeError("a kernel needs a grid: trace(kernel)[blocks, threads](...)")
        traces: list[Trace] = []
        token = emulated.launcher.set(lambda *given: traces.append(trace_librarys(*given)))
        try:
            self._kernel(*arguments, **options, device="emulator")
        finally:
            emulated.launcher.reset(token)
        return traces

    def _launch(self, grid: tuple, *given: Any) -> Trace:
        return trace_users(self._kernel, signature_for(self._kernel, given), grid, given)


def _takes_device(function: Any) -> bool:
    is_ours = getattr(function, "__module__", "").startswith("numbaconv.functional")
    return is_ours and "device" in signature(function).parameters


def _sizes(name: str, given: Any) -> tuple[int, ...]:
    sizes = given if isinstance(given, tuple | list) else [given]
    if not 1 <= len(sizes) <= 3 or not all(hasattr(size, "__index__") for size in sizes):
        raise TypeError(f"{name} must be one, two or three integers, got {given!r}")
    return tuple(map(index, sizes))
