"""Fake arrays, which have a shape but no data. Sent through a model, they show what it would do.

The model's own code runs, but its kernels and NumPy calls only add to the counts in a ledger.
Python frees a fake array exactly when it would free the real one, so the ledger also knows
the memory in use.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, partialmethod
from math import prod
from types import SimpleNamespace
from typing import Any, NoReturn

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from numbaconv.core import arrays
from numbaconv.core.arrays import Array
from numbaconv.core.nested import map_nested, members_of
from numbaconv.core.window import Window
from numbaconv.functional.call import Step
from numbaconv.profiling.ledger import Allocation, Ledger
from numbaconv.profiling.receptive_fields import Fields, ReceptiveField, after_step, join_fields


class FakeArray(arrays.AbstractArray, NDArrayOperatorsMixin):
    flags = SimpleNamespace(aligned=True, writeable=True)

    def __init__(self, outline: np.ndarray, dtype: np.dtype, memory: Allocation) -> None:
        """`outline` has the shape and strides. Its items have no bytes, so it cannot be misread."""
        self.outline, self.dtype = outline, dtype
        self.memory: Allocation = memory
        self.shape, self.strides = outline.shape, outline.strides
        self.ndim, self.size, self.itemsize = outline.ndim, prod(self.shape), dtype.itemsize
        self.nbytes = self.size * self.itemsize
        self.fields: Fields = ()

    @classmethod
    def new(cls, ledger: Ledger, shape: tuple, strides: tuple, dtype: np.dtype) -> "FakeArray":
        outline = as_strided(np.empty((), "V0"), shape, strides)
        return cls(outline, dtype, Allocation(ledger, prod(shape) * dtype.itemsize))

    def like(self, shape: tuple, strides: tuple, dtype: np.dtype) -> "FakeArray":
        return FakeArray.new(self.memory.ledger, shape, strides, dtype)

    def duplicate(self) -> "FakeArray":
        copy = arrays.empty_like(self, self.dtype)
        copy.fields = self.fields
        return copy

    def with_strides(self, strides: tuple) -> "FakeArray":
        return self._view(as_strided(self.outline, self.shape, strides), self.fields)

    def dry_run(self, step: Step, operands: Sequence[Array], results: Sequence[Array]) -> None:
        self.memory.ledger.add_step(step, [*operands, *results])
        seen = after_step(step.task, [*map(_fields_of, operands)], results[0].shape)
        for result in results:
            result.fields = seen

    def __len__(self) -> int:
        return len(self.outline)

    def __getitem__(self, index: Any) -> "FakeArray":
        entries = list(index) if isinstance(index, tuple) else [index]
        if not all(isinstance(each, int | slice | None) or each is ... for each in entries):
            return self._unfollowed("indexing by an array", operator.getitem, self, index)
        if ... not in entries:
            entries.append(...)
        outline, place = self.outline[tuple(entries)], entries.index(...)
        named = sum(each is not None for each in entries) - 1
        entries[place : place + 1] = [slice(None)] * (self.ndim - named)
        if not self.fields:
            return self._view(outline, self.fields)
        cuts, lengths = entries[-len(self.fields) :], self.shape[-len(self.fields) :]
        if not all(isinstance(cut, slice) for cut in cuts):
            return self._view(outline, None)
        ranges = [range(length)[cut] for cut, length in zip(cuts, lengths, strict=True)]
        windows = [Window(stride=each.step, before=-each.start) for each in ranges]
        seen = tuple(map(ReceptiveField.through, self.fields, windows, lengths))
        return self._view(outline, seen)

    def __setitem__(self, index: Any, value: Any) -> None:
        part = self[index]
        if isinstance(value, FakeArray) and value.memory is not self.memory:
            self.memory.ledger.add_operation(0, [part, value])
            self.fields = join_fields([self.fields, _fields_as(value, self.shape)], self.shape)

    def reshape(self, *sizes: Any) -> "FakeArray":
        shape = np.broadcast_to(0, self.shape).reshape(*sizes).shape
        try:
            outline = self.outline.reshape(shape, copy=False)
        except ValueError:
            return arrays.as_dense(self, arrays.Format(self.dtype)).reshape(shape)  # type: ignore
        return self._view(outline, _fields_as(self, shape))

    def transpose(self, *axes: Any) -> "FakeArray":
        return self._view(self.outline.transpose(*axes), self.fields and None)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> "FakeArray":
        return self._compute(0, np.dtype(dtype), [self]) if copy or dtype != self.dtype else self

    def copy(self) -> "FakeArray":
        return self.astype(self.dtype)

    def clip(self, *limits: Any, **options: Any) -> Array:
        return np.clip(self, *limits, **options)

    def _reduce(
        self, name: str, axis: Any = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> "FakeArray":
        axes = normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)
        kept = (1 if number in axes else size for number, size in enumerate(self.shape))
        shape = tuple(size for number, size in enumerate(kept) if keepdims or number not in axes)
        dtype = np.dtype(dtype or getattr(np.zeros(1, self.dtype), name)().dtype)
        result: Array = arrays.empty_beside(self, shape, arrays.Format(dtype))
        result.fields = _fields_as(self, shape)
        self.memory.ledger.add_operation(self.size, [self, result])
        return result

    sum = partialmethod(_reduce, "sum")
    mean = partialmethod(_reduce, "mean")
    max = partialmethod(_reduce, "max")
    min = partialmethod(_reduce, "min")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Array:
        if method != "__call__" or ufunc.signature or ufunc.nout > 1:
            name = f"numpy.{ufunc.__name__}" + (f".{method}" if method != "__call__" else "")
            return self._unfollowed(name, getattr(ufunc, method), *inputs, **options)
        (out,) = options.pop("out", [None])
        return self._compute(1, ufunc(*map(_sample, inputs), **options).dtype, inputs, out)

    def __array_function__(self, function: Callable, types: Any, args: Any, kwargs: Any) -> Any:
        name = function.__name__
        if name in ("shape", "ndim", "size"):
            return function(self.outline, *args[1:])
        if name in ("reshape", "transpose", "sum", "mean", "max", "min"):
            return getattr(self, name)(*args[1:], **kwargs)
        if name in ("empty_like", "zeros_like", "ones_like"):
            return arrays.empty_like(self, function(_sample(self), *args[1:], **kwargs).dtype)
        if name not in ("where", "clip"):
            return self._unfollowed(f"numpy.{name}", function, *args, **kwargs)
        comparisons = 2 if name == "clip" else 0
        out = kwargs.pop("out", None)
        samples = {key: _sample(value) for key, value in kwargs.items()}
        dtype = function(*map(_sample, args), **samples).dtype
        return self._compute(comparisons, dtype, [*args, *kwargs.values()], out)

    @property
    def T(self) -> "FakeArray":
        return self.transpose()

    def __getattr__(self, name: str) -> Callable[..., Array]:
        method = getattr(np.ndarray, name, None)
        if name.startswith("_") or not callable(method):
            raise AttributeError(f"the profiler counts without data, and its arrays have no {name}")
        return partial(self._unfollowed, f"numpy.ndarray.{name}", method, self)

    def _unfollowed(self, name: str, function: Callable, /, *args: Any, **kwargs: Any) -> Array:
        """Run NumPy on zeros, to learn the results' shapes. Its work is listed, not counted."""

        def fake(result: np.ndarray) -> FakeArray:
            array: Array = arrays.empty_beside(self, result.shape, arrays.format_of(result))
            array.fields = None
            return array

        given = args, [*kwargs.items()]
        zeros, options = map_nested(FakeArray, lambda each: np.zeros(each.shape, each.dtype), given)
        with np.errstate(all="ignore"):
            results = map_nested(np.ndarray | np.generic, fake, function(*zeros, **dict(options)))
        self.memory.ledger.add_operation(0, [*members_of(FakeArray, (given, results))])
        self.memory.ledger.work.uncounted.add(name)
        return results

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("a conversion to a plain array")

    def __bool__(self) -> NoReturn:
        _refuse("a branch on an array's values")

    def _compute(self, flops: int, dtype: np.dtype, inputs: Sequence, out: Array = None) -> Array:
        """An elementwise operation."""
        shape = np.broadcast_shapes(*map(np.shape, inputs))
        if out is None:
            form = arrays.Format(dtype, arrays.format_of(self).channels_last)  # type: ignore
            out = arrays.empty_beside(self, shape, form)
        elif not isinstance(out, FakeArray):
            _refuse("writing to an array that is neither a parameter nor a buffer")
        if not out.memory.is_resident:  # adding to a gradient is the optimizer's book-keeping
            self.memory.ledger.add_operation(flops * out.size, [*inputs, out])
        out.fields = join_fields([_fields_as(each, shape) for each in inputs], shape)
        return out

    def _view(self, outline: np.ndarray, seen: Fields) -> "FakeArray":
        view = FakeArray(outline, self.dtype, self.memory)
        view.fields = seen
        return view


def _fields_of(array: Array) -> Fields:
    return array.fields if isinstance(array, FakeArray) else ()


def _fields_as(array: Array, shape: tuple[int, ...]) -> Fields:
    """An array's fields in a new shape. They survive only if the spatial axes do."""
    seen = _fields_of(array)
    return None if seen and array.shape[-len(seen) :] != shape[-len(seen) :] else seen


def _sample(value: Array) -> Array:
    """Something small that promotes as `value` does."""
    return np.ones(1, value.dtype) if isinstance(value, FakeArray | np.ndarray) else value


def _refuse(what: str) -> NoReturn:
    raise TypeError(f"the profiler counts without data, and cannot follow {what}")
