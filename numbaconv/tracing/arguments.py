"""Pass arrays, records and numbers to a kernel as Numba would pass them on a GPU."""

from inspect import signature
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from numbaconv.cuda.runtime import numba_internals
from numbaconv.cuda.runtime.aliases import KernelFunction, NumbaType
from numbaconv.cuda.runtime.compiler import cuda, types
from numbaconv.emulator import allocations
from numbaconv.emulator.memory import Label, Order


class Staged(NamedTuple):
    """A copy of the host's array in device memory, with the same strides."""

    original: np.ndarray
    copy: np.ndarray
    address: int
    is_copied_back: bool


def signature_for(kernel: KernelFunction, given: tuple) -> tuple[NumbaType, ...]:
    names = [*signature(kernel.py_func).parameters]
    if len(given) != len(names):
        raise TypeError(f"{kernel.py_func.__name__} takes ({', '.join(names)}), got {len(given)}")
    return tuple(map(_type_of, names, given))


def _type_of(name: str, value: Any) -> NumbaType:
    if isinstance(value, tuple):
        members = [_type_of(f"{name}[{place}]", each) for place, each in enumerate(value)]
        return types.BaseTuple.from_types(members, type(value))
    if isinstance(value, np.ndarray):
        if isinstance(value, np.ma.MaskedArray) or value.dtype.kind in "OSU":
            raise TypeError(f"{name} must be a plain array of numbers, got {value.dtype}")
        value = np.asarray(value).view(value.dtype.newbyteorder("="))
    elif isinstance(value, list | dict | set | str | None):
        raise TypeError(f"{name} must be a NumPy array or a number, got {type(value).__name__}")
    return numba_internals.typeof(value)


