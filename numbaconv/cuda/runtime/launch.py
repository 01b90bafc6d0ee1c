"""A launch, and what a plan needs from the place where it runs: a GPU, or the emulator.

Kernels take bare pointers and numbers, usually gathered in named tuples. So Numba never inspects
an array or waits for a stream, and a negative index is a fault, not a count from the end.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Protocol

import numpy as np

from numbaconv.core.task import Plan
from numbaconv.core.window import ceil_div
from numbaconv.cuda.runtime import compiler
from numbaconv.cuda.runtime.aliases import DeviceArray, KernelFunction
from numbaconv.cuda.runtime.compiler import THREADS


@dataclass(frozen=True)
class NullPointer:
    """Passed for an optional array that is missing. One compiled kernel then serves both cases."""

    dtype: np.dtype


@dataclass(frozen=True)
class GpuLaunch:
    """A kernel with its grid and its last arguments, which are fixed when the plan is made."""

    kernel: KernelFunction
    blocks: int
    threads: int
    constants: tuple
    _signatures: dict[tuple, tuple] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def for_each(cls, count: int, kernel: KernelFunction, *constants: object) -> "GpuLaunch":
        """A thread for each of `count` items. The kernel gets `count` as its first constant."""
        return cls(kernel, ceil_div(count, THREADS), THREADS, (count, *constants))

    def signature(self, arrays: tuple) -> tuple:
        dtypes = map_arrays(attrgetter("dtype"), arrays)
        if dtypes not in self._signatures:
            self._signatures[dtypes] = compiler.signature(dtypes, self.constants)
        return self._signatures[dtypes]


class Runtime(Protocol):
    """Its arrays start on 16 bytes, and can be sliced."""

    capability: tuple[int, int]

    def multiprocessors(self) -> int: ...

    def active(self) -> AbstractContextManager: ...

    def empty(self, size: int, dtype: np.dtype) -> DeviceArray: ...

    def upload(self, array: np.ndarray) -> DeviceArray: ...

    def download(self, array: DeviceArray, destination: np.ndarray) -> None: ...

    def synchronize(self) -> None:
        """Wait for the launches so far."""

    def runner(self, plan: Plan) -> Callable[..., object]:
        """`plan.run` on this runtime, for arrays that are on it. It needs `active()`."""

    def launch(self, launch: GpuLaunch, *arrays: object) -> None:
        """`arrays` are the kernel's first arguments: arrays, or records that hold some."""


def map_arrays(function: Callable[[DeviceArray], object], value: Any) -> Any:
    """The same nested records, with `function` of each array. Numbers, formulas and `None` stay."""
    if isinstance(value, tuple):
        return _like(value, [map_arrays(function, each) for each in value])
    stays = isinstance(value, int | np.generic | None) or callable(value)
    return value if stays else function(value)


def flatten(arguments: tuple) -> Iterator[np.generic | DeviceArray]:
    """In PTX, every member of a tuple is a parameter of its own."""
    for value in arguments:
        if isinstance(value, tuple):
            yield from flatten(value)
        elif isinstance(value, NullPointer):
            yield np.int64(0)
        else:
            yield np.int64(value) if isinstance(value, int) else value


def as_int32(value: Any) -> Any:
    """Nested records of integers as a tuned kernel takes them. A GPU's registers have 32 bits."""
    return _like(value, [*map(as_int32, value)]) if isinstance(value, tuple) else np.int32(value)


def _like(record: tuple, members: list) -> tuple:
    return tuple.__new__(type(record), members)
