"""Plan the weight gradient: the splits, the blocks and the buffers."""

from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import Extras, Plan, Task
from numbaconv.core.window import Window
from numbaconv.cpu.common import split_k
from numbaconv.cpu.common.blocking import AXES, BlockGrid, four_axes, largest_box
from numbaconv.cpu.common.panels import Panels, WeightPacking
from numbaconv.cpu.common.views import SAME_PIXEL, Access, ArrayView, crowds_cache, pitch_for
from numbaconv.cpu.conv.gemm import tap_groups
from numbaconv.cpu.conv.gemm.weight_gradient import Buffers, Geometry, sum_splits
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.launch import Launch, flat_operand
from numbaconv.cpu.runtime.workspace import Buffer, Workspace


def plan(task: Task, threads: int) -> Plan:
    problem: ConvProblem = task.problem
    dtype = arrays.sum_dtype(task.results[0].dtype)
    _, channels, *kernel = problem.weight_shape
    panels = Panels.fit(problem.groups, problem.out_channels // problem.groups, dtype)
    packing = WeightPacking(task, panels, np.arange(prod(kernel)), threads)
    x, dy = _views(task, panels, dtype)
    lengths = four_axes(problem.batch, problem.output_shape[2:], 1)
    parts = limits.parts_for(prod(lengths) * packing.size, threads)
    splits = split_k.count_splits(task, packing, parts)

    # Every block takes a pass over all the partial sums, so larger blocks pay here.
    room = x.block_bytes(dtype.itemsize) * 3 // 2

    def fits(box: Shape) -> bool:
        values = x.pixels(box) * x.pitch + prod(box) * panels.width * problem.groups
        is_short = prod(box) <= min(limits.BLOCK_ROWS, prod(lengths) // splits)
        return is_short and values * dtype.itemsize <= room

    box = largest_box(lengths, fits)
    x, grid = x.with_line_copies(box, lengths[-1]), BlockGrid.over(lengths, box)
    jobs = split_k.list_jobs(grid, splits, panels.total, parts)
    workspace = Workspace(
        Buffers,
        min(parts, len(jobs)),
        x=Buffer(x.buffer_size(box), dtype, is_zeroed=x.by_lines),
        dy=Buffer(dy.buffer_size(box), dtype, is_zeroed=panels.is_ragged),
        zeros=Buffer(panels.width, dtype, is_zeroed=True),
        **dict.fromkeys(("x_offsets", "x_slots"), Buffer(x.pixels(box))),
        **dict.fromkeys(("dy_offsets", "dy_slots", "windows"), Buffer(prod(box))),
    )
    x_view, tap_offsets = x.lay_out(grid)
    a_rows = x.window_offsets(tap_offsets, channels)
    geometry = Geometry(
        panels=panels,
        jobs=jobs,
        x=x_view,
        dy=dy.lay_out(grid)[0],
        all_outputs=tap_groups.by_phase(x.accesses, channels).outputs[0],
        a_rows=a_rows,
        panel_rows=np.arange(max(len(a_rows), prod(box))) * panels.width,
        group_step=channels * x.packed_channel_step,
        holds_pairs=task.holds_pairs or None,
    )
    launch, partial_sums = (
        Launch(sum_splits, geometry, workspace),
        split_k.Splits(task, packing, jobs),
    )

    def run(x: np.ndarray, dy: np.ndarray, dweight: np.ndarray, *, extras: Extras) -> None:
        sums = partial_sums.allocate(x, extras)
        launch(flat_operand(x), flat_operand(dy), sums)
        partial_sums.add_up(sums, dweight, extras)

    return Plan(run, partial_sums.bytes + workspace.bytes, sums_bias=True)


def _views(task: Task, panels: Panels, dtype: np.dtype) -> tuple[ArrayView, ArrayView]:
    problem: ConvProblem = task.problem
    x_format, dy_format = task.operands
    accesses = [*map(Access.forward, four_axes(Window(), problem.windows, Window()))]
    x = ArrayView(problem.input_shape, x_format, accesses, pitch_for(problem.in_channels, dtype))
    is_padded = any(window.before > 0 or window.after > 0 for window in problem.windows)
    # Each step along K goes to another pixel of x, so there the pixels' spacing matters.
    x_in_place = (
        x.is_readable(dtype) and not is_padded and not crowds_cache(problem.in_channels, dtype)
    )
    dy = ArrayView(problem.output_shape, dy_format, [SAME_PIXEL] * AXES, panels.width)
    dy_in_place = (
        dy.has_vectors_of(dtype) and problem.out_channels == panels.width == panels.columns
    )
    return x._replace(in_place=x_in_place), dy._replace(in_place=dy_in_place)
