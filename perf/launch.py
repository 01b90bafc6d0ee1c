"""The host's time for a warm call on a GPU, where CuPy and the driver do nothing. It needs no GPU.

This is numbaconv's own share of a launch. A real driver and a real memory pool add theirs.
"""

import sys
import timeit
from contextlib import nullcontext
from functools import partial
from math import prod
from types import ModuleType, SimpleNamespace

import numpy as np
from common.report import table
from cuda.bindings import driver

import numbaconv as nc
from numbaconv.core.arrays import dense_steps

MEMORY, STREAM = SimpleNamespace(ptr=2**40), SimpleNamespace(ptr=0, synchronize=lambda: None)
GPU = nullcontext()
GPU.id = 0


class Array:
    """As much of a CuPy array as a call looks at."""

    data, device = MEMORY, GPU

    def __init__(self, shape, dtype, memory=None, strides=None):
        self.shape, self.dtype, self.strides = shape, dtype, strides

    size = property(lambda self: prod(self.shape))
    ndim = property(lambda self: len(self.shape))
    itemsize = property(lambda self: self.dtype.itemsize)


def pretend() -> None:
    cupy = sys.modules["cupy"] = ModuleType("cupy")
    properties = {"name": b"no GPU", "multiProcessorCount": 132, "major": 9, "minor": 0}
    cupy.ndarray, cupy.empty = Array, lambda size, dtype: Array((size,), dtype)
    cupy.cuda = SimpleNamespace(
        Device=lambda number: GPU,
        alloc=lambda size: MEMORY,
        get_current_stream=lambda: STREAM,
        runtime=SimpleNamespace(getDeviceCount=lambda: 1, getDeviceProperties=lambda _: properties),
    )
    success = driver.CUresult.CUDA_SUCCESS, None
    names = "Init DeviceGet DevicePrimaryCtxRetain CtxSetCurrent ModuleLoadData ModuleGetFunction"
    for name in [*names.split(), "LaunchKernel"]:
        setattr(driver, f"cu{name}", lambda *_: success)


def array(*shape: int) -> Array:
    return Array(shape, np.dtype(np.float32), None, dense_steps(shape, True, 4))


def main() -> None:
    pretend()
    x, weight, bias = array(32, 64, 56, 56), array(64, 64, 3, 3), array(64)
    calls = {
        "conv2d": partial(nc.conv2d, x, weight, bias, padding=1),
        "max_pool2d": partial(nc.max_pool2d, x, 3, 2, 1),
        "avg_pool2d": partial(nc.avg_pool2d, x, 2),
        "conv2d_backward, all three gradients": partial(
            nc.conv2d_backward, x, x, weight, padding=1
        ),
        "avg_pool2d_backward": partial(nc.avg_pool2d_backward, array(32, 64, 28, 28), x, 2),
    }
    rows = []
    for name, call in calls.items():
        call()
        rows.append([name, f"{min(timeit.repeat(call, number=500, repeat=20)) / 500 * 1e6:.1f}"])
    print(table(["Call", "Microseconds"], rows))


if __name__ == "__main__":
    main()
