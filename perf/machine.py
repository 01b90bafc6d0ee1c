"""What this machine is, and the most that it can do."""

import os
import platform
from importlib.metadata import version
from typing import Any

import numba
import numpy as np
from llvmlite.binding import get_host_cpu_name
from timing import best_times

from numbaconv import arrays
from numbaconv.cpu import simd
from numbaconv.cpu.gemm.product import multiply


@numba.njit(parallel=True)
def repeat_product(repeats, a, a_rows, depth, b, c, c_rows):
    for thread in numba.prange(len(c)):
        for _ in range(repeats):
            multiply(simd.MAX_VECTORS, a, a_rows, depth, b, c[thread], c_rows, b)


@numba.njit(parallel=True)
def scale(source, target):
    for index in numba.prange(len(source)):
        target[index] = 2 * source[index]


def noise(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    array = arrays.empty(shape, arrays.Format(np.dtype(dtype)))
    array[...] = np.random.default_rng(0).random(shape, dtype)
    return array


def peak_flops(dtype: str) -> float:
    """The register tile on every thread, with all its data in the first-level cache."""
    width = simd.MAX_VECTORS * simd.lanes(np.dtype(dtype).itemsize)
    rows, steps, repeats, threads = np.arange(24), np.arange(96), 2000, numba.get_num_threads()
    a, b, c = (noise(shape, dtype) for shape in [(120,), (96 * width,), (threads, 24 * width)])
    (time,) = best_times(lambda: repeat_product(repeats, a, rows, steps, b, c, rows * width))
    return 2 * c.size * len(steps) * repeats / time


def bandwidth() -> float:
    """Bytes read plus bytes written per second, on arrays far larger than the caches."""
    source, target = np.ones((2, 2**26), np.float32)
    (time,) = best_times(lambda: scale(source, target))
    return 2 * source.nbytes / time


def limits() -> dict[str, float]:
    return {
        "float32_flops": peak_flops("float32"),
        "float64_flops": peak_flops("float64"),
        "bytes_per_second": bandwidth(),
    }


def description() -> dict[str, Any]:
    settings = "MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_", "ONEDNN_MAX_CPU_ISA"
    return {
        "processor": get_host_cpu_name(),
        "vectors": simd.TARGET.name,
        "threads": numba.get_num_threads(),
        "python": platform.python_version(),
        **{package: version(package) for package in ("numba", "numpy", "torch")},
        **{name: os.environ[name] for name in settings if name in os.environ},
    }
