"""Weights, and their gradient, to and from panels."""

from typing import Literal

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.problem import ConvProblem
from numbaconv.cpu import limits
from numbaconv.cpu.blocks import records
from numbaconv.cpu.gemm.product import Panels, locate_panel
from numbaconv.cpu.gemm.transfer import gather, scatter
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.simd import keep_small, lanes_of, prefetch, read, write
from numbaconv.cpu.threads import flat_operand, flat_result, parallel

UNPACKED_ROWS = 64  # at a time, so that their sums are fetched only once


class Packing:
    """Where each weight lies in the panels.

    The columns are the output channels or, if `transposed`, the input channels. A panel has a row
    for each tap and each channel of the other kind; tap `t` comes in place `tap_places[t]`.
    """

    def __init__(
        self,
        problem: ConvProblem,
        form: Format,
        panels: Panels,
        tap_places: np.ndarray,
        transposed: bool,
        threads: int,
    ) -> None:
        shape = problem.weight_shape
        out_step, in_step, *_, tap_step = arrays.dense_steps(shape, form.channels_last)
        filters = shape[0] // problem.groups
        channels, row_step, column_step = (
            (filters, out_step, in_step) if transposed else (shape[1], in_step, out_step)
        )
        offsets = np.add.outer(
            np.arange(len(tap_places)) * tap_step, np.arange(channels) * row_step
        )
        slots = np.add.outer(tap_places * channels, np.arange(channels)) * panels.width
        # Rows are visited in memory order, so that they come in runs.
        order: Literal["C", "F"] = "C" if tap_step > row_step else "F"
        self.offsets, self.slots = offsets.ravel(order), slots.ravel(order)
        self.panels, self.panel_size = panels, offsets.size * panels.width
        self.size = panels.total * self.panel_size
        self.parts = limits.parts_for(self.size * limits.MOVE_COST, threads)
        self.sizes = records(
            {
                **panels.sizes,
                "parts": self.parts,
                "group_step": filters * out_step,
                "column_step": column_step,
                "panel_size": self.panel_size,
            }
        )

    def pack(self, weight: np.ndarray, packed: np.ndarray) -> None:
        pack(self.parts, flat_operand(weight), packed, self.sizes, self.offsets, self.slots)

    def unpack(self, partial_sums: np.ndarray, weight: np.ndarray) -> None:
        """Add up several sets of panels, in order, into `weight`."""
        unpack(self.parts, flat_result(weight), partial_sums, self.sizes, self.offsets, self.slots)


@compiled
def share(sizes: np.record, rows: int, part: int, panel: int) -> tuple[int, int]:
    """The rows of a panel that fall to a part, when all rows of all panels are split evenly."""
    total = sizes.panels * rows
    start, stop = total * part // sizes.parts, total * (part + 1) // sizes.parts
    return min(max(start - panel * rows, 0), rows), min(max(stop - panel * rows, 0), rows)


@parallel
def pack(
    part: int,
    weight: np.ndarray,
    packed: np.ndarray,
    table: np.ndarray,
    offsets: np.ndarray,
    slots: np.ndarray,
) -> None:
    keep_small()
    sizes = table[0]
    for panel in range(sizes.panels):
        start, stop = share(sizes, len(offsets), part, panel)
        group, column, columns = locate_panel(sizes, panel)
        source = weight[group * sizes.group_step + column * sizes.column_step :]
        rows = packed[panel * sizes.panel_size :]
        gather(source, offsets[start:stop], sizes.column_step, rows, slots[start:stop], columns)


@compiled
def add_rows(totals: np.ndarray, terms: np.ndarray, slots: np.ndarray, width: int) -> None:
    for slot in slots:
        for index in range(slot, slot + width):
            write(totals, index, read(totals, index) + read(terms, index))


@parallel
def unpack(
    part: int,
    weight: np.ndarray,
    partial_sums: np.ndarray,
    table: np.ndarray,
    offsets: np.ndarray,
    slots: np.ndarray,
) -> None:
    sizes = table[0]
    set_size = sizes.panels * sizes.panel_size
    for panel in range(sizes.panels):
        start, stop = share(sizes, len(offsets), part, panel)
        group, column, columns = locate_panel(sizes, panel)
        rows = partial_sums[panel * sizes.panel_size :]
        target = weight[group * sizes.group_step + column * sizes.column_step :]
        for first in range(start, stop, UNPACKED_ROWS):
            own = slice(first, min(first + UNPACKED_ROWS, stop))
            for slot in slots[own.stop :][:UNPACKED_ROWS]:
                for index in range(slot, slot + sizes.width, lanes_of(rows)):
                    prefetch(rows, index)
            for other in range(set_size, len(partial_sums), set_size):
                add_rows(rows, rows[other:], slots[own], sizes.width)
            scatter(target, offsets[own], sizes.column_step, rows, slots[own], columns)
