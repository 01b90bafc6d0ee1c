"""A pytest plugin that runs the GPU's runtime with no GPU: `pytest -p tests.pretend_gpu`.

Kernels are really compiled and assembled, and their arguments packed. Only the driver and CuPy are
pretended, as far as numbaconv uses them, and the launch itself goes to the emulator.
"""

import ctypes
import sys
from bisect import bisect_right
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
from cuda.bindings import driver

from numbaconv.core import arrays
from numbaconv.cuda.runtime import compiler
from numbaconv.emulator import Program

state = SimpleNamespace(
    cupy_gpu=0, context=None, stream=0, launches=[], allocations={}, transfers=0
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


def ok(*results):
    return driver.CUresult.CUDA_SUCCESS, *results


def set_context(context):
    state.context = context
    return ok()


def assemble(text, capability, assemble=compiler.machine_code):
    """The real assembler runs. The emulator needs the PTX, so that is noted beside its cubin."""
    cubin = assemble(text, capability)
    sources[cubin] = text
    return cubin


def get_function(module, name):
    context, cubin = module
    assert cubin.startswith(b"\x7fELF")
    assert name + b"\0" in cubin
    return ok((context, Program(sources[cubin])))


def launch(function, *geometry_and_arguments):
    """Read the arguments as the driver does: by pointers, and by the kernel's own parameters."""
    *sizes, shared_bytes, stream, first_pointer, extra = geometry_and_arguments
    context, program = function
    assert context == state.context == state.cupy_gpu
    assert (shared_bytes, extra) == (0, 0)
    state.launches.append((context, int(stream)))
    widths = [bits // 8 for _, bits in program.kernel.parameters]
    pointers = (ctypes.c_void_p * len(widths)).from_address(first_pointer)
    values = [
        np.frombuffer(ctypes.string_at(pointer, width), f"u{width}")[0]
        for pointer, width in zip(pointers, widths, strict=True)
    ]
    starts = sorted(state.allocations)
    addresses = {int(value) for value in values if allocation_of(int(value), starts) is not None}
    memory = {address: memory_at(address, addresses, starts) for address in addresses}
    program.run(sizes[:3], sizes[3:], [memory.get(int(value), value) for value in values])
    return ok()


def allocation_of(address, starts):
    start = starts[bisect_right(starts, address) - 1]
    return start if start <= address < start + len(state.allocations[start]) else None


def memory_at(address, addresses, starts):
    """Up to the end of its allocation, or to the next argument that lies in it."""
    start = allocation_of(address, starts)
    length = min((other - address for other in addresses if other > address), default=None)
    return state.allocations[start][address - start : -1][:length]


sources = {}
properties = {"name": b"a pretended GPU", "multiProcessorCount": 4, "major": 9, "minor": 0}
cupy = sys.modules["cupy"] = ModuleType("cupy")
cupy.ndarray, cupy.empty, cupy.asarray, cupy.pretended = Array, empty, asarray, state
cupy.arange = lambda count, dtype: filled(np.arange(count, dtype=dtype))
cupy.cuda = SimpleNamespace(
    Device=Device,
    alloc=lambda size: empty(size, np.uint8).data,
    Stream=Stream,
    get_current_stream=lambda: SimpleNamespace(ptr=state.stream, synchronize=lambda: None),
    using_allocator=lambda allocator: Device(state.cupy_gpu),
    runtime=SimpleNamespace(
        getDeviceCount=lambda: 2,
        getDevice=lambda: state.cupy_gpu,
        getDeviceProperties=lambda number: properties,
    ),
)

compiler.machine_code = assemble
vars(driver).update(
    cuInit=lambda flags: ok(),
    cuDeviceGet=ok,
    cuDevicePrimaryCtxRetain=ok,  # a context is its GPU's number
    cuCtxSetCurrent=set_context,
    cuModuleLoadData=lambda cubin: ok((state.context, cubin)),
    cuModuleGetFunction=get_function,
    cuLaunchKernel=launch,
)
