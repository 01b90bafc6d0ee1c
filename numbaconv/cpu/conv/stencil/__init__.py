"""Plan convolutions with too few output channels to fill a vector: image filters, long signals."""

from functools import reduce
from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.indexing import MODES
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.core.window import Window, ceil_div
from numbaconv.cpu import simd
from numbaconv.cpu.common import blocking
from numbaconv.cpu.common.blocking import four_axes, largest_box, source_and_target, steps_of
from numbaconv.cpu.common.totals import Terms, Totals
from numbaconv.cpu.conv.stencil import kernels
from numbaconv.cpu.conv.stencil.lines import Buffers, Geometry, LineAxis
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result, table
from numbaconv.cpu.runtime.workspace import Buffer, Workspace

MOST_FILTERS = 4  # in one tile
LARGEST_WINDOW = 2**19  # packed values, over all channels


def rejects(task: Task) -> str | None:
    problem: ConvProblem = task.problem
    channels = source_and_target(task)[0][1] // problem.groups
    if any(window.stride > 1 for window in problem.windows):
        return "it needs a stride of 1"
    if (
        channels * prod(window.span for window in problem.windows) > LARGEST_WINDOW
        or 8 * prod(_totals_shape(task)) > limits.SCRATCH_BYTES
    ):
        return "the filters are too large"
    return None


def prefers(task: Task) -> bool:
    (_, target), lanes, groups = source_and_target(task), _lanes(task), task.problem.groups
    # Half of the loads straddle two cache lines. In the weight gradient, filters share none.
    most_filters = lanes // (4 if task.pass_ is Pass.CONV_WEIGHT else 2)
    has_planes = not any(form.channels_last for form in (task.operands[0], *task.results))
    if has_planes and target[-1] >= 2 * lanes and task.pass_ is not Pass.CONV_WEIGHT:
        most_filters = lanes  # the other algorithms would have to transpose the planes
    return target[1] // groups <= most_filters and prod(target[2:][-2:]) >= 2 * lanes


def plan(task: Task, threads: int) -> Plan:
    planner = _plan_weight_gradient if task.pass_ is Pass.CONV_WEIGHT else _plan_correlation
    return planner(task, *_lay_out(task, threads))


