"""Launch a kernel, and steer its threads through branches and barriers."""

import linecache
from collections import Counter
from collections.abc import Sequence
from math import prod
from pathlib import PurePath
from typing import Any

import numpy as np

from numbaconv.emulator import ptx
from numbaconv.emulator.arithmetic import PREDICATE
from numbaconv.emulator.decode import Action, decode, reader
from numbaconv.emulator.errors import EmulatorError, Fault
from numbaconv.emulator.memory import Global, Shared
from numbaconv.emulator.ptx import Instruction, Location
from numbaconv.emulator.wave import Dimensions, Wave, global_address, lanes_per_block

Array = np.ndarray
Paths = dict[int, Array]  # where some lanes are, and which

# Enough lanes to hide the interpreter's overhead, and few enough to keep registers in cache.
WAVE_LANES = 2**13
# A wave that executes more instructions than this is taken never to end.
MOST_INSTRUCTIONS = 20_000_000

# What every GPU from sm_75 on allows.
LARGEST_GRID, LARGEST_BLOCK = (2**31 - 1, 65535, 65535), (1024, 1024, 64)
MOST_THREADS, MOST_SHARED_BYTES = 1024, 48 * 1024

EXITS = "ret", "exit"
BARRIERS = "bar.sync", "barrier.sync", "barrier.sync.aligned"


class Program:
    """A kernel's PTX, ready to run."""

    def __init__(self, text: str) -> None:
        self.kernel = ptx.parse(text)
        self._actions: list[Action | None] = [None] * len(self.kernel.instructions)

    def run(
        self,
        grid: int | Sequence[int],
        block: int | Sequence[int],
        arguments: Sequence[Any],
        conflicts: Counter[Location] | None = None,
    ) -> None:
        """There is an argument for each PTX parameter; a flat array stands for a pointer to it.

        If `conflicts` is given, the extra passes of shared memory are added to it, by source line.
        """
        blocks, threads = _three(grid), _three(block)
        self._check_launch(blocks, threads)
        values, arrays = self._bind(arguments)
        together = max(WAVE_LANES // lanes_per_block(threads), 1)
        with np.errstate(all="ignore"):
            for start in range(0, prod(blocks), together):
                numbers = range(start, min(start + together, prod(blocks)))
                wave = Wave(self.kernel, blocks, threads, numbers, values, arrays)
                wave.conflicts = conflicts
                self._run_wave(wave)

    def _bind(self, arguments: Sequence) -> tuple[dict[str, Array], list[Global]]:
        parameters = self.kernel.parameters
        values: dict[str, Array] = {}
        arrays: list[tuple[Global, Array]] = []
        if len(arguments) != len(parameters):
            raise EmulatorError(
                f"the kernel has {len(parameters)} parameters, got {len(arguments)}"
            )
        for (name, bits), value in zip(parameters, arguments, strict=True):
            if isinstance(value, np.ndarray):
                # An array that is passed twice is one array, to the checks as well.
                known = next((each for each, array in arrays if array is value), None)
                if known is None:
                    known = Global(
                        f"argument {len(values)}", global_address(len(arrays), value), value
                    )
                    arrays.append((known, value))
                value = known.address
            values[name] = np.array([value]).view(np.uint8)
            if values[name].nbytes * 8 != bits:
                raise EmulatorError(
                    f"argument {len(values) - 1} must have {bits} bits, got {value!r}"
                )
        return values, [region for region, _ in arrays]

    def _check_launch(self, grid: Dimensions, block: Dimensions) -> None:
        shared = sum(each.size for each in self.kernel.variables if each.space == "shared")
        for what, sizes, limits in (
            ("the grid", grid, LARGEST_GRID),
            ("the block", block, LARGEST_BLOCK),
            (
                "the number of threads in a block",
                [prod(block)],
                [self.kernel.most_threads or MOST_THREADS],
            ),
            ("the number of bytes of shared memory", [shared or 1], [MOST_SHARED_BYTES]),
        ):
            if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=True)):
                given, allowed = ("x".join(map(str, each)) for each in (sizes, limits))
                raise EmulatorError(
                    f"cannot launch {grid} blocks of {block} threads: {what} is {given}, but must "
                    f"be from 1 to {allowed}{_traceback(self.kernel.instructions[-1])}"
                )

    def _run_wave(self, wave: Wave) -> None:
        """The lanes that are furthest behind go first, so that paths join up again."""
        instructions, actions, labels = self.kernel.instructions, self._actions, self.kernel.labels
        paths: Paths = {0: wave.alive}
        waiting: Paths = {}
        executed = position = 0
        try:
            while paths or waiting:
                if not paths:
                    for position, mask in waiting.items():
                        _check_arrival(wave, mask)
                        paths[position + 1] = mask
                    waiting.clear()
                    for region in wave.variables:
                        if isinstance(region, Shared):
                            region.pass_barrier()
                position = start = min(paths)
                wave.activate(paths.pop(position))
                while (action := actions[position] or self._decode(position)) is not _steer:
                    action(wave)
                    position += 1
                    if position in paths:
                        wave.activate(wave.mask | paths.pop(position))
                executed += position - start + 1
                if executed > MOST_INSTRUCTIONS:
                    raise Fault(
                        f"stopped after {MOST_INSTRUCTIONS:,} instructions: it may never end"
                    )

                instruction = instructions[position]
                taken, passed = _split(wave, instruction)
                _join(paths, position + 1, passed)
                target = labels[instruction.operands[0]] if instruction.name == "bra" else position
                if instructions[target].name in EXITS and (
                    target == position or not instructions[target].guard
                ):
                    wave.alive = wave.alive if taken is None else wave.alive & ~taken
                else:
                    _join(paths if instruction.name == "bra" else waiting, target, taken)
        except Fault as fault:
            lane = wave.lanes[0] if fault.lane is None else fault.lane
            other = (
                "" if fault.other_lane is None else f", against {wave.name_of(fault.other_lane)}"
            )
            where = f"\n  in {wave.name_of(lane)}{other}{_traceback(instructions[position])}"
            raise EmulatorError(f"{fault}{where}") from None

    def _decode(self, position: int) -> Action:
        instruction = self.kernel.instructions[position]
        is_barrier = str(instruction) in BARRIERS and instruction.operands == ["0"]
        if instruction.name in ("bra", *EXITS) or is_barrier:
            action: Action = _steer
        else:
            action = decode(instruction, self.kernel)
            action = _guarded(action, instruction) if instruction.guard else action
        self._actions[position] = action
        return action


