"""An array whose address will be known only when a recorded call is repeated."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple, Protocol

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import AbstractArray
from numbaconv.core.problem import Shape

FACTS = "shape", "strides", "dtype", "ndim", "size", "itemsize", "nbytes", "flags", "setflags"


class Unrecordable(Exception):
    """Something needed the values of a placeholder."""


@dataclass(eq=False)
class Allocation:
    """A dense array that a call is given, or that it makes."""

    shape: Shape
    dtype: np.dtype
    strides: Shape

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize


class View(NamedTuple):
    allocation: Allocation
    offset: int  # in bytes
    shape: Shape
    dtype: np.dtype
    strides: Shape


class Recorder(Protocol):
    def launch(self, launch: Any, memory: "Placeholder", given: tuple) -> None: ...

    def copy(self, target: "Placeholder", source: Any) -> None: ...

    def step(self, run: Callable[..., object], given: tuple, extras: tuple) -> None: ...

    def call_python(self, function: Callable[..., object], given: tuple, options: dict) -> None: ...


class Placeholder(AbstractArray, np.lib.mixins.NDArrayOperatorsMixin):
    """NumPy works out its views on a `model`: an array over pages that are never touched."""

    def __init__(
        self, recorder: Recorder, allocation: Allocation, model: np.ndarray, pages: np.ndarray
    ) -> None:
        self.recorder, self.allocation, self.model, self._pages = recorder, allocation, model, pages

    @classmethod
    def new(
        cls, recorder: Recorder, shape: Shape, strides: Shape, dtype: np.dtype
    ) -> "Placeholder":
        allocation = Allocation(shape, dtype, strides)
        pages = np.frombuffer(mmap.mmap(-1, allocation.nbytes + 1), np.uint8)
        return cls(recorder, allocation, np.ndarray(shape, dtype, pages, 0, strides), pages)

    @property
    def place(self) -> View:
        offset = self.model.ctypes.data - self._pages.ctypes.data if self.size else 0
        return View(self.allocation, offset, self.shape, self.dtype, self.strides)

    def like(self, shape: Shape, strides: Shape, dtype: np.dtype) -> "Placeholder":
        return Placeholder.new(self.recorder, shape, strides, dtype)

    def duplicate(self) -> "Placeholder":
        copy = arrays.empty_like(self, self.dtype)
        copy[...] = self
        return copy

    def with_strides(self, strides: Shape, shape: Shape | None = None) -> "Placeholder":
        model = np.ndarray(shape or self.shape, self.dtype, self._pages, self.place.offset, strides)
        return Placeholder(self.recorder, self.allocation, model, self._pages)

    def dry_run(self, step: Any, operands: list, results: list) -> None:
        if step.device.name != "cpu":
            raise Unrecordable("another device")
        self.recorder.step(step.choice.plan.run, (*operands, *results), step.extras)

    def reshape(self, *shape: Any) -> "Placeholder":
        try:
            return self._viewing(self.model.reshape(*shape, copy=False))
        except ValueError:  # as in NumPy, it takes a copy
            copy = self.like(
                self.shape, arrays.dense_steps(self.shape, False, self.itemsize), self.dtype
            )
            copy[...] = self
            return copy._viewing(copy.model.reshape(*shape))

    def __getattr__(self, name: str) -> Any:
        if name in FACTS:
            return getattr(self.model, name)
        if name in ("T", "mT"):
            return self._viewing(getattr(self.model, name))
        if name in ("ravel", "swapaxes", "transpose", "view"):
            return lambda *given: self._viewing(getattr(self.model, name)(*given))
        raise Unrecordable(name)

    def __len__(self) -> int:
        return len(self.model)

    def __getitem__(self, index: Any) -> "Placeholder":
        return self._viewing(self.model[index])

    def __setitem__(self, index: Any, source: Any) -> None:
        self.recorder.copy(self[index], source)

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        raise Unrecordable("its values")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *given: Any, **options: Any) -> Any:
        if method != "__call__" or "out" not in options:
            raise Unrecordable(ufunc.__name__)
        self.recorder.call_python(ufunc, given, options)
        return options["out"][0]

    def _viewing(self, model: Any) -> "Placeholder":
        is_view = isinstance(model, np.ndarray) and (
            not model.size or np.may_share_memory(model, self.model)
        )
        if not is_view:
            raise Unrecordable("a copy")
        return Placeholder(self.recorder, self.allocation, model, self._pages)
