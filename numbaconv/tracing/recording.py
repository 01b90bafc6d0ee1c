"""A launch that can be run again, block by block, to see which thread touches which element."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from numbaconv.emulator import Program
from numbaconv.emulator.counts import Counts
from numbaconv.emulator.memory import Label, LaneAccess, Region
from numbaconv.emulator.program import three
from numbaconv.emulator.wave import Observer, lanes_per_block


class Touches(NamedTuple):
    """A block's accesses of one kind to one array: pairs of a thread and an element, in order.

    Threads are numbered as a GPU forms them into warps, and elements as they lie in memory.
    """

    space: str
    label: Label
    kind: str
    threads: np.ndarray
    cells: np.ndarray  # the elements that those threads touched


class Recording:
    def __init__(
        self,
        program: Program,
        blocks: tuple,
        threads: tuple,
        dynamic_bytes: int,
        values: list,
        labels: dict[int, Label],
    ) -> None:
        self.program, self.blocks, self.threads = program, three(blocks), three(threads)
        self.dynamic_bytes, self.labels = dynamic_bytes, labels
        self.values, self._initial_values = values, _copies(values)

    def run(self) -> Counts:
        self._run(self.values, counts := Counts())
        return counts

    def touches(self, block: int) -> list[Touches]:
        """The block runs alone, on the arrays as they were. It may not rely on the others."""
        recorder = _TouchRecorder()
        self._run(_copies(self._initial_values), recorder, range(block, block + 1))
        found = []
        for (region, kind), parts in recorder.parts.items():
            lanes, elements = np.concatenate(parts, axis=1)
            threads = lanes % lanes_per_block(self.threads)
            found.append(Touches(region.space, region.label, kind, threads, elements))
        return found

    def _run(self, values: list, observer: Observer, only: range | None = None) -> None:
        options: dict[str, Any] = {"dynamic_bytes": self.dynamic_bytes, "labels": self.labels}
        self.program.run(self.blocks, self.threads, values, observer, only=only, **options)


class _TouchRecorder(Observer):
    def __init__(self) -> None:
        self.parts: dict[tuple[Region, str], list[np.ndarray]] = defaultdict(list)

    def accessed(self, region: Region, access: LaneAccess, kind: str) -> None:
        if region.space in ("global", "shared"):
            itemsize = region.label.itemsize
            for byte in range(0, access.size, itemsize):
                elements = (access.addresses - region.address + byte) // itemsize
                self.parts[region, kind].append(np.array([access.lanes, elements]))

    def printed(self, text: str) -> None:
        """The first run has printed it already."""


def _copies(values: list) -> list:
    """An array that is passed twice stays one array."""
    arrays = (each for each in values if isinstance(each, np.ndarray) and each.flags.writeable)
    copies = {id(array): array.copy() for array in arrays}
    return [copies.get(id(value), value) for value in values]
