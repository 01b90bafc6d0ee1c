"""A launch that can be run again, block by block, to see which thread touches which element."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from numbaconv.emulator import Program
from numbaconv.emulator.kernel import Instruction, Location
from numbaconv.emulator.lanes import Mask
from numbaconv.emulator.memory import Label, LaneAccess, Region
from numbaconv.emulator.program import Memory, three
from numbaconv.emulator.wave import Dimensions, Observer, lanes_per_block


class Touches(NamedTuple):
    """A block's accesses of one kind to one array: pairs of a thread and an element, in order.

    Threads are numbered as a GPU forms them into warps, and elements as they lie in memory.
    """

    space: str
    label: Label
    kind: str
    threads: np.ndarray
    cells: np.ndarray  # the elements that those threads touched


class Access(NamedTuple):
    """One instruction's, to global or shared memory. Its `lanes` are the block's threads."""

    step: int  # how many barriers the block has passed
    lines: list[Location]  # the kernel's first, then those of the device functions that it calls
    region: Region
    kind: str
    access: LaneAccess


class Launch(NamedTuple):
    """Arrays are among the `values`, with `labels`, or else in `memory`: see `Program.run`."""

    blocks: Dimensions
    threads: Dimensions
    dynamic_bytes: int
    values: list
    labels: dict[int, Label]
    memory: Memory

    @classmethod
    def of(cls, grid: tuple, values: list, labels: dict[int, Label], memory: Memory) -> "Launch":
        blocks, threads, dynamic_bytes = grid
        return cls(three(blocks), three(threads), dynamic_bytes, values, labels, memory)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for _, array in self.memory.values())

    def run(self, program: Program, observer: Observer, only: range | None = None) -> list[str]:
        options: dict[str, Any] = {"labels": self.labels, "memory": self.memory, "only": only}
        grid = self.blocks, self.threads
        return program.run(
            *grid, self.values, observer, dynamic_bytes=self.dynamic_bytes, **options
        )

    def on_copies(self) -> "Launch":
        """An array that is passed twice stays one array."""
        given = [*self.values, *(array for _, array in self.memory.values())]
        arrays = (each for each in given if isinstance(each, np.ndarray) and each.flags.writeable)
        copies = {id(array): array.copy() for array in arrays}
        return self._replace(
            values=[copies.get(id(value), value) for value in self.values],
            memory={at: (label, copies.get(id(x), x)) for at, (label, x) in self.memory.items()},
        )

    def accesses(self, program: Program, block: int) -> list[Access]:
        """The block runs alone, on copies of the arrays. It may not rely on the other blocks."""
        recorder = _Recorder(lanes_per_block(self.threads))
        self.on_copies().run(program, recorder, range(block, block + 1))
        return recorder.accesses


class _Recorder(Observer):
    def __init__(self, block_lanes: int) -> None:
        self.accesses: list[Access] = []
        self._block_lanes, self._step = block_lanes, 0

    def executed(self, instruction: Instruction, mask: Mask) -> None:
        self._instruction = instruction

    def passed_barrier(self) -> None:
        self._step += 1

    def accessed(self, region: Region, access: LaneAccess, kind: str) -> None:
        if region.space in ("global", "shared"):
            own = access._replace(lanes=access.lanes % self._block_lanes)
            self.accesses.append(Access(self._step, self._instruction.lines, region, kind, own))

    def printed(self, text: str) -> None:
        """The first run has printed it already."""


def touches_in(accesses: Iterable[Access]) -> list[Touches]:
    parts = defaultdict(list)
    for _, _, region, kind, access in accesses:
        itemsize = region.label.itemsize
        for byte in range(0, access.size, itemsize):
            elements = (access.addresses - region.address + byte) // itemsize
            parts[region, kind].append([access.lanes, elements])
    return [
        Touches(region.space, region.label, kind, *np.concatenate(own, axis=1))
        for (region, kind), own in parts.items()
    ]
