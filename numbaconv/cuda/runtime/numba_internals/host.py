"""Run numba-cuda's own host code with no driver: its arrays, streams, dispatchers and ufuncs.

Only the bottom is replaced: the device, its context, the driver's functions, and a kernel's launch.
Everything has finished by the time that its call returns, whichever stream it is on.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, Protocol
from weakref import WeakKeyDictionary, ref

import numpy as np
from cuda.bindings.driver import CUdeviceptr, CUevent, CUstream
from numba.cuda import codegen, dispatcher
from numba.cuda.core import config
from numba.cuda.cudadrv import devices, driver

from numbaconv.core import arrays
from numbaconv.cuda.runtime.aliases import KernelFunction
from numbaconv.cuda.runtime.emulated import CAPABILITY, MULTIPROCESSORS
from numbaconv.cuda.runtime.numba_internals import patched
from numbaconv.emulator import allocations, program
from numbaconv.emulator.lanes import WARP

MEMORY_BYTES, DRIVER_VERSION = 80 * 2**30, 13000
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": CAPABILITY[0],
    "COMPUTE_CAPABILITY_MINOR": CAPABILITY[1],
    "MULTIPROCESSOR_COUNT": MULTIPROCESSORS,
    "WARP_SIZE": WARP,
    "MAX_THREADS_PER_BLOCK": program.MOST_THREADS,
    "MAX_THREADS_PER_MULTIPROCESSOR": 2048,
    "MAX_BLOCKS_PER_MULTIPROCESSOR": 32,
    "MAX_SHARED_MEMORY_PER_BLOCK": program.MOST_SHARED_BYTES,
    "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": 228 * 1024,
    "MAX_REGISTERS_PER_BLOCK": program.MOST_REGISTERS,
    "MAX_REGISTERS_PER_MULTIPROCESSOR": program.MOST_REGISTERS,
    "TOTAL_CONSTANT_MEMORY": 64 * 1024,
    "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": 2,
    **{f"MAX_GRID_DIM_{x}": size for x, size in zip("XYZ", program.LARGEST_GRID, strict=True)},
    **{f"MAX_BLOCK_DIM_{x}": size for x, size in zip("XYZ", program.LARGEST_BLOCK, strict=True)},
    **dict.fromkeys(["CAN_MAP_HOST_MEMORY", "MANAGED_MEMORY", "UNIFIED_ADDRESSING"], 1),
    **dict.fromkeys(["PCI_BUS_ID", "PCI_DEVICE_ID", "PCI_DOMAIN_ID", "TCC_DRIVER"], 0),
    **dict.fromkeys(["COOPERATIVE_LAUNCH", "CONCURRENT_KERNELS", "KERNEL_EXEC_TIMEOUT"], 0),
}
_handles = count(16)  # the first few numbers name the default streams


class Launcher(Protocol):
    """What the tracer does with a kernel, given the types that it was compiled for."""

    def launch(
        self, kernel: KernelFunction, signature: tuple, grid: tuple, given: tuple
    ) -> None: ...

    def attributes(self, kernel: KernelFunction, signature: tuple) -> tuple[int, ...]:
        """Its registers; its shared, local and constant bytes; the most threads in a block."""


class Capability(NamedTuple):
    major: int
    minor: int


class Device(driver.Device):
    def __init__(self) -> None:
        self.id, self.name, self.uuid = 0, "numbaconv's emulator", "GPU-emulated"
        self.compute_capability, self.primary_context = Capability(*CAPABILITY), Context(self)

    def __getattr__(self, name: str) -> int:
        if name not in ATTRIBUTES:
            raise AttributeError(f"the emulated device has no {name}")
        return ATTRIBUTES[name]

    def reset(self) -> None: ...


class Stream(driver.Stream):
    def add_callback(self, callback: Callable[..., object], arg: object = None) -> None:
        callback(self, 0, arg)


class Context(driver.Context):
    """Its objects have no finalizers, which would call the real driver once emulation is over."""

    def __init__(self, device: Device) -> None:
        self.device, self.handle, self.extras = device, 1, dict[str, object]()

    def memalloc(self, bytesize: int) -> Any:
        address, memory = allocations.allocate(bytesize)
        return driver.MemoryPointer(self, CUdeviceptr(address), bytesize, owner=memory)

    def memhostalloc(self, bytesize: int, mapped: bool = False, *_: object, **__: object) -> Any:
        memory = np.full(bytesize, 0xFF, np.uint8)
        return self.mempin(memory, memory.ctypes.data, bytesize, mapped)

    def memallocmanaged(self, bytesize: int, attach_global: bool = True) -> Any:
        return self.memhostalloc(bytesize, mapped=True)

    def mempin(self, owner: object, pointer: int, size: int, mapped: bool = False) -> Any:
        if not mapped:
            return driver.PinnedMemory(self, pointer, size, owner)
        return MappedMemory(self, pointer, size, owner)

    def get_memory_info(self) -> Any:
        return driver.MemoryInfo(MEMORY_BYTES - allocations.live_bytes(), MEMORY_BYTES)

    def create_stream(self) -> Stream:
        return Stream(CUstream(next(_handles)))

    def create_event(self, timing: bool = True) -> Any:
        return driver.Event(CUevent(next(_handles)))

    def get_max_potential_block_size(self, func: Any, *_: object, **__: object) -> tuple[int, int]:
        return MULTIPROCESSORS, func.attrs.maxthreads

    def get_active_blocks_per_multiprocessor(self, *_: object) -> NoReturn:
        _refuse("occupancy queries")

    def create_module_image(self, *_: object) -> NoReturn:
        _refuse("modules of compiled code, such as the one with which a kernel allocates arrays")

    def get_ipc_handle(self, memory: object) -> NoReturn:
        _refuse("memory that is shared between processes")

    def defer_cleanup(self) -> AbstractContextManager:
        return nullcontext()

    def reset(self) -> None: ...

    push = pop = prepare_for_use = synchronize = reset


class MappedMemory(driver.MemoryPointer, driver.mviewbuf.MemAlloc):
    """The host's bytes, which also have an address on the device."""

    def __init__(self, context: Context, pointer: int, size: int, owner: object) -> None:
        memory = _host_bytes(pointer, size)
        super().__init__(context, CUdeviceptr(allocations.place(memory)), size, (owner, memory))
        self._bufptr_, self._buflen_ = pointer, size


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"the emulator does not support {what}")


