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
from numbaconv.cpu.gemm.product import DEPTH_BLOCK, Panels, locate_panel, multiply
from numbaconv.cpu.gemm.tables import clear_padding, list_cells, list_rows
from numbaconv.cpu.gemm.transfer import gather
from numbaconv.cpu.gemm.views import Reach, View, staging_pitch
from numbaconv.cpu.gemm.weights import Packing
from numbaconv.cpu.limits import BLOCK_BYTES, SMALLEST_PART, affordable
from numbaconv.cpu.simd import write
from numbaconv.cpu.threads import flat_operand, parallel, parts_for
from numbaconv.problem import ConvProblem, Shape
from numbaconv.window import Window, ceil_div

# Rounding errors grow with the length of a running sum, so no slice has more outputs than this.
LONGEST_SLICE = 2**18
# Moving a value between caches takes about as long as this many multiply-adds.
MOVE_COST = 16

TABLES = 6
X_OFFSETS, X_SLOTS, DY_OFFSETS, DY_SLOTS, WINDOWS, PHASE = range(TABLES)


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
    taps: np.ndarray,
    panel_rows: np.ndarray,
) -> None:
    """Compute this part's items, each one panel of one slice's partial sums.

    `scratch` holds the partial sums, and then for each part a row of zeros and two buffers.
    """
    sizes, tables = table[0], scratch_tables[part]
    offsets, slots, windows = tables[X_OFFSETS], tables[X_SLOTS], tables[WINDOWS]
    dy_offsets, dy_slots, only_phase = tables[DY_OFFSETS], tables[DY_SLOTS], tables[PHASE]
    zeros = scratch[sizes.buffers + part * (sizes.width + sizes.b_size + sizes.stage_size) :]
    b = zeros[sizes.width :]
    stage = b[sizes.b_size :]
    for index in range(sizes.width + sizes.b_size):
        write(zeros, index, 0.0)
    for axis in range(AXES):
        only_phase[axis] = 0

    items = (len(slice_bounds) - 1) * sizes.panels
    start, stop = items * part // sizes.parts, items * (part + 1) // sizes.parts
    for piece in range(start // sizes.panels, (stop - 1) // sizes.panels + 1):
        first_panel = max(start - piece * sizes.panels, 0)
        for block in range(slice_bounds[piece], slice_bounds[piece + 1]):
            staged = list_cells(grid, x_view, block, offsets, slots)
            staged = clear_padding(stage, offsets, slots, staged, sizes.channels)
            list_cells(grid, dy_view, block, dy_offsets, dy_slots)
            outputs = list_rows(grid, x_view, dy_view, block, only_phase, windows, dy_slots)
            is_later = block > slice_bounds[piece]

            for panel in range(first_panel, min(stop - piece * sizes.panels, sizes.panels)):
                group, column, columns = locate_panel(sizes, panel)
                if panel == first_panel or column == 0:
                    inputs = x[group * sizes.channels * sizes.x_channel_step :]
                    step = sizes.x_channel_step
                    gather(inputs, offsets[:staged], step, stage, slots, sizes.channels)
                gradients = dy[(group * sizes.columns + column) * sizes.dy_channel_step :]
                gather(gradients, dy_offsets[:outputs], sizes.dy_channel_step, b, dy_slots, columns)
                c = scratch[(piece * sizes.panels + panel) * len(taps) * sizes.width :]
                depth = windows[:outputs]
                multiply(sizes.vectors, stage, taps, depth, b, c, panel_rows, zeros, is_later)


def plan(task: Task, threads: int) -> Plan:
    problem: ConvProblem = task.problem
    (x_format, dy_format), (weight_format,) = task.operands, task.results
    dtype = arrays.sum_dtype(weight_format.dtype)
    _, channels, *kernel = problem.weight_shape
    panels = Panels.fit(problem.groups, problem.out_channels // problem.groups, dtype)
    packing = Packing(problem, weight_format, panels, np.arange(prod(kernel)), False, threads)
    reaches = [Reach.forward(window) for window in four_axes(Window(), problem.windows, Window())]
    x_view = View(problem.input_shape, x_format, reaches, staging_pitch(channels, dtype))
    dy_view = View(problem.output_shape, dy_format, [Reach()] * AXES, panels.width)

    lengths = four_axes(problem.batch, problem.output_shape[2:], 1)
    parts = parts_for(prod(lengths) * packing.size, SMALLEST_PART, threads)
    slices = _count_slices(problem, packing, parts, dtype)
    most_outputs = min(DEPTH_BLOCK, prod(lengths) // slices)

    def fits(box: Shape) -> bool:
        values = x_view.buffer_size(box) + dy_view.buffer_size(box)
        return prod(box) <= most_outputs and values * dtype.itemsize <= BLOCK_BYTES

    box = largest_box(lengths, fits)
    grid = Grid([range(length) for length in lengths], box)
    slice_bounds = np.unique(grid.split(slices))
    buffers = (len(slice_bounds) - 1) * packing.size
    stage_size, b_size = x_view.buffer_size(box), dy_view.buffer_size(box)
    entries = max(x_view.cells(box), prod(box), AXES)
    part_size = panels.width + b_size + stage_size
    part_bytes = part_size * dtype.itemsize + TABLES * entries * 8
    parts = min(parts, affordable(part_bytes), buffers // packing.panel_size)

    sizes = {
        **panels.sizes,
        "parts": parts,
        "channels": channels,
        "x_channel_step": x_view.channel_step,
        "dy_channel_step": dy_view.channel_step,
        "buffers": buffers,
        "b_size": b_size,
        "stage_size": stage_size,
    }
    x_table, tap_offsets = x_view.lay_out(box)
    taps = np.add.outer(tap_offsets, np.arange(channels)).ravel()
    views = x_table, dy_view.lay_out(box)[0]
    panel_rows = np.arange(len(taps)) * panels.width
    arguments = records(sizes), slice_bounds, grid.table, *views, taps, panel_rows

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