def _steer(wave: Wave) -> None:
    """Stands for an instruction that the scheduler must carry out itself."""


def _guarded(action: Action, instruction: Instruction) -> Action:
    def run(wave: Wave) -> None:
        mask, (chosen, _) = wave.mask, _split(wave, instruction)
        if chosen is not None:
            wave.activate(chosen)
            action(wave)
            wave.activate(mask)

    return run


def _split(wave: Wave, instruction: Instruction) -> tuple[Array | None, Array | None]:
    """The active lanes whose guard holds, and the rest; `None` for no lanes."""
    if instruction.guard is None:
        return wave.mask, None
    holds = reader(instruction.guard, PREDICATE)(wave) != instruction.guard_is_negated
    if len(holds) > 1:
        chosen = wave.mask & holds
        count = np.count_nonzero(chosen)
        if 0 < count < len(wave.lanes):
            return chosen, wave.mask & ~holds
        holds = count > 0
    return (wave.mask, None) if holds else (None, wave.mask)


def _join(paths: Paths, position: int, mask: Array | None) -> None:
    if mask is not None:
        paths[position] = paths[position] | mask if position in paths else mask


def _check_arrival(wave: Wave, mask: Array) -> None:
    """If any thread of a block is at this barrier, all must be."""
    arrived = mask.reshape(-1, wave.block_lanes)[:, : prod(wave.block)]
    missing = np.argwhere(arrived.any(axis=1, keepdims=True) & ~arrived)
    if len(missing):
        block, thread = missing[0]
        message = "divergent barrier: this thread never reaches it, but others of its block do"
        raise Fault(message, wave.every_lane[block * wave.block_lanes + thread])


def _three(sizes: int | Sequence[int]) -> Dimensions:
    x, y, z, *_ = [sizes, 1, 1] if isinstance(sizes, int) else [*sizes, 1, 1]
    return x, y, z


def _traceback(instruction: Instruction) -> str:
    """The Python lines behind an instruction, innermost last, less those of Numba itself."""
    return "".join(
        f'\n  File "{path}", line {line}\n    {linecache.getline(path, line).strip()}'
        for path, line in reversed(instruction.source)
        if not {"numba", "numba_cuda"} & set(PurePath(path).parts)
    )
