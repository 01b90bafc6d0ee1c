"""The runtime of a real GPU. CuPy owns its memory and streams; Numba compiles and launches."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import cupy
import numpy as np

from numbaconv.cuda import toolchain
from numbaconv.cuda.launch import Launch, for_each_array
from numbaconv.cuda.toolchain import cuda


class Gpu:
    def __init__(self, number: int) -> None:
        self.number = number
        properties = cupy.cuda.runtime.getDeviceProperties(number)
        self.name, self._multiprocessors = (
            properties["name"].decode(),
            properties["multiProcessorCount"],
        )
        self.capability = properties["major"], properties["minor"]

    def multiprocessors(self) -> int:
        return self._multiprocessors

    @contextmanager
    def active(self) -> Iterator[None]:
        """Each library keeps its own note of the current GPU. Both use its primary context."""
        with cupy.cuda.Device(self.number), cuda.gpus[self.number]:
            yield

    def empty(self, size: int, dtype: np.dtype) -> Any:
        # CuPy's pool hands a freed block only to later work on the same stream, so scratch may be
        # dropped while the kernels that use it are still queued.
        return cupy.empty(size, dtype)

    def upload(self, array: np.ndarray) -> Any:
        return cupy.asarray(array, blocking=True)

    def download(self, array: Any, destination: np.ndarray) -> None:
        array.get(out=destination)  # on the current stream, and waits for it

    def launch(self, launch: Launch, *arrays: Any) -> None:
        kernel = _loaded(launch.kernel, launch.signature(arrays), self.capability)
        # Bare addresses: given arrays, Numba would inspect them, and might synchronise.
        arguments = *for_each_array(arrays, lambda array: array.data.ptr), *launch.constants
        stream = _stream(cupy.cuda.get_current_stream().ptr)
        # This skips `kernel[blocks, threads]`, and with it the warning about small grids.
        kernel.launch(arguments, (launch.blocks, 1, 1), (launch.threads, 1, 1), stream)


_loaded = cache(toolchain.loadable)
_stream = lru_cache(maxsize=64)(toolchain.launch_stream)
