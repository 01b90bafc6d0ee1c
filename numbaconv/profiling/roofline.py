"""The most that a device can do: multiply-adds a second, and bytes a second."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from numbaconv import dispatch
from numbaconv.core import arrays
from numbaconv.core.arrays import Array, Format
from numbaconv.core.formulas import Formula, arithmetic
from numbaconv.nn.kernels import Kernels
from numbaconv.profiling import timing

COPIED_BYTES = [2**power for power in range(20, 29, 2)]  # read plus written: 1 MiB to 256 MiB
ELEMENTS_PER_WORKER = 2**17


class Roof(NamedTuple):
    flops_per_second: float
    bytes_per_second: tuple[float, ...]  # for each of COPIED_BYTES; small copies stay in cache

    def bandwidth(self, moved_bytes: int) -> float:
        """The best that was seen at about this size, or at any larger."""
        smaller = sum(size <= moved_bytes for size in COPIED_BYTES)
        return max(self.bytes_per_second[max(smaller - 1, 0) :])

    def least_seconds(self, flops: int, moved_bytes: int) -> float:
        return max(flops / self.flops_per_second, moved_bytes / self.bandwidth(moved_bytes))


def roof_of(device: str, dtype: np.dtype) -> Roof:
    return _measure_once(device, arrays.sum_dtype(dtype), dispatch.find_device(device).workers())


def measure(device: str, dtype: np.dtype, workers: int) -> Roof:
    elements = ELEMENTS_PER_WORKER * workers
    busy_seconds = _seconds(device, dtype, arithmetic.keep_busy, elements)
    rates = (
        size / _seconds(device, dtype, arithmetic.identity, size // 2 // dtype.itemsize)
        for size in COPIED_BYTES
    )
    return Roof(elements * arithmetic.BUSY_FLOPS / busy_seconds, tuple(rates))


_measure_once = lru_cache(maxsize=16)(measure)


def _seconds(device: str, dtype: np.dtype, formula: Formula, elements: int) -> float:
    kernels, times = Kernels(device), []
    source: Array = arrays.empty((elements,), Format(dtype))
    source[:] = 0.25
    source = kernels.move(source)
    target = arrays.empty_like(source, dtype)

    def run() -> None:
        start = timing.now(source)
        kernels.apply(formula, [source], out=[target])
        times.append(timing.now(source) - start)

    timing.repeat(run, 0.03)
    return min(times)