def _as_stream(stream: Any) -> Any:
    if stream and not isinstance(stream, driver.Stream):
        raise TypeError(f"the third item of a launch must be a stream or 0, got {stream!r}")
    return stream or Stream(CUstream(0))


def _host_bytes(pointer: int, size: int) -> np.ndarray:
    return arrays.at_address(int(pointer), (size,), (1,), np.dtype(np.uint8))


def _device_bytes(pointer: int, size: int) -> np.ndarray:
    return allocations.bytes_at(int(pointer or 0), size)


def _driver_state() -> dict[str, Any]:
    """The attributes of numba-cuda's one `Driver`, which holds its functions."""

    def copier(target: Callable, source: Callable) -> Callable[..., None]:
        return lambda to, start, size, *_: np.copyto(target(to, size), source(start, size))

    def memset(pointer: int, byte: int, size: int, *_: object) -> None:
        _device_bytes(pointer, size).fill(byte & 0xFF)

    transfers = {
        "cuMemcpyHtoD": copier(_device_bytes, _host_bytes),
        "cuMemcpyDtoH": copier(_host_bytes, _device_bytes),
        "cuMemcpyDtoD": copier(_device_bytes, _device_bytes),
        "cuMemsetD8": memset,
    }
    nothing_to_do = "cuEventQuery cuEventRecord cuEventSynchronize cuProfilerStart cuProfilerStop "
    nothing_to_do += "cuStreamSynchronize cuStreamWaitEvent"
    return {
        **{name + suffix: run for name, run in transfers.items() for suffix in ("", "Async")},
        **dict.fromkeys(nothing_to_do.split(), lambda *_: None),
        "cuEventElapsedTime": lambda *_: math.nan,  # any number could pass for a GPU's
        "cuDeviceGetCount": lambda: 1,
        "cuDriverGetVersion": lambda: DRIVER_VERSION,
        "_cuda_python_wrap_fn": lambda name: lambda *_: _refuse(f"the driver's {name}"),
        "devices": {0: _device()},
        "is_initialized": True,
        "initialization_error": None,
        "pid": None,
    }


_device = cache(Device)  # one for all time, so that an array can be used in a later block
_kernels: WeakKeyDictionary[Any, tuple[Any, tuple]] = WeakKeyDictionary()  # by their libraries


@contextmanager
def without_driver(launcher: Launcher) -> Iterator[None]:
    gpus = [devices._DeviceContextManager(_device())]
    runtime = SimpleNamespace(
        ensure_context=nullcontext,
        get_or_create_context=lambda number: gpus[int(number or 0)].get_primary_context(),
        reset=lambda: None,
    )
    patches: list[tuple[object, dict[str, Any]]] = [
        (driver.driver, {"__dict__": _driver_state()}),
        (driver, {"_to_core_stream": _as_stream}),
        (devices, {"_runtime": runtime}),
        (devices._DeviceList, {"lst": gpus, "current": gpus[0]}),
        (config, {"CUDA_LOW_OCCUPANCY_WARNINGS": 0}),  # grids here are small on purpose
        *_launching(launcher),
    ]
    with ExitStack() as stack:
        for owner, replacements in patches:
            stack.enter_context(patched(owner, **replacements))
        yield


def _launching(launcher: Launcher) -> list[tuple[object, dict[str, Any]]]:
    """A dispatcher still compiles each kernel as for a GPU, but never loads it."""
    dispatchers = dispatcher.CUDADispatcher
    add_overload, configure = dispatchers.add_overload, dispatchers.configure

    def add_and_note(function: Any, compiled: Any, signature: tuple) -> None:
        add_overload(function, compiled, signature)
        _kernels[compiled.library] = ref(function), signature

    def configure_afresh(function: Any, *grid: Any, **options: Any) -> Any:
        """Its cache would hand an emulated stream to a later launch on a GPU."""
        for signature, compiled in function.overloads.items():
            _kernels[compiled.library] = ref(function), signature
        return getattr(configure, "__wrapped__", configure)(function, *grid, **options)

    def launch(compiled: Any, given: tuple, blocks: tuple, threads: tuple, *rest: Any) -> None:
        function, signature = _kernels[compiled.library]
        launcher.launch(function(), signature, (blocks, threads, rest[1]), given)

    def loaded(library: Any) -> Any:
        function, signature = _kernels[library]
        return SimpleNamespace(attrs=driver.FuncAttr(*launcher.attributes(function(), signature)))

    return [
        (dispatchers, {"add_overload": add_and_note, "configure": configure_afresh}),
        (dispatcher._Kernel, {"bind": lambda _: None, "launch": launch}),
        (codegen.CUDACodeLibrary, {"get_cufunc": loaded}),
    ]
