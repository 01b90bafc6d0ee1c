"""`nc.emulate`: every launch of ordinary host code goes to the tracer."""

from collections.abc import Iterator
from contextlib import contextmanager

from numbaconv.cuda.runtime.aliases import KernelFunction
from numbaconv.cuda.runtime.numba_internals.host import without_driver
from numbaconv.tracing.builds import builds_of
from numbaconv.tracing.launches import trace_users
from numbaconv.tracing.report import Trace

MOST_KEPT_BYTES = 2**28  # of the arrays as they were before each launch, which pictures need


class TracingLauncher:
    def __init__(self) -> None:
        self.traces: list[Trace] = []
        self._room = MOST_KEPT_BYTES

    def launch(self, kernel: KernelFunction, signature: tuple, grid: tuple, given: tuple) -> None:
        self.traces.append(trace := trace_users(kernel, signature, grid, given, self._room))
        self._room -= trace._launch.nbytes

    def attributes(self, kernel: KernelFunction, signature: tuple) -> tuple[int, ...]:
        builds = builds_of(kernel, signature)
        compiled, (registers, _, local_bytes) = builds.plain.kernel, builds.resources
        constant_bytes = sum(
            each.size or 0 for each in compiled.variables if each.space == "constant"
        )
        return registers, compiled.shared_bytes, local_bytes, constant_bytes, builds.most_threads


@contextmanager
def emulating() -> Iterator[list[Trace]]:
    with without_driver(launcher := TracingLauncher()):
        yield launcher.traces
