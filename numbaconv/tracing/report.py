"""The tracer's findings."""

from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING

import numpy as np

from numbaconv.emulator import Program
from numbaconv.emulator.counts import Tally
from numbaconv.emulator.kernel import Location
from numbaconv.tracing import tables
from numbaconv.tracing.recording import Access, Launch, Touches, touches_in

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Block = int | tuple[int, ...]  # its `blockIdx`


@dataclass(repr=False)
class Trace:
    """One launch. It prints as a table, also in a notebook."""

    name: str
    lines: dict[Location, Tally]
    registers: int  # of each thread, as are the next two
    spilled_bytes: int
    local_bytes: int
    stray_float64: list[Location]  # the lines that compute in it, although no array holds it
    notes: list[str]  # on what is suspect, but would not go wrong on a GPU
    _program: Program
    _launch: Launch  # with the arrays as they were before it, if those are kept
    _has_arrays: bool

    @property
    def total(self) -> Tally:
        return sum(self.lines.values(), Tally())

    @property
    def shared_bytes(self) -> int:
        return self._program.kernel.shared_bytes + self._launch.dynamic_bytes

    @property
    def heading(self) -> str:
        """The launch, as it is written."""
        blocks, threads = (
            "x".join(map(str, sizes)).removesuffix("x1").removesuffix("x1")
            for sizes in (self._launch.blocks, self._launch.threads)
        )
        return f"{self.name}[{blocks}, {threads}]"

    def touches(self, block: Block = 0) -> list[Touches]:
        """Which thread of a block touched which element."""
        return touches_in(self._accesses(block))

    def steps(self, block: Block = 0) -> list[list[Touches]]:
        """The same, for each stretch of the kernel between two barriers."""
        accesses = self._accesses(block)
        count = accesses[-1].step + 1 if accesses else 0
        return [touches_in(each for each in accesses if each.step == step) for step in range(count)]

    # Matplotlib is slow to import, so it waits until it is needed.

    def plot(self, block: Block = 0) -> "Figure":
        """Draw `touches(block)`, with a panel for each array and kind of access."""
        from numbaconv.tracing.plots.touches import draw

        return draw(self.touches(block), prod(self._launch.threads), f"{self.name}, block {block}")

    def plot_steps(self, block: Block = 0, *, first: int = 0, array: str | None = None) -> "Figure":
        """Draw `steps(block)` from the `first` on, for every array or for the one that is named."""
        from numbaconv.tracing.plots.steps import draw

        steps = [[x for x in step if array in (None, x.label.name)] for step in self.steps(block)]
        if not any(steps):
            raise ValueError(f"block {block} does not touch {array or 'any array'}")
        return draw(steps, first, f"{self.name}, block {block}")

    def plot_warp(
        self, line: int | str | Location, warp: int = 0, block: Block = 0, *, turn: int = 0
    ) -> "Figure":
        """Draw a warp's lanes on the sectors or the banks that they touch, at one line.

        `line` is its number, or a part of its text. If the warp comes to an array there several
        times, `turn` says which.
        """
        from numbaconv.tracing.plots.warps import draw, requests_of

        accesses = self._accesses(block)
        known = [*dict.fromkeys(own for each in accesses for own in each.lines)]
        chosen = [
            x for x in known if line in (x, x.number) or (type(line) is str and line in x.text)
        ]
        if len(chosen) != 1:
            listed = "".join(f"\n  {each.number}: {each.text}" for each in chosen or known)
            raise ValueError(f"line must name just one of these, got {line!r}:{listed}")
        requests = requests_of([each for each in accesses if chosen[0] in each.lines], warp, turn)
        return draw(requests, f"Warp {warp} of block {block}, at {chosen[0].text}")

    def _accesses(self, block: Block) -> list[Access]:
        index, grid = (*np.atleast_1d(block).tolist(), 0, 0)[:3], self._launch.blocks
        if not all(0 <= each < size for each, size in zip(index, grid, strict=True)):
            raise ValueError(f"block must be in the grid {grid}, got {block}")
        if not self._has_arrays:
            raise ValueError(
                "this launch's arrays were too many to keep; make it alone, in a new nc.emulate()"
            )
        return self._launch.accesses(
            self._program, int(np.ravel_multi_index(index, grid, order="F"))
        )

    def _above_table(self) -> list[str]:
        resources = (
            f"{self.heading}: {self.registers} registers, {self.spilled_bytes} bytes spilled, "
            f"{self.local_bytes} of local memory, {self.shared_bytes:,} shared"
        )
        return [resources, *self.notes]

    def __repr__(self) -> str:
        return tables.as_text(self._above_table(), self.lines)

    def _repr_html_(self) -> str:
        return tables.as_html(self._above_table(), self.lines)
