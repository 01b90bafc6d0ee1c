"""What this machine is, and the most that it can do."""

import os
import platform
from importlib.metadata import version
from typing import Any

import numba
import numpy as np
from llvmlite.binding import get_host_cpu_name

from numbaconv.cpu import simd
from numbaconv.profiling import roofline

PACKAGES = "numba", "numpy", "torch", "onnxruntime", "opencv-python-headless"


def limits() -> dict[str, float]:
    """The profiler's roof, measured afresh."""
    single, double = (
        roofline.measure("cpu", np.dtype(dtype), numba.get_num_threads()) for dtype in "fd"
    )
    return {
        "float32_flops": single.flops_per_second,
        "float64_flops": double.flops_per_second,
        "bytes_per_second": single.bytes_per_second[-1],
    }


def description() -> dict[str, Any]:
    settings = "MALLOC_MMAP_MAX_", "MALLOC_TRIM_THRESHOLD_", "ONEDNN_MAX_CPU_ISA"
    return {
        "processor": get_host_cpu_name(),
        "vectors": simd.TARGET.name,
        "threads": numba.get_num_threads(),
        "python": platform.python_version(),
        **{package: version(package) for package in PACKAGES},
        **{name: os.environ[name] for name in settings if name in os.environ},
    }
