"""Plan the forward pass and the input gradient: the tap groups, the blocks and the buffers."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.core.window import Window
from numbaconv.cpu.common import non_finite
from numbaconv.cpu.common.blocking import BlockGrid, four_axes, largest_box, source_and_target
from numbaconv.cpu.common.epilogue import flat_epilogue
from numbaconv.cpu.common.panels import Panels, WeightPacking
from numbaconv.cpu.common.views import Access, ArrayView, pitch_for
from numbaconv.cpu.conv.gemm import tap_groups
from numbaconv.cpu.conv.gemm.correlate import Buffers, Geometry, Prefetch, correlate
from numbaconv.cpu.conv.gemm.prologue import flat_prologue
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result
from numbaconv.cpu.runtime.workspace import Buffer, Workspace

# Starting and ending a tap group costs about as much as this many steps along K.
GROUP_COST = 14
# The share of the time that goes on packing the source, if only one panel uses it.
PACKING_COST = 0.05
# A product with fewer rows than this spends much of its time on fetching weights.
ENOUGH_ROWS = 192


def plan(task: Task, threads: int, only_margins: bool = False) -> Plan:
    correlation = Correlation(task, threads, only_margins)
    usual = Plan(
        correlation.run,
        correlation.workspace_bytes,
        correlation.macs,
        fuses_epilogue=correlation.fuses,
        fuses_prologue=correlation.source.has_vectors_of(correlation.dtype),
        takes_pitch=correlation.fuses,
    )
    if correlation.takes_any_weights or task.holds_pairs:  # pairs are checked before they are made
        return usual
    # The weights are checked on each call, and get another plan if one is not finite.
    literal = task._replace(is_literal=True)
    return non_finite.if_finite(usual, lambda: plan(literal, threads, only_margins), threads)


class Correlation:
    """Packs the weights, then launches the kernel over the target and over each of its margins."""

    def __init__(self, task: Task, threads: int, only_margins: bool) -> None:
        problem: ConvProblem = task.problem
        is_backward = task.pass_ is Pass.CONV_INPUT
        source_shape, target_shape = source_and_target(task)
        windows = four_axes(Window(), problem.windows, Window())
        accesses = [*map(Access.backward if is_backward else Access.forward, windows)]
        lengths = four_axes(problem.batch, target_shape[2:], 1)

        self.threads, self.dtype = threads, arrays.sum_dtype(task.results[0].dtype)
        self.holds_pairs, self.has_prologue = task.holds_pairs, task.has_prologue
        self.channels = source_shape[1] // problem.groups
        self.panels = Panels.fit(problem.groups, target_shape[1] // problem.groups, self.dtype)
        source = ArrayView(
            source_shape, task.operands[0], accesses, pitch_for(source_shape[1], self.dtype)
        )
        self.source, self.tap_groups = self._choose_tap_groups(task, source, lengths)
        self.packing = WeightPacking(task, self.panels, self.tap_groups.tap_order, threads)
        self.cache_key = (
            task.pass_,
            self.dtype,
            task.holds_pairs,
            self.tap_groups.tap_order.tobytes(),
        )
        self.macs = _macs_inside(problem) if self.tap_groups.accumulate else None

        # A pixel of a margin stands for the one that it copies, as it did in the forward pass.
        same_pixels = [Access.forward(Window(mode=window.mode)) for window in windows]
        target = ArrayView(target_shape, task.results[0], same_pixels, self.panels.width)
        in_place = target.has_vectors_of(self.dtype) and not self.panels.is_ragged
        inside = [*map(range, lengths)]
        margins = _margins(inside, windows) if is_backward else ()
        self.margins = [self._launch(ranges, target, is_margin=True) for ranges in margins]
        self.inside = (
            [] if only_margins else [self._launch(inside, target._replace(in_place=in_place))]
        )
        self.fuses = target.has_vectors_of(self.dtype) and not self.margins
        self.bias_size = self.panels.total * self.panels.width
        self._no_bias = np.zeros(self.bias_size if self.margins else 0, self.dtype)
        scratch_bytes = max(
            (each.workspace.bytes for each in self.inside + self.margins), default=0
        )
        self.workspace_bytes = (
            self.packing.size + 2 * self.bias_size
        ) * self.dtype.itemsize + scratch_bytes

    def run(self, *given: np.ndarray, extras: Extras) -> None:
        source, *weight_and_bias, target = given
        weights, biases = extras.cached(self.cache_key, lambda: self._pack(*weight_and_bias))
        source, target = flat_operand(source), flat_result(target)
        epilogue = flat_epilogue(extras.epilogue, self.dtype)
        prologue = flat_prologue(extras.prologue, self.dtype)
        for launch in self.inside:
            launch(source, weights, biases, target, prologue, epilogue)
        for launch in self.margins:
            launch(source, weights, self._no_bias, target, prologue, epilogue)

    def _pack(self, weight: np.ndarray, bias: np.ndarray | None = None) -> tuple[np.ndarray, ...]:
        panels, size = self.panels, self.packing.size
        packed = arrays.empty_beside(weight, (size + self.bias_size,), Format(self.dtype))
        packed[0 if panels.is_ragged else size :] = 0
        self.packing.pack(weight, packed)
        if bias is not None:
            by_group = packed[size:].reshape(-1, panels.per_group * panels.width)
            by_group[:, : panels.columns] = bias.reshape(-1, panels.columns)
        return packed, packed[size:]

    def _choose_tap_groups(
        self, task: Task, source: ArrayView, lengths: Shape
    ) -> tuple[ArrayView, tap_groups.TapGroups]:
        """A group for each tap skips the padding, and so may also spare packing the source."""
        problem: ConvProblem = task.problem
        source_lengths = four_axes(source.shape[0], source.shape[2:], 1)
        useful = self.useful = tap_groups.useful_share(source.accesses, source_lengths, lengths)
        is_readable = source.is_readable(self.dtype) and not task.has_prologue
        reads_no_padding = useful == 1 and problem.pads_with_zeros
        usual_cost = 1 + (PACKING_COST / self.panels.per_group if is_readable else 0)
        is_faster = useful < 1 and useful * (1 + GROUP_COST / self.channels) < usual_cost
        # Zero times an infinite weight is NaN, so such weights need just the definition's terms
        # (`is_literal`): forward, multiply the padding; backward, skip the taps outside dy.
        is_backward = task.pass_ is Pass.CONV_INPUT
        skips = (
            is_backward if task.is_literal else is_faster and tap_groups.can_skip_padding(problem)
        )
        self.takes_any_weights = skips == is_backward or reads_no_padding
        if skips:
            groups = tap_groups.by_tap(source.accesses, self.channels, source_lengths)
            return source._replace(in_place=is_readable), groups
        groups = tap_groups.by_phase(source.accesses, self.channels)
        return source._replace(in_place=is_readable and reads_no_padding), groups

    def _choose_box(self, lengths: Shape, target: ArrayView) -> tuple[int, Shape]:
        """How many threads are worth waking, and the largest block whose buffers fit the cache."""
        source, panels, itemsize = self.source, self.panels, self.dtype.itemsize
        phases = prod(access.phases for access in source.accesses)
        work = prod(lengths) * (self.packing.size // phases + panels.total * panels.width)
        parts, most_pixels = limits.parts_for(work, self.threads), limits.BLOCK_ROWS * phases
        if parts > 1:
            # Many items let threads finish together, but each needs rows enough for its weights.
            share = prod(lengths) * panels.total // parts
            enough = min(int(ENOUGH_ROWS * phases / max(self.useful, 0.01)), share // 2)
            most_pixels = min(most_pixels, max(share // 12, enough))
        # Neighbouring groups share cache lines, so those must last from one group to the next.
        sums_pitch = panels.width * target.shape[1] // panels.columns
        room = source.block_bytes(itemsize)

        def fits(box: Shape) -> bool:
            values = source.pixels(box) * source.pitch + prod(box) * sums_pitch
            return prod(box) <= most_pixels and values * itemsize <= room

        return parts, largest_box(lengths, fits)

    def _launch(
        self, ranges: Sequence[range], target: ArrayView, is_margin: bool = False
    ) -> Launch:
        lengths, panels = tuple(map(len, ranges)), self.panels
        parts, box = self._choose_box(lengths, target)
        by_pixels = is_margin or self.has_prologue
        source = self.source if by_pixels else self.source.with_line_copies(box, lengths[-1])
        source_table, target_table = Buffer(source.pixels(box)), Buffer(prod(box))
        workspace = Workspace(
            Buffers,
            parts,
            source=Buffer(source.buffer_size(box), self.dtype, is_zeroed=source.by_lines),
            sums=Buffer(target.buffer_size(box), self.dtype),
            source_offsets=source_table,
            source_slots=source_table,
            **dict.fromkeys(("target_offsets", "target_slots", "a_rows", "c_rows"), target_table),
        )
        grid = BlockGrid(ranges, box)
        job_bounds = grid.job_bounds(workspace.parts, panels.total)
        if is_margin:  # several of its pixels add to one, so two jobs must not share an image
            per_image = grid.total // grid.counts[0] * panels.total
            job_bounds = job_bounds // per_image * per_image

        is_of_target = target.in_place and prod(target.shape) > 4 * prod(source.shape)
        prefetched = target if is_of_target else source
        # Only with channels innermost is a block one stretch of its array.
        distance = (
            prod(prefetched.shape)
            * prod(box)
            // prod(lengths)
            * prefetched.has_vectors_of(self.dtype)
        )
        source_view, tap_offsets = source.lay_out(grid)
        geometry = Geometry(
            panels=panels,
            job_bounds=job_bounds,
            source=source_view,
            target=target.lay_out(grid)[0],
            tap_groups=self.tap_groups,
            a_columns=source.window_offsets(tap_offsets[self.tap_groups.tap_order], self.channels),
            group_step=self.channels * source.packed_channel_step,
            is_margin=is_margin,
            holds_pairs=self.holds_pairs or None,
            prefetch=Prefetch(
                is_of_target, distance, distance // (panels.total * len(self.tap_groups.outputs))
            ),
        )
        return Launch(correlate, geometry, workspace)


def _macs_inside(problem: ConvProblem) -> int:
    """The multiply-adds that do not fall on padding."""
    accesses, outputs = [*map(Access.forward, problem.windows)], problem.output_shape[2:]
    return round(problem.macs * tap_groups.useful_share(accesses, problem.lengths, outputs))


def _margins(inside: Sequence[range], windows: Sequence[Window]) -> Iterator[Sequence[range]]:
    """Boxes that together cover the padding, where it copies pixels and so has a gradient."""
    sides = [
        (range(-window.before, 0), range(pixels.stop, pixels.stop + window.after))
        if window.mode != "zeros"
        else ()
        for pixels, window in zip(inside, windows, strict=True)
    ]
    padded = [
        range(ends[0].start, max(ends[1].stop, pixels.stop)) if ends else pixels
        for pixels, ends in zip(inside, sides, strict=True)
    ]
    for axis, ends in enumerate(sides):
        for end in filter(None, ends):
            yield (*inside[:axis], end, *padded[axis + 1 :])