class KernelArguments:
    """The kernel works on copies of the host's arrays, so that a fault leaves them alone."""

    def __init__(self, kernel: KernelFunction, kinds: tuple, given: tuple) -> None:
        self.values: list[Any] = []  # of the PTX parameters
        self.memory: dict[int, tuple[Label, np.ndarray]] = {}
        self.holds_float64 = False
        self._staged: dict[int, Staged] = {}
        self._extensions = numba_internals.jit_option(kernel, "extensions") or ()
        self._after: list[Any] = []  # what extensions want done after the launch
        names = [*signature(kernel.py_func).parameters]
        for number, (kind, value) in enumerate(zip(kinds, given, strict=False)):
            self._add(names[min(number, len(names) - 1)], kind, value)

    def copy_back(self) -> None:
        for staged in self._staged.values():
            if staged.is_copied_back:
                staged.original[...] = staged.copy
        for finish in self._after:
            finish()

    def reach(self, address: int, label: Label) -> None:
        """Let the kernel use the allocation at this address. A view is labelled as its base."""
        if (found := allocations.find(address)) is None:
            return
        start, memory = found
        if np.prod(label.shape, dtype=np.int64) * label.itemsize == len(memory):
            if start not in self.memory or self.memory[start][0].name.endswith(".base"):
                self.memory[start] = label, memory
        else:
            shape = (len(memory) // label.itemsize,)
            self.memory.setdefault(
                start, (Label(f"{label.name}.base", shape, label.itemsize), memory)
            )

    def _add(self, name: str, kind: NumbaType, value: Any) -> None:
        for extension in reversed(self._extensions):
            kind, value = extension.prepare_args(kind, value, stream=0, retr=self._after)
        if isinstance(kind, types.Array | types.Record):
            self._add_array(name, kind, value)
        elif isinstance(kind, types.BaseTuple):
            fields = getattr(value, "_fields", None)
            for place, (own_kind, own) in enumerate(zip(kind, value, strict=True)):
                self._add(
                    f"{name}.{fields[place]}" if fields else f"{name}[{place}]", own_kind, own
                )
        elif isinstance(kind, types.EnumMember):
            self._add(name, kind.dtype, value.value)
        elif isinstance(kind, types.CPointer):
            self.values.append(np.uint64(value))
            self.reach(int(value), Label(name, (1,), getattr(kind.dtype, "bitwidth", 8) // 8))
            self.holds_float64 |= kind.dtype == types.float64
        elif isinstance(kind, types.NPDatetime | types.NPTimedelta):
            self.values.append(value.view(np.int64))
        elif isinstance(kind, types.Number | types.Boolean):
            if np.iscomplexobj(value) and not isinstance(kind, types.Complex):
                raise TypeError(f"{name} must be {kind}, got the complex number {value}")
            number = np.asarray(value).astype(str(kind))[()]
            self.values += [number.real, number.imag] if np.iscomplexobj(number) else [number]
        else:
            raise TypeError(f"{name} must be a NumPy array or a number, got {type(value).__name__}")

    def _add_array(self, name: str, kind: NumbaType, value: Any) -> None:
        is_input = isinstance(value, cuda.In)
        value = value.value if isinstance(value, cuda.In | cuda.Out) else value
        if hasattr(value, "__cuda_array_interface__"):
            array = value if hasattr(value, "gpu_data") else cuda.as_cuda_array(value)
            address = array.__cuda_array_interface__["data"][0]
        else:
            _, array, address, _ = self._stage(name, np.asarray(value), id(value), is_input)
        shape, strides, itemsize = array.shape, array.strides, array.dtype.itemsize
        dense = np.lib.stride_tricks.as_strided(np.empty(0, f"V{itemsize}"), shape, strides)
        is_dense = dense.flags.c_contiguous or dense.flags.f_contiguous
        if isinstance(kind, types.Array) and not _fits(kind, array.dtype, dense):
            raise TypeError(
                f"{name} is not what the kernel's signature says, {kind}: it is {array.dtype} with "
                f"the shape {shape} and the strides {strides}. A GPU would misread it."
            )
        order: Order = "C" if dense.flags.c_contiguous else "F"
        self.reach(address, Label(name, (shape or (1,)) if is_dense else (0,), itemsize, order))
        self.holds_float64 |= _holds_float64(array.dtype)
        if isinstance(kind, types.Record):
            self.values.append(np.uint64(address))
        else:  # two unused pointers, the size, the item size, the data, the shape and the strides
            self.values += map(np.int64, (0, 0, array.size, itemsize, address, *shape, *strides))

    def _stage(self, name: str, array: np.ndarray, key: int, is_input: bool) -> Staged:
        """An array that is passed twice is one array, to the checks as well."""
        if key not in self._staged:
            if any(np.shares_memory(array, other.original) for other in self._staged.values()):
                raise ValueError(f"{name} overlaps another array: pass the same one, or a copy")
            low, high = byte_bounds(array) if array.size else [array.ctypes.data] * 2
            start, memory = allocations.allocate(high - low)
            offset, dtype = array.ctypes.data - low, array.dtype.newbyteorder("=")
            copy = np.ndarray(
                array.shape, dtype, memory, offset, array.strides if array.size else None
            )
            copy[...] = array
            memory.flags.writeable = is_writable = array.flags.writeable
            self._staged[key] = Staged(array, copy, start + offset, is_writable and not is_input)
        return self._staged[key]


def _fits(kind: NumbaType, dtype: np.dtype, layout: np.ndarray) -> bool:
    """Numba does not check an array against a kernel's only signature."""
    if kind.ndim != layout.ndim or (kind.layout != "A" and not layout.flags[kind.layout]):
        return False
    if not isinstance(kind.dtype, types.Integer | types.Float | types.Complex):
        return True
    same_bits = "iub" if isinstance(kind.dtype, types.Integer) else "fcV"
    return dtype.kind in same_bits and 8 * dtype.itemsize == kind.dtype.bitwidth


def _holds_float64(dtype: np.dtype) -> bool:
    if dtype.names:
        return any(_holds_float64(dtype[name]) for name in dtype.names)
    return dtype.base in (np.float64, np.complex128)
