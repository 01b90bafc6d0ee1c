"""Panels: the microkernel's `B`, cut into runs of NR columns. Weights are packed into them.

packed[panel, k, n] = the weight of column `n` of the panel, for tap and channel `k`
"""

from typing import Literal, NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Pass, Task
from numbaconv.core.window import ceil_div
from numbaconv.cpu import simd
from numbaconv.cpu.common.packing import gather, scatter
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.kernel import Flat, Part, Table, compiled, parallel, share_of
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result

UNPACKED_ROWS = 64  # at a time, so that their sums are fetched only once


class Panels(NamedTuple):
    """How the columns of each group of channels are cut into panels."""

    columns: int  # of one group
    vectors: int  # in a panel's row
    width: int  # NR: the same, in columns
    per_group: int
    total: int

    @classmethod
    def fit(cls, groups: int, columns: int, dtype: np.dtype) -> "Panels":
        """The width that wastes least. A narrow tile loads more for each multiply-add."""
        lanes, choices = simd.lanes(dtype.itemsize), range(1, simd.MAX_VECTORS + 1)
        extra = dict.fromkeys(choices, 0.25) | {1: 0.6}
        vectors = min(
            choices, key=lambda each: ceil_div(columns, each * lanes) * (each + extra[each])
        )
        per_group = ceil_div(columns, vectors * lanes)
        return cls(columns, vectors, vectors * lanes, per_group, groups * per_group)

    @property
    def is_ragged(self) -> bool:
        """Whether a group's last panel has spare columns. They are computed, but never stored.

        Keep zeros in them: junk could be subnormal numbers, on which arithmetic is slow.
        """
        return self.columns % self.width != 0


@compiled
def locate_panel(panels: Panels, panel: int) -> tuple[int, int, int]:
    """A panel's group, its first column within that group, and how many columns it has."""
    column = panel % panels.per_group * panels.width
    return panel // panels.per_group, column, min(panels.width, panels.columns - column)


class WeightMap(NamedTuple):
    """Where each weight lies in the array and in the panels."""

    panels: Panels
    group_step: int  # in the array
    column_step: int
    offsets: Table  # [k]: each row of a panel in the array, in memory order
    slots: Table  # [k]: the same rows in the panel


def weight_steps(task: Task) -> tuple[int, int, int]:
    """The steps between the weights' summed channels, columns and taps, in their array.

    The columns are the output channels or, for the input gradient, the input channels.
    """
    form = task.results[0] if task.pass_ is Pass.CONV_WEIGHT else task.operands[1]
    out_step, in_step, *_, tap_step = arrays.dense_steps(
        task.problem.weight_shape, form.channels_last
    )
    if task.pass_ is Pass.CONV_INPUT:
        return out_step, in_step, tap_step
    return in_step, out_step, tap_step


class WeightPacking:
    """Packs a task's weights, or unpacks their gradient. The rows list the taps in `tap_order`."""

    def __init__(self, task: Task, panels: Panels, tap_order: np.ndarray, threads: int) -> None:
        problem: ConvProblem = task.problem
        summed = problem.out_channels if task.pass_ is Pass.CONV_INPUT else problem.in_channels
        channels, taps = np.arange(summed // problem.groups), np.arange(len(tap_order))
        row_step, column_step, tap_step = weight_steps(task)
        offsets = np.add.outer(taps * tap_step, channels * row_step)
        slots = np.add.outer(np.argsort(tap_order) * len(channels), channels) * panels.width
        order: Literal["C", "F"] = "C" if tap_step > row_step else "F"  # so that rows come in runs
        group_step = offsets.size * panels.columns
        places = WeightMap(
            panels, group_step, column_step, offsets.ravel(order), slots.ravel(order)
        )
        self.panels, self.size = panels, panels.total * offsets.size * panels.width
        kernel = unpack_weights if task.pass_ is Pass.CONV_WEIGHT else pack_weights
        self._launch = Launch(
            kernel, places, limits.parts_for(self.size * limits.MOVE_COST, threads)
        )

    def pack(self, weight: np.ndarray, packed: np.ndarray) -> None:
        self._launch(flat_operand(weight), packed)

    def unpack(self, partial_sums: np.ndarray, dweight: np.ndarray) -> None:
        """Add up several sets of panels, in order, into `dweight`."""
        self._launch(flat_result(dweight), partial_sums)


@compiled
def rows_of(part: Part, places: WeightMap, panel: int) -> tuple[int, int]:
    """The rows of a panel that fall to a part, when all rows of all panels are split evenly."""
    rows = len(places.offsets)
    start, stop = share_of(part, places.panels.total * rows)
    return min(max(start - panel * rows, 0), rows), min(max(stop - panel * rows, 0), rows)


@parallel
def pack_weights(part: Part, weight: Flat, packed: Flat, places: WeightMap, _: tuple) -> None:
    simd.keep_small()
    offsets, slots = places.offsets, places.slots
    for panel in range(places.panels.total):
        start, stop = rows_of(part, places, panel)
        group, column, columns = locate_panel(places.panels, panel)
        source = weight[group * places.group_step + column * places.column_step :]
        rows = packed[panel * len(slots) * places.panels.width :]
        gather(source, offsets[start:stop], places.column_step, rows, slots[start:stop], columns)


@compiled
def add_rows(totals: Flat, terms: Flat, slots: Table, width: int) -> None:
    for slot in slots:
        for index in range(slot, slot + width):
            simd.write(totals, index, simd.read(totals, index) + simd.read(terms, index))


@parallel
def unpack_weights(part: Part, dweight: Flat, sums: Flat, places: WeightMap, _: tuple) -> None:
    offsets, slots, width = places.offsets, places.slots, places.panels.width
    set_size = places.panels.total * len(slots) * width
    for panel in range(places.panels.total):
        start, stop = rows_of(part, places, panel)
        group, column, columns = locate_panel(places.panels, panel)
        rows = sums[panel * len(slots) * width :]
        target = dweight[group * places.group_step + column * places.column_step :]
        for first in range(start, stop, UNPACKED_ROWS):
            own = slice(first, min(first + UNPACKED_ROWS, stop))
            for slot in slots[own.stop :][:UNPACKED_ROWS]:
                for index in range(slot, slot + width, simd.lanes_of(rows)):
                    simd.prefetch(rows, index)
            for other in range(set_size, len(sums), set_size):
                add_rows(rows, rows[other:], slots[own], width)
            scatter(target, offsets[own], places.column_step, rows, slots[own], columns)
