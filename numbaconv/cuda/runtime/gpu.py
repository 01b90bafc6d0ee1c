"""The runtime of a real GPU. CuPy owns its memory and streams; the driver launches kernels."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from weakref import WeakKeyDictionary

import cupy
import numpy as np

from numbaconv.core import arrays
from numbaconv.core.task import Extras, Plan
from numbaconv.cuda.runtime import driver
from numbaconv.cuda.runtime.aliases import DeviceArray
from numbaconv.cuda.runtime.driver import Address, PackedLaunch
from numbaconv.cuda.runtime.launch import GpuLaunch, flatten, map_arrays
from numbaconv.cuda.runtime.replay import Placeholder, Recording, record


class Gpu:
    def __init__(self, number: int) -> None:
        self.number = number
        properties = cupy.cuda.runtime.getDeviceProperties(number)
        self.name = properties["name"].decode()
        self._multiprocessors = properties["multiProcessorCount"]
        self.capability = properties["major"], properties["minor"]

    def multiprocessors(self) -> int:
        return self._multiprocessors

    def active(self) -> AbstractContextManager:
        return cupy.cuda.Device(self.number)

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
        self._pack(launch, arrays)([], driver.stream_of(cupy.cuda.get_current_stream().ptr))

    def runner(self, plan: Plan) -> Callable[..., None]:
        """It replays a recording of the plan, where it can. This GPU must be CuPy's current one."""
        own_recordings: dict[tuple, Recording] = {}

        def run(*given: DeviceArray, extras: Extras) -> None:
            addend, gate = extras.epilogue.addend, extras.epilogue.gate
            recordings, key = own_recordings, map_arrays(type, extras.epilogue)
            if extras.weight_cache is not None:
                # These have the addresses of the cached weights, and go with them or with the plan.
                by_plan: WeakKeyDictionary = extras.cached("recordings", WeakKeyDictionary)
                recordings = by_plan.setdefault(run, {})
            recording = recordings.get(key) or record(plan, given, extras, self._pack)
            if recording is None:
                flat_extras = extras._replace(epilogue=map_arrays(arrays.flat, extras.epilogue))
                plan.run(self, *map(arrays.flat, given), extras=flat_extras)
                return
            recordings[key] = recording
            scratch = [*map(cupy.cuda.alloc, recording.scratch_bytes)]
            addresses = [each.data.ptr for each in (*given, addend, gate) if each is not None]
            addresses += [memory.ptr for memory in scratch]
            stream = driver.stream_of(cupy.cuda.get_current_stream().ptr)
            driver.make_current(self.number)
            for launch in recording.launches:
                launch(addresses, stream)

        return run

    def _pack(self, launch: GpuLaunch, arrays: tuple) -> PackedLaunch:
        driver.make_current(self.number)
        arguments = [*map(_as_argument, flatten(arrays + launch.constants))]
        return PackedLaunch(
            launch, launch.signature(arrays), arguments, self.number, self.capability
        )


def _as_argument(value: np.generic | Placeholder | DeviceArray) -> np.generic | Address:
    if isinstance(value, np.generic):
        return value
    return value.address if isinstance(value, Placeholder) else np.uint64(value.data.ptr)
