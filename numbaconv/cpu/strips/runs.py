"""Cut a pass that treats each channel alone into items."""

from itertools import product
from math import prod
from typing import Any

import numpy as np

from numbaconv import arrays
from numbaconv.arrays import Format
from numbaconv.cpu import limits
from numbaconv.cpu.blocks import largest_box, new_tickets, records
from numbaconv.indexing import PoolAxis, outputs_reaching, window_within
from numbaconv.problem import Shape
from numbaconv.window import ceil_div

LARGEST_BUFFER = 2**22  # bytes
ROOM = 0.5

Box = list[tuple[int, int]]  # along each axis, a start and a stop


class Runs:
    """An item owns a box of outputs or, going backward, of inputs: a run of consecutive cells."""

    def __init__(
        self, axes: tuple[PoolAxis, ...], shape: Shape, form: Format, strip: int, is_forward: bool
    ) -> None:
        """`strip` is how many planes make an image, if channels are not innermost."""
        self.axes, self.dtype, self.is_forward = axes, form.dtype, is_forward
        self.is_planar = not form.channels_last
        self.planes, self.pitch = prod(shape[:2]), strip if self.is_planar else shape[1]
        self.images = ceil_div(self.planes, self.pitch)
        self.inputs, self.outputs = zip(*(axis[:2] for axis in axes), strict=True)
        self.lengths = self.outputs if is_forward else self.inputs

    def rejection(self) -> str | None:
        if self.is_planar and self._buffer_bytes((1, 1, 1)) > LARGEST_BUFFER:
            return "a window's cells lie too far apart for its buffers"
        return None

    def cut(self, parts: int) -> np.ndarray:
        """The table of one image's runs."""
        # A box holds at least a few windows, so that little is fetched twice.
        room = max(limits.BLOCK_BYTES * ROOM, 3 * self._buffer_bytes((1, 1, 1)))
        share = prod(self.lengths) * self.images // (4 * parts if parts > 1 else 1)
        box = largest_box(
            self.lengths, lambda box: prod(box) <= share and self._buffer_bytes(box) <= room
        )
        ranges = (
            [(start, min(start + size, length)) for start in range(0, length, size)]
            for size, length in zip(box, self.lengths, strict=True)
        )
        return records(*(self._describe(list(own)) for own in product(*ranges)))

    def _describe(self, own: Box) -> dict[str, int]:
        outputs = own if self.is_forward else list(map(outputs_reaching, self.axes, own))
        entries = {}
        for name, box, lengths in (
            ("input", list(map(_read_by, self.axes, outputs)), self.inputs),
            ("output", outputs, self.outputs),
            ("own", own, self.lengths),
        ):
            entries[f"first_{name}"], entries[f"last_{name}"] = _extent(box, lengths)
            for axis, (start, stop) in zip(("layer", "row", "column"), box, strict=True):
                label = axis if name == "output" else f"{name}_{axis}"
                entries[label], entries[f"{label}_stop"] = start, stop
        return entries

    def _buffer_bytes(self, box: Shape) -> int:
        """For a box in the middle, where no edge cuts its windows short."""
        starts = [(length - size) // 2 for length, size in zip(self.lengths, box, strict=True)]
        run = self._describe([(at, at + size) for at, size in zip(starts, box, strict=True)])
        return _longest(run) * self.pitch * self.dtype.itemsize


class Items:
    """The tables and the buffers that a kernel needs for its runs."""

    def __init__(self, runs: Runs, parts: int, visits_outputs: bool, **sizes: int) -> None:
        table = runs.cut(parts)
        self._form, self._size = Format(runs.dtype), _longest(table) * runs.pitch * runs.is_planar
        part_bytes = 3 * self._size * runs.dtype.itemsize
        self.parts = min(parts, limits.affordable(part_bytes + 1))
        self.workspace_bytes = self.parts * part_bytes
        visited = prod(runs.outputs if visits_outputs else runs.lengths)
        sizes |= {
            "input_pace": runs.pitch * prod(runs.inputs) // visited,
            "output_pace": runs.pitch * prod(runs.outputs) // visited,
            "items": runs.images * len(table),
            "planes": runs.planes,
            "pitch": runs.pitch,
            "inputs": prod(runs.inputs),
            "outputs": prod(runs.outputs),
        }
        axes = records(*(axis._asdict() for axis in (PoolAxis.identity(1), *runs.axes)))
        self._tables = records(sizes), axes, table

    def arguments(self) -> tuple[np.ndarray, ...]:
        """Three buffers and a ticket for each part; then the sizes, the axes and the runs."""
        buffers = arrays.empty((self.parts, 3, self._size), self._form)
        return buffers, new_tickets(self.parts), *self._tables


def _read_by(axis: PoolAxis, outputs: tuple[int, int]) -> tuple[int, int]:
    """The range of cells that some outputs' windows span."""
    solid = axis._replace(dilation=1)
    first, _ = window_within(solid, outputs[0], 0, axis.length)
    last, cells = window_within(solid, outputs[1] - 1, 0, axis.length)
    return first, min(last + cells, axis.length) if outputs[0] < outputs[1] else first


def _extent(box: Box, lengths: Shape) -> tuple[int, int]:
    """The run of cells from a box's first to its last."""
    first = last = 0
    for (start, stop), length in zip(box, lengths, strict=True):
        if start >= stop:
            return 0, 0
        first, last = first * length + start, last * length + stop - 1
    return first, last + 1


def _longest(runs: Any) -> int:
    lengths = (runs[f"last_{name}"] - runs[f"first_{name}"] for name in ("input", "output", "own"))
    return int(max(map(np.max, lengths)))
