"""Run a plan's Python once, on placeholders, and from then on repeat just its launches.

A plan's `run` passes through several wrappers, builds records and slices arrays: tens of
microseconds, for kernels that may take five. What it launches depends only on its task and on which
extras it is given. So a `Recorder` notes the launches, with each pointer as an `Address`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from numbaconv.core.debugging import may_record
from numbaconv.core.task import Extras, Plan
from numbaconv.cuda.runtime.aliases import DeviceArray
from numbaconv.cuda.runtime.driver import Address, PackedLaunch
from numbaconv.cuda.runtime.launch import GpuLaunch, map_arrays


@dataclass(frozen=True)
class Placeholder:
    """Part of a flat array whose address will be known later."""

    address: Address
    size: int
    dtype: np.dtype

    def __getitem__(self, part: slice) -> "Placeholder":
        elements = range(self.size)[part]
        offset = self.address.offset + elements.start * self.dtype.itemsize
        return replace(self, address=self.address._replace(offset=offset), size=len(elements))


class Recorder:
    """A runtime that runs nothing. Its arrays are numbered: the call's own first, then scratch."""

    def __init__(self) -> None:
        self.launches: list[tuple[GpuLaunch, tuple]] = []
        self.array_bytes: list[int] = []

    def empty(self, size: int, dtype: np.dtype) -> Placeholder:
        self.array_bytes.append(size * dtype.itemsize)
        return Placeholder(Address(len(self.array_bytes) - 1, 0), size, dtype)

    def synchronize(self) -> None:
        """Only packing into a weight cache waits, and such a recording is thrown away."""

    def launch(self, launch: GpuLaunch, *arrays: object) -> None:
        self.launches.append((launch, arrays))


@dataclass(frozen=True)
class Recording:
    launches: list[PackedLaunch]
    scratch_bytes: list[int]  # of each array


def record(
    plan: Plan,
    given: Sequence[DeviceArray],
    extras: Extras,
    pack: Callable[[GpuLaunch, tuple], PackedLaunch],
) -> Recording | None:
    """The arrays are numbered in this order: those `given`, the addend, the gate, the scratch.

    `None` if the call must really be run: to fill its weight cache, or because it frees scratch on
    the way, and holding it all at once would take more memory than the plan states.
    """
    if not may_record():
        return None
    recorder, cached = Recorder(), extras.weight_cache

    def placeholder(array: DeviceArray) -> Placeholder:
        return recorder.empty(array.size, array.dtype)

    arrays, epilogue = [*map(placeholder, given)], map_arrays(placeholder, extras.epilogue)
    count, cache = len(recorder.array_bytes), None if cached is None else dict(cached)
    known = len(cache or ())
    plan.run(recorder, *arrays, extras=Extras(epilogue, weight_cache=cache))
    scratch_bytes = recorder.array_bytes[count:]
    if len(cache or ()) > known or sum(scratch_bytes) > plan.workspace_bytes:
        return None
    return Recording([pack(*each) for each in recorder.launches], scratch_bytes)