def _plan_correlation(task: Task, lines: Geometry, workspace: Workspace[Buffers]) -> Plan:
    dtype, filters = arrays.sum_dtype(task.results[0].dtype), np.arange(lines.filters)
    at_a_time = ceil_div(lines.filters, ceil_div(lines.filters, MOST_FILTERS))
    shape = (lines.groups * lines.filters, len(lines.taps) + 1)
    ones = np.ones(kernels.tile_width(at_a_time) * _lanes(task), dtype)
    geometry = kernels.FilterGeometry(lines, filters * shape[1], filters * lines.target_plane, ones)
    launch = Launch(kernels.correlating(at_a_time), geometry, workspace)

    def pack(weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        if task.pass_ is Pass.CONV_INPUT:
            weight = weight.reshape(lines.groups, lines.channels, lines.filters, -1).swapaxes(1, 2)
        packed = arrays.empty_beside(weight, shape, Format(dtype))
        packed[:, :-1], packed[:, -1] = weight.reshape(shape[0], -1), 0 if bias is None else bias
        return packed.ravel()

    def run(*given: np.ndarray, extras: Extras) -> None:
        source, *weight_and_bias, target = given
        packed = extras.cached(("stencil", dtype), lambda: pack(*weight_and_bias))
        launch(flat_operand(source), packed, flat_result(target))

    return Plan(run, workspace.bytes + 2 * prod(shape) * dtype.itemsize)


def _plan_weight_gradient(task: Task, lines: Geometry, workspace: Workspace[Buffers]) -> Plan:
    launch, (_, height, lanes) = (
        Launch(kernels.stencil_weights, lines, workspace),
        _totals_shape(task),
    )
    rows = np.add.outer(workspace.starts("totals"), range(lanes)).ravel()
    totals = Totals(Terms(rows, len(lines.taps), lanes, height * lanes))

    def run(x: np.ndarray, dy: np.ndarray, dweight: np.ndarray, *, extras: Extras) -> None:
        totals.store(launch(flat_operand(x), flat_operand(dy)), dweight)

    return Plan(run, workspace.bytes)


def _lay_out(task: Task, threads: int) -> tuple[Geometry, Workspace[Buffers]]:
    problem: ConvProblem = task.problem
    source_shape, target_shape = source_and_target(task)
    dtype, lanes = arrays.sum_dtype(task.results[0].dtype), _lanes(task)
    is_weight = task.pass_ is Pass.CONV_WEIGHT
    channels, filters = source_shape[1] // problem.groups, target_shape[1] // problem.groups
    windows = _, depth, height, width = four_axes(Window(), problem.windows, Window())
    lengths = four_axes(problem.batch, target_shape[2:], 1)
    parts = limits.parts_for(prod(target_shape) * limits.MOVE_COST + problem.macs, threads)

    def packed_size(rows: int, columns: int) -> int:
        return channels * depth.size * (rows + height.span - 1) * (columns + width.span - 1)

    # Rows are cut short until a block is several halos high.
    least_rows = min(4 * height.span - 3, lengths[2])
    room = max(limits.BLOCK_BYTES / dtype.itemsize, 1.5 * packed_size(1, 1))

    def fits(rows: int, columns: int) -> bool:
        is_shared = parts == 1 or 4 * parts * rows * columns <= prod(lengths) * problem.groups
        # Interleaved groups share cache lines, so those must last from one group to the next.
        pixel = filters * (
            2 * problem.groups if task.operands[0].channels_last and problem.groups > 1 else 1
        )
        return is_shared and packed_size(rows, columns) + pixel * rows * columns <= room

    (columns,) = largest_box(lengths[3:], lambda box: fits(least_rows, box[0]))
    columns = max(columns, min(8 * lanes, lengths[3]))
    (rows,) = largest_box(lengths[2:3], lambda box: fits(box[0], columns))
    grid, pitch = blocking.BlockGrid.over(lengths, (1, 1, rows, columns)), columns + width.span - 1
    slack = 8 * lanes  # the last tile of a plane runs on
    source_plane = (rows + height.span - 1) * pitch
    target_plane = ceil_div(rows * pitch + slack, 16) * 16
    workspace = Workspace(
        Buffers,
        parts,
        # Junk beyond a block's edge could be subnormal numbers, on which arithmetic is slow.
        source=Buffer(packed_size(rows, columns) + slack, dtype, is_zeroed=not is_weight),
        target=Buffer(filters * target_plane, dtype),
        totals=Buffer(prod(_totals_shape(task)) * is_weight, np.float64, is_zeroed=True),
        **dict.fromkeys(
            ("offsets", "slots"), Buffer(max(packed_size(rows, columns) // pitch, filters * rows))
        ),
    )

    source_steps, source_step = steps_of(source_shape, task.operands[0])
    target_steps, target_step = steps_of(
        target_shape, task.operands[1] if is_weight else task.results[0]
    )
    axes = []
    for window, length, *steps in zip(
        windows,
        four_axes(problem.batch, source_shape[2:], 1),
        source_steps,
        target_steps,
        strict=True,
    ):
        before = window.span - 1 - window.before if task.pass_ is Pass.CONV_INPUT else window.before
        axes.append(LineAxis(length, MODES[window.mode], before, window.span - 1, *steps))
    order = -1 if task.pass_ is Pass.CONV_INPUT else 1  # that has the filter mirrored
    taps = (
        np.arange(channels) * depth.size * source_plane,
        np.arange(depth.size)[::order] * source_plane,
        np.arange(height.size)[::order] * height.dilation * pitch,
        np.arange(width.size)[::order] * width.dilation,
    )
    geometry = Geometry(
        blocks=grid.blocks,
        axes=table(axes),
        groups=problem.groups,
        items=grid.total * problem.groups,
        channels=channels,
        filters=filters,
        source_step=source_step,
        target_step=target_step,
        layers=depth.size,
        layer_spacing=depth.dilation,
        pitch=pitch,
        source_plane=source_plane,
        target_plane=target_plane,
        taps=reduce(np.add.outer, taps).ravel(),
    )
    return geometry, workspace


def _lanes(task: Task) -> int:
    return simd.lanes(arrays.sum_dtype(task.results[0].dtype).itemsize)


def _totals_shape(task: Task) -> Shape:
    """For each filter, a vector for each tap and for the spare rows of the last tile."""
    taps, height = prod(task.problem.weight_shape[1:]), simd.tile_height(1)
    return task.problem.out_channels, ceil_div(taps, height) * height, _lanes(task)
