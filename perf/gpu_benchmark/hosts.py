"""Where the GPU benchmark runs: on hardware, or as a dry run on the emulator."""

from collections.abc import Callable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from common.cases import Conv, Network, Pool
from graphs import captured

BATCH_FACTOR = 16
SLEEP_CYCLES = 10**6  # about half a millisecond: longer than the host takes for a call
Case = Conv | Pool | Network


class Times(NamedTuple):
    gpu: float
    host: float


class Hardware:
    device = peer_device = "cuda"
    largest_image, capture = 1024, staticmethod(captured)

    def __init__(self) -> None:
        import cupy

        self.random, self.to_host = cupy.random.default_rng(0), cupy.asnumpy
        self.to_device = cupy.asarray
        self.pool = cupy.get_default_memory_pool()

    def release(self) -> None:
        self.pool.free_all_blocks()
        torch.cuda.empty_cache()

    def resize(self, case: Case) -> Case:
        if isinstance(case, Network):
            return case._replace(batch=case.batch * BATCH_FACTOR)
        factor = 1 if case.network == "small" else BATCH_FACTOR
        return case._replace(x_shape=(case.x_shape[0] * factor, *case.x_shape[1:]))

    def seconds(self, run: Callable[[], object], waits_for_host: bool = False) -> Times:
        """The GPU sleeps while the host queues the call, so that each one's time is its own.

        With `waits_for_host` it does not, and its time is what a user would wait. Both libraries
        are on the default stream.
        """
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if not waits_for_host:
            torch.cuda._sleep(SLEEP_CYCLES)
        start.record()
        before = perf_counter()
        run()
        on_host = perf_counter() - before
        stop.record()
        stop.synchronize()
        return Times(start.elapsed_time(stop) / 1e3, on_host)

    def description(self) -> dict[str, Any]:
        return {"processor": torch.cuda.get_device_name(), "cudnn": torch.backends.cudnn.version()}


class DryRun:
    """The same steps on the emulator, with tiny shapes. Nothing is timed."""

    device, random, to_host = "emulator", np.random.default_rng(0), np.asarray
    peer_device, largest_image, to_device = "cpu", 8, np.asarray

    def capture(self, function: Callable[[], object]) -> Callable[[], object]:
        return function

    def release(self) -> None:
        pass

    def resize(self, case: Case) -> Case:
        if isinstance(case, Network):
            return case._replace(name="simple_cnn", batch=2)
        lengths = [min(size, 8) for size in case.x_shape[2:]]
        width = 8 if case.dtype in ("float32", "float64") and case.precision == "full" else 16
        case = case._replace(x_shape=(3, min(case.x_shape[1], width), *lengths))
        if isinstance(case, Pool):
            return case
        return case._replace(
            out_channels=width, groups=min(case.groups, 8), kernel=min(case.kernel, 3)
        )

    def seconds(self, run: Callable[[], object], waits_for_host: bool = False) -> Times:
        run()
        return Times(1.0, 1.0)

    def description(self) -> dict[str, Any]:
        return {"processor": "a dry run: every time is a placeholder"}


Host = Hardware | DryRun
