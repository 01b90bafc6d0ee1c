"""A pytest plugin that rehearses the GPU runtime with no GPU: `pytest -p tests.pretend_gpu`.

numba-cuda really compiles, links, caches and packs the arguments. Only the driver and CuPy are
pretended, as far as numbaconv uses them, and the launch itself goes to the emulator.
"""

import sys
from contextlib import contextmanager
from functools import cache, partial
from types import ModuleType, SimpleNamespace

import numpy as np

from numbaconv.core import arrays
from numbaconv.cuda.runtime import numba_internals
from numbaconv.emulator import Program

state = SimpleNamespace(
    cupy_gpu=0, numba_gpu=None, stream=0, launches=[], allocations={}, transfers=0
)


class Device:
    def __init__(self, number):
        self.id, self.previous = number, []

    def __enter__(self):
        self.previous.append(state.cupy_gpu)
        state.cupy_gpu = self.id

    def __exit__(self, *_):
        state.cupy_gpu = self.previous.pop()


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr = id(self)

    def __enter__(self):
        state.stream = self.ptr
        return self

    def __exit__(self, *_):
        state.stream = 0


class Array(np.lib.mixins.NDArrayOperatorsMixin):
    """Like CuPy's, it is no NumPy array, and refuses to become one unasked."""

    __cuda_array_interface__ = None

    def __init__(self, shape, dtype, memptr, strides):
        base = state.allocations[memptr.start]
        self._wrap(np.ndarray(shape, dtype, base, memptr.ptr - memptr.start, strides), memptr)

    def _wrap(self, values, memptr):
        self._values, self.device = values, Device(memptr.gpu)
        self.data = SimpleNamespace(**vars(memptr) | {"ptr": values.ctypes.data})
        for name in ("shape", "strides", "dtype", "size", "ndim", "itemsize", "nbytes"):
            setattr(self, name, getattr(values, name))
        return self

    def __getitem__(self, index):
        return object.__new__(Array)._wrap(self._values[index], self.data)

    def __setitem__(self, index, value):
        assert self.device.id == state.cupy_gpu
        self._values[index] = (
            value._values if isinstance(value, Array) else np.asarray(value).item()
        )

    def __len__(self):
        return len(self._values)

    def __float__(self):
        return float(self.get())

    def __deepcopy__(self, memo):
        with self.device:
            return self.copy()

    def __getattr__(self, name):
        if name not in ("astype", "copy", "max", "mean", "reshape", "sum"):
            raise AttributeError(name)
        return partial(self._compute, getattr(np.ndarray, name), self)

    def __array_ufunc__(self, ufunc, method, *inputs, out=None, **options):
        result = self._compute(ufunc, *inputs, **options)
        if out:
            out[0][...] = result
        return out[0] if out else result

    def __array_function__(self, function, types, args, options):
        assert function is np.where
        return self._compute(function, *args, **options)

    def _compute(self, function, *args, **options):
        assert self.device.id == state.cupy_gpu
        assert not any(isinstance(each, np.ndarray) for each in args), "a host array"
        plain = [each._values if isinstance(each, Array) else each for each in args]
        result = np.asarray(function(*plain, **options))
        if np.may_share_memory(result, self._values):
            return object.__new__(Array)._wrap(result, self.data)
        return filled(result)

    def get(self, out=None):
        state.transfers += 1
        out = np.empty(self.shape, self.dtype) if out is None else out
        assert (out.shape, out.dtype) == (self.shape, self.dtype)
        out[...] = self._values
        return out

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")


def empty(shape, dtype):
    memory = arrays.empty(
        (int(np.prod(shape)) * np.dtype(dtype).itemsize + 1,), arrays.Format(np.dtype("u1"))
    )
    memory[:] = 0xFF
    start = memory.ctypes.data
    state.allocations[start] = memory
    return Array(shape, dtype, SimpleNamespace(start=start, ptr=start, gpu=state.cupy_gpu), None)


def asarray(values, blocking=False):
    state.transfers += 1
    return filled(values)


def filled(values):
    array = empty(values.shape, values.dtype)
    array._values[...] = values
    return array


class Gpus:
    @contextmanager
    def __getitem__(self, number):
        state.numba_gpu = number
        yield
        state.numba_gpu = None


def get_cufunc(library):
    assert library.get_cubin()  # by NVIDIA's real linker
    return SimpleNamespace(kernel=library.get_asm_str(), module=SimpleNamespace(initialized=True))


def launch(stream, config, ptx, *arguments):
    assert state.numba_gpu == state.cupy_gpu
    state.launches.append((state.numba_gpu, stream))
    pointed_at = cache(partial(memory_at, [each for each in arguments if type(each) is int]))
    # Numba passes an address as a Python integer, and a number as one of ctypes.
    values = [
        pointed_at(each) if type(each) is int else np.dtype(type(each)).type(each.value)
        for each in arguments
    ]
    program(ptx).run(config["grid"], config["block"], values)


def memory_at(addresses, address):
    """Up to the end of its allocation, or to the next argument that lies in it."""
    if address == 0:
        return np.int64(0)
    start = next(
        s for s, memory in reversed(state.allocations.items()) if s <= address < s + len(memory)
    )
    length = min((other - address for other in addresses if other > address), default=None)
    return state.allocations[start][address - start : -1][:length]


program = cache(Program)
properties = {"name": b"a pretended GPU", "multiProcessorCount": 4, "major": 9, "minor": 0}
cupy = sys.modules["cupy"] = ModuleType("cupy")
cupy.ndarray, cupy.empty, cupy.asarray, cupy.pretended = Array, empty, asarray, state
cupy.arange = lambda count, dtype: filled(np.arange(count, dtype=dtype))
cupy.cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    get_current_stream=lambda: SimpleNamespace(ptr=state.stream, synchronize=lambda: None),
    using_allocator=lambda allocator: Device(state.cupy_gpu),
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 2,
        getDevice=lambda: state.cupy_gpu,
        getDeviceProperties=lambda number: properties,
    ),
)

gpu = SimpleNamespace(compute_capability=(9, 0))
codegen = sys.modules["numba.cuda.codegen"]
codegen.CUDACodeLibrary.get_cufunc = get_cufunc
codegen.devices = SimpleNamespace(get_context=lambda: SimpleNamespace(device=gpu))
vars(numba_internals.dispatcher).update(
    get_current_device=lambda: gpu, launch=launch, LaunchConfig=dict
)
numba_internals.cuda.gpus, numba_internals.launch_stream = Gpus(), int
