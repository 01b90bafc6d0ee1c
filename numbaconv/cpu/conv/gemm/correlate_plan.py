"""Plan the forward pass and the input gradient."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.core.window import Window
from numbaconv.cpu import limits, non_finite
from numbaconv.cpu.blocks import Grid, four_axes, largest_box, new_tickets, records
from numbaconv.cpu.epilogue import unpack
from numbaconv.cpu.gemm import sweeps
from numbaconv.cpu.gemm.correlate import TABLES, correlate
from numbaconv.cpu.gemm.product import Panels
from numbaconv.cpu.gemm.views import Reach, View, staging_pitch
from numbaconv.cpu.gemm.weights import Packing
from numbaconv.cpu.threads import flat_operand, flat_result

# Starting and ending a sweep costs about as much as this many steps of depth.
SWEEP_COST = 14
# The time that goes on staging the source, for each panel that shares it.
STAGING_COST = 0.05
# A product with fewer rows than this spends much of its time on fetching weights.
ENOUGH_ROWS = 192


class Launch(NamedTuple):
    parts: int
    scratch_size: int
    zeroed: int  # so much of each part's scratch must start as zeros
    tables_shape: Shape
    arguments: tuple[np.ndarray, ...]


class Correlation:
    """The plan: pack the weights, then launch the kernel over the result and over its margins."""

    def __init__(self, task: Task, threads: int, only_margins: bool = False) -> None:
        problem: ConvProblem = task.problem
        backward = task.pass_ is Pass.CONV_INPUT
        shapes = problem.input_shape, problem.output_shape
        source_shape, target_shape = reversed(shapes) if backward else shapes
        windows = four_axes(Window(), problem.windows, Window())
        reaches = [(Reach.backward if backward else Reach.forward)(window) for window in windows]
        source_format, weight_format, *_ = task.operands
        (target_format,) = task.results

        self.threads, self.dtype = threads, arrays.sum_dtype(target_format.dtype)
        self.channels = source_shape[1] // problem.groups
        self.panels = Panels.fit(problem.groups, target_shape[1] // problem.groups, self.dtype)
        source = View(
            source_shape, source_format, reaches, staging_pitch(source_shape[1], self.dtype)
        )
        lengths = four_axes(problem.batch, target_shape[2:], 1)
        self.source, self.sweeps = self._choose_sweeps(source, lengths, task)
        tap_places = np.argsort(self.sweeps.tap_order)
        self.packing = Packing(problem, weight_format, self.panels, tap_places, backward, threads)
        self._place_bias()
        self.macs = round(problem.macs * self._inside(problem)) if self.sweeps.accumulate else None

        folds = [Reach(mode=window.mode) for window in windows]
        target = View(target_shape, target_format, folds, self.panels.width)

        inside = [range(length) for length in lengths]
        in_place = target.has_vectors(self.dtype) and not self.panels.ragged
        self.launches = [self._launch(inside, target._replace(in_place=in_place), False)]
        if backward:
            self.launches += [self._launch(box, target, True) for box in _margins(inside, windows)]
        self.launches = self.launches[only_margins:]
        self.scratch_size = max((launch.scratch_size for launch in self.launches), default=0)
        can_finish = target.has_vectors(self.dtype) and len(self.launches) == 1
        self.fuses = can_finish
        self.layout = "gemm", self.dtype, tap_places.tobytes()

    @property
    def workspace_bytes(self) -> int:
        tables = max((prod(launch.tables_shape) for launch in self.launches), default=0)
        return (self.packed_size + self.scratch_size) * self.dtype.itemsize + tables * 8

    def run(self, *given: np.ndarray, extras: Extras) -> None:
        source, *weights, target = given
        packed = extras.cached(self.layout, lambda: self._pack(*weights))
        scratch = arrays.empty((self.scratch_size,), Format(self.dtype))
        operands = (
            flat_operand(source),
            flat_result(target),
            packed,
            *unpack(extras.epilogue, self.dtype),
        )
        for parts, size, zeroed, tables_shape, arguments in self.launches:
            if zeroed:
                scratch[:size].reshape(parts, -1)[:, :zeroed] = 0
            tables, tickets = np.empty(tables_shape, np.int64), new_tickets(parts)
            correlate(parts, *operands, scratch, tables, tickets, *arguments)

    def _pack(self, weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        packed = arrays.empty((self.packed_size,), Format(self.dtype))
        packed[self.first_zero :] = 0
        self.packing.pack(weight, packed)
        if bias is not None:
            packed[self.bias_slots] = bias
        return packed

    @staticmethod
    def _inside(problem: ConvProblem) -> float:
        reaches = [Reach.forward(window) for window in problem.windows]
        return sweeps.useful_share(reaches, problem.lengths, problem.output_shape[2:])

    def _place_bias(self) -> None:
        """The packed weights are followed by a bias for each panel, then by zeros for margins."""
        panels, start = self.panels, self.packing.size
        group_starts = start + np.arange(panels.groups) * panels.per_group * panels.width
        self.bias_slots = np.add.outer(group_starts, np.arange(panels.columns)).ravel()
        self.zero_bias = start + panels.total * panels.width
        self.packed_size = self.zero_bias + panels.total * panels.width
        # Spare columns are never stored, but junk in them could make the arithmetic slow.
        self.first_zero = 0 if panels.ragged else start

    def _choose_sweeps(
        self, source: View, lengths: Shape, task: Task
    ) -> tuple[View, sweeps.Sweeps]:
        """Sweeps that never read padding let the product work on the source itself."""
        problem: ConvProblem = task.problem
        source_lengths = four_axes(source.shape[0], source.shape[2:], 1)
        useful = self.useful = sweeps.useful_share(source.reaches, source_lengths, lengths)
        can_stay = source.can_stay(self.dtype)
        can_skip = sweeps.can_skip_padding(problem)
        gain = 1 + (STAGING_COST / self.panels.per_group if can_stay else 0)
        is_faster = can_skip and useful < 1 and useful * (1 + SWEEP_COST / self.channels) < gain
        # The definition multiplies by the padding, but has no term for an output that is missing.
        is_backward = task.pass_ is Pass.CONV_INPUT
        skips = is_backward if task.is_literal else is_faster
        self.is_literal = skips == is_backward or (useful == 1 and problem.pads_with_zeros)
        if skips:
            by_tap = sweeps.by_tap(source.reaches, self.channels, source_lengths)
            return source._replace(in_place=can_stay), by_tap
        in_place = can_stay and useful == 1 and problem.pads_with_zeros
        return source._replace(in_place=in_place), sweeps.by_phase(source.reaches, self.channels)

    def _launch(self, ranges: Sequence[range], target: View, is_margin: bool) -> Launch:
        source, panels, itemsize = self.source, self.panels, self.dtype.itemsize
        lengths = tuple(map(len, ranges))
        phase_count = prod(reach.spread for reach in source.reaches)
        work = prod(lengths) * (self.packing.size // phase_count + panels.total * panels.width)
        parts = limits.parts_for(work, self.threads)
        most_outputs = limits.BLOCK_ROWS * phase_count
        if parts > 1:
            # Many items let threads finish together, but each needs rows enough for its weights.
            share = prod(lengths) * panels.total // parts
            enough = min(int(ENOUGH_ROWS * phase_count / max(self.useful, 0.01)), share // 2)
            most_outputs = min(most_outputs, max(share // 12, enough))

        def fits(box: Shape) -> bool:
            # Neighbouring groups share cache lines, so those must last from one group to the next.
            values = source.cells(box) * source.pitch + prod(box) * panels.width * panels.groups
            return prod(box) <= most_outputs and values * itemsize <= source.block_bytes(itemsize)

        box = largest_box(lengths, fits)
        grid = Grid(ranges, box)
        source = source if is_margin else source.for_box(box, lengths[-1])
        stage_size, sums_size = source.buffer_size(box), target.buffer_size(box)
        entries = max(source.cells(box), prod(box))
        parts = min(
            parts, limits.affordable((stage_size + sums_size) * itemsize + TABLES * entries * 8)
        )
        bounds = grid.taper(parts, panels.total)
        if is_margin:
            # Several margin cells fold into one, so only different images may run side by side.
            per_image = grid.blocks // grid.counts[0] * panels.total
            bounds = bounds // per_image * per_image

        source_table, tap_offsets = source.lay_out(box)
        depth = source.depth(tap_offsets[self.sweeps.tap_order], self.channels)
        streamed = (
            target if target.in_place and prod(target.shape) > 4 * prod(source.shape) else source
        )
        # With channels innermost, the next block is about so many values further on.
        advance = (
            prod(streamed.shape) * prod(box) // prod(lengths) * streamed.has_vectors(self.dtype)
        )
        sizes = {
            **panels.sizes,
            "group_step": self.channels * source.product_channel_step,
            "target_step": target.channel_step,
            "bias": self.zero_bias if is_margin else self.packing.size,
            "stage_size": stage_size,
            "sums_size": sums_size,
            "accumulates": self.sweeps.accumulate,
            "is_margin": is_margin,
            "fetches_target": streamed is target,
            "advance": advance,
            "fetched": advance // (panels.total * len(self.sweeps.table)),
        }
        views = source_table, target.lay_out(box)[0]
        arguments = records(sizes), bounds, grid.table, *views, self.sweeps.table, depth
        scratch_size = parts * (stage_size + sums_size)
        return Launch(
            parts, scratch_size, stage_size * source.by_lines, (parts, TABLES, entries), arguments
        )


def plan(task: Task, threads: int, only_margins: bool = False) -> Plan:
    correlation = Correlation(task, threads, only_margins)
    usual = Plan(correlation.run, correlation.workspace_bytes, correlation.macs, correlation.fuses)
    if correlation.is_literal:
        return usual
    literal = task._replace(is_literal=True)
    return non_finite.checked(usual, lambda: plan(literal, threads, only_margins), threads)


def _margins(inside: Sequence[range], windows: Sequence[Window]) -> Iterator[Sequence[range]]:
    """Boxes that together cover the padding, where it copies cells and so has a gradient."""
    sides = [
        (range(-window.before, 0), range(cells.stop, cells.stop + window.after))
        if window.mode != "zeros"
        else ()
        for cells, window in zip(inside, windows, strict=True)
    ]
    padded = [
        range(ends[0].start, max(ends[1].stop, cells.stop)) if ends else cells
        for cells, ends in zip(inside, sides, strict=True)
    ]
    for axis, ends in enumerate(sides):
        for end in filter(None, ends):
            yield (*inside[:axis], end, *padded[axis + 1 :])
