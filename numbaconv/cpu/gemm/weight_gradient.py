"""The weight gradient: the forward product with its two tables exchanged.

The rows are taps and input channels, the depth is outputs, and `b` is the output gradient. The
outputs are cut into slices. Each slice has its own partial sums, which are added in a fixed order.
"""

from math import prod

import numpy as np

from numbaconv import arrays
from numbaconv.algorithm import Plan, Task
from numbaconv.arrays import Format
from numbaconv.cpu.blocks import AXES, Grid, four_axes, largest_box, records
from numbaconv.cpu.gemm import sweeps
from numbaconv.cpu.gemm.product import Panels, locate_panel, multiply
from numbaconv.cpu.gemm.tables import clear_padding, list_cells, list_rows
from numbaconv.cpu.gemm.transfer import gather
from numbaconv.cpu.gemm.views import Reach, View, staging_pitch
from numbaconv.cpu.gemm.weights import Packing
from numbaconv.cpu.limits import BLOCK_BYTES, BLOCK_ROWS, SMALLEST_PART, affordable
from numbaconv.cpu.simd import keep_small, same_type_or, write
from numbaconv.cpu.threads import flat_operand, parallel, parts_for
from numbaconv.problem import ConvProblem, Shape
from numbaconv.window import Window, ceil_div

# Rounding errors grow with the length of a running sum, so no slice has more outputs than this.
LONGEST_SLICE = 2**18
# Moving a value between caches takes about as long as this many multiply-adds.
MOVE_COST = 16

TABLES = 5
X_OFFSETS, X_SLOTS, DY_OFFSETS, DY_SLOTS, WINDOWS = range(TABLES)


