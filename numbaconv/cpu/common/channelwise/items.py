"""Cut a pass that treats each channel alone into items.

An item has three boxes: of the inputs that it reads, of the outputs that it visits, and of the
cells that it writes. Those are its outputs or, going backward, some inputs, and are consecutive.
"""

from itertools import product
from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.indexing import PoolAxis, outputs_reaching, window_within
from numbaconv.core.problem import Shape
from numbaconv.core.window import ceil_div
from numbaconv.cpu import limits
from numbaconv.cpu.blocks import largest_box, new_tickets, records

INPUTS, OUTPUTS, OWN = range(3)
PACE = 64
LARGEST_BUFFER = 2**22  # bytes
CACHED_BYTES = 2**23  # an input this small is probably in the cache, and not worth prefetching

Ranges = list[tuple[int, int]]  # along each axis, a start and a stop


class Runs:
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
        # Going backward, a stride may leave some cells out of every window. They need no buffer.
        period = tuple(1 if is_forward else min(axis.stride, axis.length) for axis in axes)
        self._least_bytes = self._buffer_bytes(period)

    def rejection(self) -> str | None:
        if self.is_planar and self._least_bytes > LARGEST_BUFFER:
            return "a window's cells lie too far apart for its buffers"
        return None

    def cut(self, parts: int, visits: Shape) -> np.ndarray:
        """One image's items, as `table[item, box]`. A kernel's loops cover the shape `visits`."""
        # A box holds at least a few windows, so that little is fetched twice.
        room = max(limits.BLOCK_BYTES // 3, 3 * self._least_bytes)
        share = prod(self.lengths) * self.images // (4 * parts if parts > 1 else 1)
        sizes = largest_box(
            self.lengths, lambda box: prod(box) <= share and self._buffer_bytes(box) <= room
        )
        cuts = (
            [(start, min(start + size, length)) for start in range(0, length, size)]
            for size, length in zip(sizes, self.lengths, strict=True)
        )
        table = records(*(box for own in product(*cuts) for box in self._boxes(list(own))))
        is_far = self.planes * prod(self.inputs) * self.dtype.itemsize > CACHED_BYTES
        if is_far and not self.is_planar:
            table["pace"] = table["cells"] * PACE // prod(visits)
        return table.reshape(-1, 3)

    def _boxes(self, own: Ranges) -> list[dict[str, int]]:
        outputs = own if self.is_forward else list(map(outputs_reaching, self.axes, own))
        inputs = list(map(_read_by, self.axes, outputs))
        return [_box(inputs, self.inputs), _box(outputs, self.outputs), _box(own, self.lengths)]

    def _buffer_bytes(self, sizes: Shape) -> int:
        """For an item in the middle, where no edge cuts its windows short."""
        starts = [(length - size) // 2 for length, size in zip(self.lengths, sizes, strict=True)]
        boxes = self._boxes([(at, at + size) for at, size in zip(starts, sizes, strict=True)])
        return max(box["last"] - box["first"] for box in boxes) * self.pitch * self.dtype.itemsize


class Items:
    """The tables and the buffers that a kernel needs for its items."""

    def __init__(self, runs: Runs, parts: int, visits: Shape, **sizes: int) -> None:
        table = runs.cut(parts, visits)
        longest = int((table["last"] - table["first"]).max())
        self._form, self._size = Format(runs.dtype), longest * runs.pitch * runs.is_planar
        part_bytes = 3 * self._size * runs.dtype.itemsize
        self.parts = min(parts, limits.affordable(part_bytes + 1))
        self.workspace_bytes = self.parts * part_bytes
        sizes |= {"items": runs.images * len(table), "planes": runs.planes, "pitch": runs.pitch}
        axes = records(*(axis._asdict() for axis in (PoolAxis.identity(1), *runs.axes)))
        self._tables = records(sizes), axes, table

    def arguments(self) -> tuple[np.ndarray, ...]:
        """Three buffers and a ticket for each part; then the sizes, the axes and the boxes."""
        buffers = arrays.empty((self.parts, 3, self._size), self._form)
        return buffers, new_tickets(self.parts), *self._tables


def _read_by(axis: PoolAxis, outputs: tuple[int, int]) -> tuple[int, int]:
    """The range of cells that some outputs' windows span."""
    solid = axis._replace(dilation=1)
    first, _ = window_within(solid, outputs[0], 0, axis.length)
    last, cells = window_within(solid, outputs[1] - 1, 0, axis.length)
    return first, min(last + cells, axis.length) if outputs[0] < outputs[1] else first


def _box(ranges: Ranges, lengths: Shape) -> dict[str, int]:
    """The ranges by name, and the run of cells from their first to their last.

    `pace` is how many cells to prefetch for every `PACE` that are visited.
    """
    entries: dict[str, int] = {}
    first = last = 0
    for name, (start, stop), length in zip(
        ("layer", "row", "column"), ranges, lengths, strict=True
    ):
        entries |= {name: start, f"{name}_stop": stop}
        first, last = first * length + start, last * length + stop - 1
    if any(start >= stop for start, stop in ranges):
        first, last = 0, -1
    return entries | {"first": first, "last": last + 1, "cells": prod(lengths), "pace": 0}
