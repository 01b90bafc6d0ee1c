"""What a plan needs from the place where it runs: a GPU, or the emulator."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Protocol

import numpy as np

from numbaconv.core.window import ceil_div
from numbaconv.cuda import toolchain

THREADS = toolchain.MOST_THREADS


@dataclass(frozen=True)
class Launch:
    """A kernel with its grid and its constant arguments. Its arrays come first, at run time."""

    kernel: Any
    blocks: int
    threads: int
    constants: tuple
    _signatures: dict[tuple, tuple] = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def for_each(cls, count: int, kernel: Any, *constants: Any) -> "Launch":
        """A thread for each of `count` items. The kernel gets `count` as its first constant."""
        return cls(kernel, ceil_div(count, THREADS), THREADS, (count, *constants))

    def signature(self, arrays: tuple) -> tuple:
        dtypes = for_each_array(arrays, attrgetter("dtype"))
        if dtypes not in self._signatures:
            self._signatures[dtypes] = toolchain.signature(dtypes, self.constants)
        return self._signatures[dtypes]


class Runtime(Protocol):
    """Arrays on a runtime are flat, start on 16 bytes, and can be sliced."""

    capability: tuple[int, int]

    def multiprocessors(self) -> int: ...

    def active(self) -> AbstractContextManager: ...

    def empty(self, size: int, dtype: np.dtype) -> Any: ...

    def upload(self, array: np.ndarray) -> Any: ...

    def download(self, array: Any, destination: np.ndarray) -> None: ...

    def launch(self, launch: Launch, *arrays: Any) -> None: ...


def for_each_array(arrays: tuple, function: Callable[[Any], Any]) -> tuple:
    """`function` of each array, in tuples nested as the arrays' are."""
    return tuple(
        for_each_array(each, function) if isinstance(each, tuple) else function(each)
        for each in arrays
    )


def as_int32(value: Any) -> Any:
    """Nested tuples of integers as a tuned kernel takes them. A GPU's registers have 32 bits."""
    if not isinstance(value, tuple):
        return np.int32(value)
    parts = map(as_int32, value)
    return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)


def named(name: str) -> Callable[[Any], Any]:
    """Tell apart the kernels that one factory makes, in the cache and in a profiler."""

    def rename(function: Any) -> Any:
        function.__name__ = function.__qualname__ = name
        return function

    return rename
