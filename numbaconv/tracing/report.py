"""The tracer's findings."""

from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from numbaconv.emulator.counts import Tally
from numbaconv.emulator.kernel import Location
from numbaconv.tracing import tables
from numbaconv.tracing.recording import Recording, Touches

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(repr=False)
class Trace:
    """One launch. It prints as a table, also in a notebook."""

    name: str
    lines: dict[Location, Tally]
    registers: int  # of each thread, as are the next two
    spilled_bytes: int
    local_bytes: int
    _recording: Recording

    @property
    def total(self) -> Tally:
        return sum(self.lines.values(), Tally())

    @property
    def shared_bytes(self) -> int:
        return self._recording.program.kernel.shared_bytes + self._recording.dynamic_bytes

    @property
    def stray_float64(self) -> list[Location]:
        """The lines that compute in float64, although no array holds it."""
        arrays = (each for each in self._recording.values if isinstance(each, np.ndarray))
        if any(array.dtype in (np.float64, np.complex128) for array in arrays):
            return []
        return [line for line, tally in self.lines.items() if tally.float64_operations]

    def touches(self, block: int | tuple[int, ...] = 0) -> list[Touches]:
        """Which thread of a block touched which element. `block` is its `blockIdx`."""
        index, grid = (*np.atleast_1d(block).tolist(), 0, 0)[:3], self._recording.blocks
        if not all(0 <= each < size for each, size in zip(index, grid, strict=True)):
            raise ValueError(f"block must be in the grid {grid}, got {block}")
        return self._recording.touches(int(np.ravel_multi_index(index, grid, order="F")))

    def plot(self, block: int | tuple[int, ...] = 0) -> "Figure":
        """Draw `touches(block)`, with a panel for each array and kind of access."""
        from numbaconv.tracing.plots import draw

        threads = prod(self._recording.threads)
        return draw(self.touches(block), threads, f"{self.name}, block {block}")

    def _notes(self) -> list[str]:
        blocks, threads = (
            "x".join(map(str, sizes)).removesuffix("x1").removesuffix("x1")
            for sizes in (self._recording.blocks, self._recording.threads)
        )
        notes = [
            f"{self.name}[{blocks}, {threads}]: {self.registers} registers, "
            f"{self.spilled_bytes} bytes spilled, {self.local_bytes} of local memory, "
            f"{self.shared_bytes:,} shared"
        ]
        if stray := self.stray_float64:
            numbers = ", ".join(str(line.number) for line in stray)
            notes.append(f"float64 crept in, on line{'s' * (len(stray) > 1)} {numbers}")
        return notes

    def __repr__(self) -> str:
        return tables.as_text(self._notes(), self.lines)

    def _repr_html_(self) -> str:
        return tables.as_html(self._notes(), self.lines)