@parallel
def sum_slices(
    part: int,
    x: np.ndarray,
    dy: np.ndarray,
    scratch: np.ndarray,
    scratch_tables: np.ndarray,
    table: np.ndarray,
    slice_bounds: np.ndarray,
    grid: np.ndarray,
    x_view: np.ndarray,
    dy_view: np.ndarray,
    sweep: np.ndarray,
    taps: np.ndarray,
    panel_rows: np.ndarray,
) -> None:
    """Compute this part's items, each one panel of one slice's partial sums.

    `scratch` holds the partial sums, and then for each part a row of zeros and two buffers.
    """
    keep_small()
    sizes, tables = table[0], scratch_tables[part]
    offsets, slots, windows = tables[X_OFFSETS], tables[X_SLOTS], tables[WINDOWS]
    dy_offsets, dy_slots = tables[DY_OFFSETS], tables[DY_SLOTS]
    zeros = scratch[sizes.buffers + part * (sizes.width + sizes.b_size + sizes.stage_size) :]
    b = zeros[sizes.width :]
    stage = b[sizes.b_size :]
    for index in range(sizes.width + sizes.b_size):
        write(zeros, index, 0.0)
    in_place, cells = x_view[0].in_place, 0

    items = (len(slice_bounds) - 1) * sizes.panels
    start, stop = items * part // sizes.parts, items * (part + 1) // sizes.parts
    for piece in range(start // sizes.panels, (stop - 1) // sizes.panels + 1):
        first_panel = max(start - piece * sizes.panels, 0)
        for block in range(slice_bounds[piece], slice_bounds[piece + 1]):
            if not in_place:
                cells = list_cells(grid, x_view, block, offsets, slots)
                cells = clear_padding(stage, offsets, slots, cells, sizes.channels)
            list_cells(grid, dy_view, block, dy_offsets, dy_slots)
            outputs = list_rows(grid, x_view, dy_view, block, sweep, windows, dy_slots)
            bias = zeros if block == slice_bounds[piece] else zeros[:0]

            for panel in range(first_panel, min(stop - piece * sizes.panels, sizes.panels)):
                group, column, columns = locate_panel(sizes, panel)
                inputs = x[group * sizes.channels * sizes.x_step :]
                if (panel == first_panel or column == 0) and not in_place:
                    gather(inputs, offsets[:cells], sizes.x_step, stage, slots, sizes.channels)
                a = same_type_or(inputs, stage) if in_place else stage
                gradients = dy[(group * sizes.columns + column) * sizes.dy_step :]
                gather(gradients, dy_offsets[:outputs], sizes.dy_step, b, dy_slots, columns)
                c = scratch[(piece * sizes.panels + panel) * len(taps) * sizes.width :]
                multiply(sizes.vectors, a, taps, windows[:outputs], b, c, panel_rows, bias)


def plan(task: Task, threads: int) -> Plan:
    problem: ConvProblem = task.problem
    (x_format, dy_format), (weight_format,) = task.operands, task.results
    dtype = arrays.sum_dtype(weight_format.dtype)
    _, channels, *kernel = problem.weight_shape
    panels = Panels.fit(problem.groups, problem.out_channels // problem.groups, dtype)
    packing = Packing(problem, weight_format, panels, np.arange(prod(kernel)), False, threads)
    reaches = [Reach.forward(window) for window in four_axes(Window(), problem.windows, Window())]
    x_view = View(problem.input_shape, x_format, reaches, staging_pitch(channels, dtype))
    is_padded = any(window.before > 0 or window.after > 0 for window in problem.windows)
    crowds_cache = problem.in_channels >= 128
    x_view = x_view._replace(in_place=x_view.can_stay(dtype, channels) and not (is_padded or crowds_cache))
    dy_view = View(problem.output_shape, dy_format, [Reach()] * AXES, panels.width)

    lengths = four_axes(problem.batch, problem.output_shape[2:], 1)
    parts = parts_for(prod(lengths) * packing.size, SMALLEST_PART, threads)
    slices = _count_slices(problem, packing, parts, dtype)
    most_outputs = min(BLOCK_ROWS, prod(lengths) // slices // 4 if slices > 1 else BLOCK_ROWS)

    def fits(box: Shape) -> bool:
        values = x_view.cells(box) * x_view.pitch + dy_view.buffer_size(box)
        return prod(box) <= most_outputs and values * dtype.itemsize <= BLOCK_BYTES

    box = largest_box(lengths, fits)
    grid = Grid([range(length) for length in lengths], box)
    slice_bounds = np.unique(grid.split(slices))
    buffers = (len(slice_bounds) - 1) * packing.size
    stage_size, b_size = x_view.buffer_size(box), dy_view.buffer_size(box)
    entries = max(x_view.cells(box), prod(box))
    part_size = panels.width + b_size + stage_size
    part_bytes = part_size * dtype.itemsize + TABLES * entries * 8
    parts = min(parts, affordable(part_bytes), buffers // packing.panel_size)

    sizes = {
        **panels.sizes,
        "parts": parts,
        "channels": channels,
        "x_step": x_view.channel_step,
        "dy_step": dy_view.channel_step,
        "buffers": buffers,
        "b_size": b_size,
        "stage_size": stage_size,
    }
    x_table, tap_offsets = x_view.lay_out(box)
    taps = x_view.depth(tap_offsets, channels)
    views = x_table, dy_view.lay_out(box)[0]
    sweep = sweeps.by_phase(reaches, channels).table[0]
    panel_rows = np.arange(len(taps)) * panels.width
    arguments = records(sizes), slice_bounds, grid.table, *views, sweep, taps, panel_rows

    def run(x: np.ndarray, dy: np.ndarray, dweight: np.ndarray) -> None:
        scratch = arrays.empty((buffers + parts * part_size,), Format(dtype))
        tables = np.empty((parts, TABLES, entries), np.int64)
        sum_slices(parts, flat_operand(x), flat_operand(dy), scratch, tables, *arguments)
        packing.unpack(scratch[:buffers], dweight)

    return Plan(run, buffers * dtype.itemsize + parts * part_bytes)


def _count_slices(problem: ConvProblem, packing: Packing, parts: int, dtype: np.dtype) -> int:
    """More slices mean more sums to add up; fewer, that several threads stage the same input."""
    outputs = prod(problem.output_shape) // problem.out_channels
    panels = packing.panels

    def time(slices: int) -> float:
        multiply_adds = (
            ceil_div(slices * panels.total, parts) * packing.panel_size * outputs / slices
        )
        stagings = ceil_div(parts, slices * panels.groups)
        moves = 2 * slices * packing.size + stagings * prod(problem.input_shape)
        return multiply_adds + MOVE_COST * moves / parts

    most = affordable(packing.size * dtype.itemsize)
    slices = min(range(1, min(parts, most) + 1), key=time)
    most += prod(problem.output_shape) // (2 * packing.size)
    return slices * min(ceil_div(outputs, slices * LONGEST_SLICE), most // slices)
