"""The weight gradient: the forward product with its two tables exchanged.

The rows are taps and input channels, the depth is outputs, and `b` is the output gradient. The
outputs are cut into slices. Each slice has its own partial sums, which are added in a fixed order.
"""

from itertools import pairwise
from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import Extras, Plan, Task
from numbaconv.core.window import Window, ceil_div
from numbaconv.cpu import limits
from numbaconv.cpu.blocks import AXES, Grid, four_axes, largest_box, new_tickets, records, take_job
from numbaconv.cpu.channel_sum import add_columns, store_bias
from numbaconv.cpu.gemm import sweeps
from numbaconv.cpu.gemm.product import Panels, locate_panel, multiply
from numbaconv.cpu.gemm.tables import list_cells, list_rows, stage_block
from numbaconv.cpu.gemm.transfer import gather
from numbaconv.cpu.gemm.views import Reach, View, crowds_cache, staging_pitch
from numbaconv.cpu.gemm.weights import Packing
from numbaconv.cpu.simd import keep_small, same_type_or, write
from numbaconv.cpu.threads import flat_operand, parallel

# Rounding errors grow with the length of a running sum, so slices are kept to about this length.
LONGEST_SLICE = 2**18
# From this length on, adding a slice's sums to the rest costs next to nothing, if cached.
CHEAP_SLICE = 1500

TABLES = 5
X_OFFSETS, X_SLOTS, DY_OFFSETS, DY_SLOTS, WINDOWS = range(TABLES)


@parallel
def sum_slices(
    part: int,
    x: np.ndarray,
    dy: np.ndarray,
    bias_sums: np.ndarray,
    scratch: np.ndarray,
    scratch_tables: np.ndarray,
    tickets: np.ndarray,
    table: np.ndarray,
    jobs: np.ndarray,
    grid: np.ndarray,
    x_view: np.ndarray,
    dy_view: np.ndarray,
    sweep: np.ndarray,
    taps: np.ndarray,
    panel_rows: np.ndarray,
) -> None:
    """Take jobs until none is left. A job is some panels of one slice's partial sums.

    `scratch` holds the partial sums, and then for each part a row of zeros and two buffers.
    `bias_sums` has a row for each slice, or none if the bias gradient is not wanted.
    """
    keep_small()
    sizes, tables = table[0], scratch_tables[part]
    offsets, slots, windows = tables[X_OFFSETS], tables[X_SLOTS], tables[WINDOWS]
    dy_offsets, dy_slots = tables[DY_OFFSETS], tables[DY_SLOTS]
    zeros = scratch[sizes.buffers + part * (sizes.width + sizes.b_size + sizes.stage_size) :]
    panel_buffer, stage = zeros[sizes.width :], zeros[sizes.width + sizes.b_size :]
    for index in range(sizes.width + (sizes.b_size if sizes.columns % sizes.width else 0)):
        write(zeros, index, 0.0)  # junk in a panel's spare columns could make the arithmetic slow

    while True:
        number = take_job(tickets, part, len(jobs))
        if number < 0:
            return
        job = jobs[number]
        for block in range(job.first_block, job.last_block):
            if not x_view[0].in_place:
                stage_block(x, grid, x_view, block, offsets, slots, stage)
            if not dy_view[0].in_place:
                list_cells(grid, dy_view, block, dy_offsets, dy_slots)
            outputs = list_rows(grid, x_view, dy_view, block, sweep, windows, dy_slots)
            bias = zeros if block == job.first_block else zeros[:0]

            for panel in range(job.first_panel, job.last_panel):
                group, column, columns = locate_panel(sizes, panel)
                a = same_type_or(x, stage) if x_view[0].in_place else stage
                a = a[group * sizes.group_step :]
                if dy_view[0].in_place:
                    b = same_type_or(dy[dy_slots[0] :], stage)
                else:
                    b, channel = panel_buffer, group * sizes.columns + column
                    gradients = dy[channel * sizes.dy_step :]
                    gather(gradients, dy_offsets[:outputs], sizes.dy_step, b, dy_slots, columns)
                c = scratch[(job.slice * sizes.panels + panel) * len(taps) * sizes.width :]
                multiply(
                    sizes.vectors,
                    a,
                    taps,
                    windows[:outputs],
                    b,
                    c,
                    panel_rows[: len(taps)],
                    bias,
                    c[: len(taps) * sizes.width],
                )
                if len(bias_sums):
                    totals = bias_sums[job.slice][group * sizes.columns + column :][:columns]
                    add_columns(totals, b, panel_rows[:outputs])


