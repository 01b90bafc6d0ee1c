"""Run one launch on the emulator, a user's or the library's, and make its trace."""

from collections.abc import Iterable, Iterator
from inspect import signature
from math import inf, prod
from typing import Any

import numpy as np

from numbaconv.cuda.runtime import compiler, emulated
from numbaconv.cuda.runtime.aliases import KernelFunction
from numbaconv.cuda.runtime.launch import GpuLaunch, flatten
from numbaconv.emulator import EmulatorError, Program
from numbaconv.emulator.counts import Counts
from numbaconv.emulator.kernel import Location
from numbaconv.emulator.memory import Label
from numbaconv.emulator.program import MOST_REGISTERS, MOST_THREADS
from numbaconv.emulator.wave import Observer
from numbaconv.tracing.arguments import KernelArguments
from numbaconv.tracing.builds import Builds, builds_of
from numbaconv.tracing.recording import Launch
from numbaconv.tracing.report import Trace

Causes = dict[Location, dict[str, str]]


def trace_users(
    kernel: KernelFunction, kinds: tuple, grid: tuple, given: tuple, room: float = inf
) -> Trace:
    """`grid` is the blocks, the threads and the dynamic bytes. `room` is for keeping the arrays."""
    builds, arguments = builds_of(kernel, kinds), KernelArguments(kernel, kinds, given)
    for address in builds.addresses:
        arguments.reach(address, Label("a global array"))
    launch = Launch.of(grid, arguments.values, {}, arguments.memory)
    _check_registers(builds, prod(launch.threads))
    if builds.checked is not None:
        _look_for_faults(builds.checked, launch.on_copies())
    causes = None if arguments.holds_float64 else builds.float64_causes
    trace = _trace(
        builds.name, builds.plain, builds.resources, launch, causes, launch.nbytes <= room
    )
    arguments.copy_back()
    return trace


def trace_librarys(launch: GpuLaunch, arrays: tuple) -> Trace:
    program = emulated.program(launch.kernel, launch.signature(arrays))
    fields = [*_named_fields(signature(launch.kernel.py_func).parameters, arrays)]
    labels = {
        place: Label(name, array.shape, array.itemsize)
        for place, (name, array) in enumerate(fields)
        if isinstance(array, np.ndarray)
    }
    own = Launch.of(
        (launch.blocks, launch.threads, 0), [*flatten(arrays + launch.constants)], labels, {}
    )
    holds_float64 = any(fields[place][1].dtype == np.float64 for place in labels)
    resources = compiler.resources((program.text,), emulated.CAPABILITY, None)
    return _trace(
        launch.kernel.py_func.__name__, program, resources, own, None if holds_float64 else {}, True
    )


def _trace(
    name: str,
    program: Program,
    resources: tuple[int, int, int],
    launch: Launch,
    causes: Causes | None,  # `None` if float64 is meant
    keeps_arrays: bool,
) -> Trace:
    before = launch.on_copies() if keeps_arrays else launch._replace(memory={})
    notes = launch.run(program, counts := Counts())
    lines = dict(sorted(counts.lines.items()))
    wide = [line for line, tally in lines.items() if tally.float64_operations and line.number]
    stray = [] if causes is None else wide
    notes = [*_float64_notes(stray, causes or {}), *notes]
    return Trace(name, lines, *resources, stray, notes, program, before, keeps_arrays)


def _float64_notes(stray: list[Location], causes: Causes) -> Iterator[str]:
    if not stray:
        return
    numbers = ", ".join(str(line.number) for line in stray)
    yield f"float64 crept in, on line{'s' * (len(stray) > 1)} {numbers}"
    for line, own in causes.items():
        for name, kind in own.items():
            what = (
                "a float64" if kind == "float64" else f"an {kind}, which makes a float32 a float64"
            )
            yield f"line {line.number}: {name} is {what}; write float32({name})"


def _check_registers(builds: Builds, threads: int) -> None:
    if builds.most_threads < threads <= (builds.plain.kernel.most_threads or MOST_THREADS):
        raise EmulatorError(
            f"cannot launch {threads:,} threads of {builds.resources[0]} registers: a block has "
            f"{MOST_REGISTERS:,}, so {builds.name} can have at most {builds.most_threads} threads"
        )


class _Silent(Observer):
    def __init__(self) -> None:
        self.output: list[str] = []

    def printed(self, text: str) -> None:
        self.output.append(text)


def _look_for_faults(checked: Program, launch: Launch) -> None:
    try:
        launch.run(checked, silent := _Silent())
    except EmulatorError:
        print(*silent.output, sep="", end="")  # there will be no other run to print it
        raise


def _named_fields(names: Iterable[str], values: tuple) -> Iterator[tuple[str, Any]]:
    """The members of records, by their fields' names. A tensor's data has the tensor's name."""
    for name, value in zip(names, values, strict=False):
        if isinstance(value, tuple):
            fields = getattr(value, "_fields", [f"{name}[{place}]" for place in range(len(value))])
            yield from _named_fields((name if each == "data" else each for each in fields), value)
        else:
            yield name, value
