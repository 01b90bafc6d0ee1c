"""Convolutions with too few output channels to fill a vector: image filters and long signals."""

from functools import reduce
from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format, dense_steps
from numbaconv.core.device import Algorithm
from numbaconv.core.indexing import MODES
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.core.window import Window, ceil_div
from numbaconv.cpu import limits, modes, simd
from numbaconv.cpu.blocks import Grid, four_axes, largest_box, new_tickets, records
from numbaconv.cpu.gemm import GEMM
from numbaconv.cpu.gemm.views import round_up
from numbaconv.cpu.non_finite import with_any_weights
from numbaconv.cpu.stencil.kernels import correlating, stencil_weights, tile_width
from numbaconv.cpu.threads import flat_operand, flat_result

MOST_FILTERS = 4  # in one tile
MOST_TAPS = 2**13  # over all channels; a longer sum needs the blocks of `gemm`, to stay accurate
LARGEST_WINDOW = 2**17  # staged values


class Lines:
    """A task's blocks and their buffers. An input gradient uses the mirrored filter."""

    def __init__(self, task: Task, threads: int) -> None:
        problem: ConvProblem = task.problem
        is_mirrored = task.pass_ is Pass.CONV_INPUT
        source_shape, target_shape = _shapes(task)
        target_format = task.operands[1] if task.pass_ is Pass.CONV_WEIGHT else task.results[0]
        self.dtype = dtype = arrays.sum_dtype(task.results[0].dtype)
        self.lanes = simd.lanes(dtype.itemsize)
        channels, self.filters = (
            shape[1] // problem.groups for shape in (source_shape, target_shape)
        )
        windows = _, depth, height, width = four_axes(Window(), problem.windows, Window())
        lengths = four_axes(problem.batch, target_shape[2:], 1)
        parts = limits.parts_for(prod(target_shape) * limits.MOVE_COST + problem.macs, threads)

        def staged(rows: int, columns: int) -> int:
            return channels * depth.size * (rows + height.span - 1) * (columns + width.span - 1)

        # Rows are cut short until a block is several halos high.
        least_rows = min(4 * height.span - 3, lengths[2])
        room = max(limits.BLOCK_BYTES / dtype.itemsize, 1.5 * staged(1, 1))

        def fits(rows: int, columns: int) -> bool:
            is_shared = parts == 1 or 4 * parts * rows * columns <= prod(lengths) * problem.groups
            return is_shared and staged(rows, columns) + self.filters * rows * columns <= room

        (columns,) = largest_box(lengths[3:], lambda box: fits(least_rows, box[0]))
        columns = max(columns, min(8 * self.lanes, lengths[3]))
        (rows,) = largest_box(lengths[2:3], lambda box: fits(box[0], columns))
        grid = Grid([range(length) for length in lengths], (1, 1, rows, columns))

        pitch, slack = columns + width.span - 1, 8 * self.lanes
        plane, self.target_plane = (rows + height.span - 1) * pitch, round_up(rows * pitch + slack)
        second = round_up(channels * depth.size * plane + slack)
        self.part_size = second + self.filters * self.target_plane
        self.entries = max(staged(rows, columns) // pitch, self.filters * rows)
        self.part_bytes = self.part_size * dtype.itemsize + 16 * self.entries
        self.parts = min(parts, limits.affordable(self.part_bytes))

        source_steps, step = _steps(source_shape, task.operands[0])
        target_steps, target_step = _steps(target_shape, target_format)
        axes = (
            {
                "length": length,
                "mode": MODES[window.mode],
                "before": window.span - 1 - window.before if is_mirrored else window.before,
                "halo": window.span - 1,
                "step": source_steps[axis],
                "target_step": target_steps[axis],
            }
            for axis, (window, length) in enumerate(
                zip(windows, four_axes(problem.batch, source_shape[2:], 1), strict=True)
            )
        )
        sizes = {
            "groups": problem.groups,
            "items": grid.blocks * problem.groups,
            "channels": channels,
            "filters": self.filters,
            "layers": depth.size,
            "layer_spacing": depth.dilation,
            "pitch": pitch,
            "plane": plane,
            "target_plane": self.target_plane,
            "second": second,
            "step": step,
            "target_step": target_step,
        }
        by_axis = (
            np.arange(channels * depth.size) * plane,
            np.arange(height.size) * height.dilation * pitch,
            np.arange(width.size) * width.dilation,
        )
        self.taps = reduce(np.add.outer, by_axis).ravel()
        self.tables = records(sizes), records(*axes), grid.table, self.taps

    def scratch(self) -> tuple[np.ndarray, np.ndarray]:
        buffers = arrays.empty((self.parts, self.part_size), Format(self.dtype))
        return buffers, np.empty((self.parts, 2, self.entries), np.int64)


def _shapes(task: Task) -> tuple[Shape, Shape]:
    """Those of the source and of the target."""
    x, y = task.problem.input_shape, task.problem.output_shape
    return (y, x) if task.pass_ is Pass.CONV_INPUT else (x, y)


def _steps(shape: Shape, form: Format) -> tuple[Shape, int]:
    """Along the four axes, and between channels."""
    batch_step, channel_step, *spatial = dense_steps(shape, form.channels_last)
    return four_axes(batch_step, spatial, 0), channel_step


def plan_correlation(task: Task, threads: int) -> Plan:
    lines, groups = Lines(task, threads), task.problem.groups
    at_a_time = ceil_div(lines.filters, ceil_div(lines.filters, MOST_FILTERS))
    kernel, shape = correlating(at_a_time), (groups * lines.filters, len(lines.taps) + 1)
    rows = np.outer([shape[1], lines.target_plane], np.arange(lines.filters))
    ones = np.ones(tile_width(at_a_time) * lines.lanes, lines.dtype)

    def run(
        source: np.ndarray, weight: np.ndarray, *bias_and_target: np.ndarray, extras: Extras
    ) -> None:
        *bias, target = bias_and_target
        if task.pass_ is Pass.CONV_INPUT:
            by_group = weight.reshape(groups, len(weight) // groups, lines.filters, -1)
            weight = by_group.swapaxes(1, 2)[..., ::-1]
        packed = np.empty(shape, lines.dtype)
        packed[:, :-1], packed[:, -1] = weight.reshape(shape[0], -1), bias[0] if bias else 0
        operands = flat_operand(source), flat_result(target), packed.ravel()
        tickets = new_tickets(lines.parts)
        kernel(lines.parts, *operands, *lines.scratch(), tickets, *lines.tables, rows, ones)

    return Plan(run, lines.parts * lines.part_bytes + 2 * prod(shape) * lines.dtype.itemsize)


def _totals_shape(task: Task) -> Shape:
    """For each filter, a vector for each tap and for the spare rows of the last tile."""
    taps, height = prod(task.problem.weight_shape[1:]), simd.tile_height(1)
    lanes = simd.lanes(arrays.sum_dtype(task.results[0].dtype).itemsize)
    return task.problem.out_channels, ceil_div(taps, height) * height, lanes


def plan_weight_gradient(task: Task, threads: int) -> Plan:
    shape = _totals_shape(task)
    lines = Lines(task, min(threads, limits.affordable(8 * prod(shape))))

    @np.errstate(invalid="ignore", over="ignore")
    def run(x: np.ndarray, dy: np.ndarray, dweight: np.ndarray, *, extras: Extras) -> None:
        totals = np.zeros((lines.parts, shape[0], prod(shape[1:])))
        operands = flat_operand(x), flat_operand(dy), totals
        stencil_weights(lines.parts, *operands, *lines.scratch(), *lines.tables)
        sums = totals.reshape(-1, *shape).sum(axis=(0, 3))
        dweight[...] = sums[:, : len(lines.taps)].reshape(dweight.shape)

    return Plan(run, lines.parts * (lines.part_bytes + 8 * prod(shape)))


def _rejects(task: Task) -> str | None:
    problem: ConvProblem = task.problem
    channels = _shapes(task)[0][1] // problem.groups
    if any(window.stride > 1 for window in problem.windows):
        return "it needs a stride of 1"
    if (
        channels * prod(problem.weight_shape[2:]) > MOST_TAPS
        or channels * prod(window.span for window in problem.windows) > LARGEST_WINDOW
        or 8 * prod(_totals_shape(task)) > limits.SCRATCH_BYTES
    ):
        return "the filters are too large"
    return modes.rejects(task) if task.pass_ is Pass.CONV_INPUT else None


def _prefers(task: Task) -> bool:
    problem: ConvProblem = task.problem
    _, target_shape = _shapes(task)
    lanes = simd.lanes(arrays.sum_dtype(task.results[0].dtype).itemsize)
    # Half of the loads straddle two cache lines. In the weight gradient, filters share none.
    most_filters = lanes // (4 if task.pass_ is Pass.CONV_WEIGHT else 2)
    return (
        target_shape[1] // problem.groups <= most_filters
        and prod(target_shape[2:][-2:]) >= 2 * lanes
    )


STENCIL = Algorithm(
    "stencil",
    {
        Pass.CONV: plan_correlation,
        Pass.CONV_INPUT: modes.for_any(with_any_weights(plan_correlation, GEMM)),
        Pass.CONV_WEIGHT: plan_weight_gradient,
    },
    _rejects,
    _prefers,
)