def plan(task: Task, threads: int) -> Plan:
    problem: ConvProblem = task.problem
    dtype = arrays.sum_dtype(task.results[0].dtype)
    _, channels, *kernel = problem.weight_shape
    panels = Panels.fit(problem.groups, problem.out_channels // problem.groups, dtype)
    packing = Packing(problem, task.results[0], panels, np.arange(prod(kernel)), False, threads)
    x_view, dy_view = _views(task, panels, dtype)
    lengths = four_axes(problem.batch, problem.output_shape[2:], 1)
    parts = limits.parts_for(prod(lengths) * packing.size, threads)
    slices = count_slices(problem, packing, parts, dtype)

    # Every block takes a pass over all the partial sums, so larger blocks pay here.
    room = x_view.block_bytes(dtype.itemsize) * 3 // 2

    def fits(box: Shape) -> bool:
        values = x_view.cells(box) * x_view.pitch + prod(box) * panels.width * panels.groups
        is_short = prod(box) <= min(limits.BLOCK_ROWS, prod(lengths) // slices)
        return is_short and values * dtype.itemsize <= room

    box = largest_box(lengths, fits)
    x_view = x_view.for_box(box, lengths[-1])
    grid = Grid([range(length) for length in lengths], box)
    jobs = list_jobs(np.unique(grid.split(slices)).tolist(), panels.total, parts)
    slices = int(jobs["slice"][-1]) + 1
    buffers = slices * packing.size
    stage_size, b_size = x_view.buffer_size(box), dy_view.buffer_size(box)
    entries = max(x_view.cells(box), prod(box))
    part_size = panels.width + b_size + stage_size
    part_bytes = part_size * dtype.itemsize + TABLES * entries * 8
    parts = min(parts, limits.affordable(part_bytes), len(jobs))

    sizes = {
        **panels.sizes,
        "group_step": channels * x_view.product_channel_step,
        "dy_step": dy_view.channel_step,
        "buffers": buffers,
        "b_size": b_size,
        "stage_size": stage_size,
    }
    x_table, tap_offsets = x_view.lay_out(box)
    taps = x_view.depth(tap_offsets, channels)
    views = x_table, dy_view.lay_out(box)[0], sweeps.by_phase(x_view.reaches, channels).table[0]
    panel_rows = np.arange(max(len(taps), prod(box))) * panels.width
    arguments = records(sizes), jobs, grid.table, *views, taps, panel_rows

    def run(x: np.ndarray, dy: np.ndarray, dweight: np.ndarray, *, extras: Extras) -> None:
        bias_sums = np.zeros((0 if extras.dbias is None else slices, problem.out_channels))
        scratch = arrays.empty((buffers + parts * part_size,), Format(dtype))
        if x_view.by_lines:
            scratch[buffers:].reshape(parts, -1)[:, -stage_size:] = 0
        tables, tickets = np.empty((parts, TABLES, entries), np.int64), new_tickets(parts)
        sum_slices(
            parts,
            flat_operand(x),
            flat_operand(dy),
            bias_sums,
            scratch,
            tables,
            tickets,
            *arguments,
        )
        packing.unpack(scratch[:buffers], dweight)
        store_bias(bias_sums, extras.dbias)

    sums_bytes = buffers * dtype.itemsize + 8 * slices * problem.out_channels
    return Plan(run, sums_bytes + parts * part_bytes, sums_bias=True)


def _views(task: Task, panels: Panels, dtype: np.dtype) -> tuple[View, View]:
    problem: ConvProblem = task.problem
    x_format, dy_format = task.operands
    reaches = [Reach.forward(window) for window in four_axes(Window(), problem.windows, Window())]
    x = View(problem.input_shape, x_format, reaches, staging_pitch(problem.in_channels, dtype))
    is_padded = any(window.before > 0 or window.after > 0 for window in problem.windows)
    # Each step of the product goes to another cell of x, so there the cells' spacing matters.
    x_stays = x.can_stay(dtype) and not is_padded and not crowds_cache(problem.in_channels, dtype)
    dy = View(problem.output_shape, dy_format, [Reach()] * AXES, panels.width)
    is_panel = dy.has_vectors(dtype) and problem.out_channels == panels.width == panels.columns
    return x._replace(in_place=x_stays), dy._replace(in_place=is_panel)


def count_slices(
    problem: ConvProblem, packing: Packing, parts: int, dtype: np.dtype, effort: float = 1
) -> int:
    """More slices mean more sums to add up; fewer, that several threads stage the same input."""
    outputs = prod(problem.output_shape) // problem.out_channels

    def time(slices: int) -> float:
        items_each = ceil_div(slices * packing.panels.total, parts)
        moves = 2 * slices * packing.size + ceil_div(parts, slices) * prod(problem.input_shape)
        return (
            effort * items_each * packing.panel_size * outputs / slices
            + limits.MOVE_COST * moves / parts
        )

    most = limits.affordable(packing.size * dtype.itemsize)
    slices = min(range(1, min(parts, most) + 1), key=time)
    # Where they are cheap, many slices let a fast thread take over from a slow one.
    in_cache = limits.BLOCK_BYTES // (packing.size * dtype.itemsize)
    turns = min(outputs // (slices * CHEAP_SLICE), in_cache, most // slices, 16) if parts > 1 else 1
    turns = max(turns, ceil_div(min(outputs, 2**30), slices * LONGEST_SLICE))
    most += prod(problem.output_shape) // (4 * packing.size)
    return slices * min(turns, most // slices)


def list_jobs(slice_bounds: list[int], panels: int, parts: int) -> np.ndarray:
    """Whole slices if there are enough to go round; otherwise their panels, split evenly."""
    slices = len(slice_bounds) - 1
    cuts = {panels * piece for piece in range(slices + 1)}
    if slices < parts:
        cuts |= {slices * panels * part // parts for part in range(parts)}
    jobs = []
    for start, stop in pairwise(sorted(cuts)):
        piece, panel = divmod(start, panels)
        blocks = {"first_block": slice_bounds[piece], "last_block": slice_bounds[piece + 1]}
        jobs.append(
            {"slice": piece, "first_panel": panel, "last_panel": panel + stop - start} | blocks
        )
    return records(*jobs)
