"""Pass NumPy arrays and numbers to a kernel as Numba would pass them on a GPU."""

from collections.abc import Callable, Iterable, Iterator
from inspect import signature
from typing import Any, NamedTuple

import numpy as np

from numbaconv.cuda.runtime.numba_internals import typeof
from numbaconv.emulator.memory import Label, Order


def named_leaves(names: Iterable[str], values: tuple) -> Iterator[tuple[str, Any]]:
    for name, value in zip(names, values, strict=False):
        if isinstance(value, tuple):
            yield from named_leaves((f"{name}[{place}]" for place in range(len(value))), value)
        else:
            yield name, value


class Staged(NamedTuple):
    original: np.ndarray
    copy: np.ndarray
    flat: np.ndarray  # a view of the copy, in memory order


class KernelArguments:
    """The kernel works on dense, aligned copies, so that a fault leaves the arrays alone."""

    def __init__(self, function: Callable, given: tuple) -> None:
        names = list(signature(function).parameters)
        if len(given) != len(names):
            raise TypeError(f"{function.__name__} takes ({', '.join(names)}), got {len(given)}")
        self.values: list[Any] = []
        self.labels: dict[int, Label] = {}
        self._arrays: dict[int, Staged] = {}
        for name, value in named_leaves(names, given):
            if isinstance(value, np.ndarray):
                self._add_array(name, value)
            elif isinstance(value, int | float | complex | np.number | np.bool_):
                number = np.array(value, str(typeof(value)))[()]
                self.values += [number.real, number.imag] if np.iscomplexobj(value) else [number]
            else:
                kind = type(value).__name__
                raise TypeError(f"{name} must be a NumPy array or a number, got {kind}")
        self.types = tuple(typeof(self._on_device(value)) for value in given)

    def copy_back(self) -> None:
        for staged in self._arrays.values():
            if staged.copy.flags.writeable:
                staged.original[...] = staged.copy

    def _add_array(self, name: str, array: np.ndarray) -> None:
        if isinstance(array, np.ma.MaskedArray) or array.dtype.kind not in "biufcV":
            raise TypeError(f"{name} must be a plain array of numbers, got {array.dtype}")
        order: Order = "F" if array.flags.fnc else "C"
        if id(array) not in self._arrays:
            if any(np.shares_memory(array, other.original) for other in self._arrays.values()):
                raise ValueError(f"{name} overlaps another array: pass the same one, or a copy")
            copy = np.array(array, array.dtype.newbyteorder("="), order=order)
            copy.flags.writeable = array.flags.writeable
            self._arrays[id(array)] = Staged(array, copy, copy.ravel("K"))
        _, copy, flat = self._arrays[id(array)]
        # Numba's record of an array: two unused pointers, size, item size, data, shape, strides.
        self.values += map(np.int64, (0, 0, copy.size, copy.itemsize))
        self.labels[len(self.values)] = Label(name, copy.shape or (1,), copy.itemsize, order)
        self.values += [flat, *map(np.int64, copy.shape + copy.strides)]

    def _on_device(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(map(self._on_device, value))
        return self._arrays[id(value)].copy if isinstance(value, np.ndarray) else value
