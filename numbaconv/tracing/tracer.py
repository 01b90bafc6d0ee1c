"""Compile a kernel for the arguments that it is given, and launch it on the emulator."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from inspect import signature
from operator import index
from typing import Any

import numpy as np

from numbaconv.cuda.runtime import compiler, emulated, numba_internals
from numbaconv.cuda.runtime.emulated import CAPABILITY
from numbaconv.cuda.runtime.launch import GpuLaunch, flatten
from numbaconv.emulator import Program
from numbaconv.emulator.memory import Label
from numbaconv.tracing.arguments import KernelArguments
from numbaconv.tracing.recording import Recording
from numbaconv.tracing.report import Trace

LAUNCH = "[blocks, threads] or [blocks, threads, stream, bytes of dynamic shared memory]"


class Tracer:
    def __init__(self, kernel: Any) -> None:
        self._kernel, self._is_kernel = kernel, numba_internals.is_kernel(kernel)
        self._programs: dict[tuple, Program] = {}
        if not self._is_kernel and not _takes_device(kernel):
            raise TypeError(
                "trace needs a kernel, which is a function under @cuda.jit without device=True, "
                f"or one of the library's functions such as nc.conv2d; got {kernel!r}"
            )

    def __getitem__(self, configuration: tuple) -> Callable[..., Trace]:
        if not self._is_kernel:
            raise TypeError("the library's functions choose their own grids: call one without []")
        if not isinstance(configuration, tuple) or not 2 <= len(configuration) <= 4:
            raise TypeError(f"a launch takes {LAUNCH}, got {configuration!r}")
        blocks, threads, _, dynamic_bytes, *_ = *configuration, 0, 0
        if index(dynamic_bytes) < 0:
            raise ValueError(f"shared memory cannot have {dynamic_bytes} bytes")
        return partial(
            self._launch, _sizes("blocks", blocks), _sizes("threads", threads), dynamic_bytes
        )

    def __call__(self, *arguments: Any, **options: Any) -> list[Trace]:
        if self._is_kernel:
            raise TypeError("a kernel needs a grid: trace(kernel)[blocks, threads](...)")
        traces: list[Trace] = []
        token = emulated.launcher.set(lambda *given: traces.append(trace_launch(*given)))
        try:
            self._kernel(*arguments, **options, device="emulator")
        finally:
            emulated.launcher.reset(token)
        return traces

    def _launch(self, blocks: tuple, threads: tuple, dynamic_bytes: int, *given: Any) -> Trace:
        arguments = KernelArguments(self._kernel.py_func, given)
        if arguments.types not in self._programs:
            text = compiler.compile_ptx(self._kernel, arguments.types, CAPABILITY)
            self._programs[arguments.types] = Program(text)
        program = self._programs[arguments.types]
        recording = Recording(
            program, blocks, threads, dynamic_bytes, arguments.values, arguments.labels
        )
        trace = _trace(self._kernel, recording)
        arguments.copy_back()
        return trace


def trace_launch(launch: GpuLaunch, arrays: tuple) -> Trace:
    """Run one of the library's own launches."""
    program = emulated.program(launch.kernel, launch.signature(arrays))
    names = signature(launch.kernel.py_func).parameters
    labels = {
        place: Label(name, array.shape, array.itemsize)
        for place, (name, array) in enumerate(_named_fields(names, arrays))
        if isinstance(array, np.ndarray)
    }
    values = [*flatten(arrays + launch.constants)]
    recording = Recording(program, (launch.blocks,), (launch.threads,), 0, values, labels)
    return _trace(launch.kernel, recording)


def _named_fields(names: Iterable[str], values: tuple) -> Iterator[tuple[str, Any]]:
    """The members of records, by their fields' names. A tensor's data has the tensor's name."""
    for name, value in zip(names, values, strict=False):
        if isinstance(value, tuple):
            fields = getattr(value, "_fields", [f"{name}[{place}]" for place in range(len(value))])
            yield from _named_fields((name if each == "data" else each for each in fields), value)
        else:
            yield name, value


def _trace(kernel: Any, recording: Recording) -> Trace:
    lines = dict(sorted(recording.run().lines.items()))
    most_registers = numba_internals.jit_option(kernel, "max_registers")
    resources = compiler.resources(recording.program.text, CAPABILITY, most_registers)
    return Trace(kernel.py_func.__name__, lines, *resources, recording)


def _takes_device(function: Any) -> bool:
    is_ours = getattr(function, "__module__", "").startswith("numbaconv.functional")
    return is_ours and "device" in signature(function).parameters


def _sizes(name: str, given: Any) -> tuple[int, ...]:
    sizes = given if isinstance(given, tuple | list) else [given]
    if not 1 <= len(sizes) <= 3 or not all(hasattr(size, "__index__") for size in sizes):
        raise TypeError(f"{name} must be one, two or three integers, got {given!r}")
    return tuple(map(index, sizes))
