"""The runtime of a real GPU. CuPy owns its memory and streams; Numba compiles and launches."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache

import cupy
import numpy as np

from numbaconv.cuda.runtime import compiler, numba_internals
from numbaconv.cuda.runtime.aliases import DeviceArray
from numbaconv.cuda.runtime.compiler import cuda
from numbaconv.cuda.runtime.launch import GpuLaunch, NullPointer, map_arrays


class Gpu:
    def __init__(self, number: int) -> None:
        self.number = number
        properties = cupy.cuda.runtime.getDeviceProperties(number)
        self.name = properties["name"].decode()
        self._multiprocessors = properties["multiProcessorCount"]
        self.capability = properties["major"], properties["minor"]

    def multiprocessors(self) -> int:
        return self._multiprocessors

    @contextmanager
    def active(self) -> Iterator[None]:
        """Each library keeps its own note of the current GPU. Both use its primary context."""
        with cupy.cuda.Device(self.number), cuda.gpus[self.number]:
            yield

    def empty(self, size: int, dtype: np.dtype) -> DeviceArray:
        # CuPy's pool hands a freed block only to later work on the same stream, so scratch may be
        # dropped while the kernels that use it are still queued.
        return cupy.empty(size, dtype)

    def upload(self, array: np.ndarray) -> DeviceArray:
        return cupy.asarray(array, blocking=True)

    def download(self, array: DeviceArray, destination: np.ndarray) -> None:
        array.get(out=destination)  # on the current stream, and waits for it

    def synchronize(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def launch(self, launch: GpuLaunch, *arrays: object) -> None:
        kernel = _loaded(launch.kernel, launch.signature(arrays), self.capability)
        arguments = *map_arrays(_address, arrays), *launch.constants
        stream = _stream(cupy.cuda.get_current_stream().ptr)
        numba_internals.launch(kernel, arguments, launch.blocks, launch.threads, stream)


def _address(array: DeviceArray) -> int:
    return 0 if isinstance(array, NullPointer) else array.data.ptr


_loaded = cache(compiler.loaded)
_stream = lru_cache(maxsize=64)(numba_internals.launch_stream)
