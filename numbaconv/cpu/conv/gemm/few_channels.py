"""The input gradient of a layer with few input channels, such as a network's first.

Those channels alone would leave most lanes of the tile empty. So the product's columns are every
tap of every channel, and its rows are cells of `dy`. Each cell of `dx` then adds up its own taps.
"""

from itertools import accumulate
from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import Extras, Plan, Task
from numbaconv.core.window import Window
from numbaconv.cpu import limits, simd
from numbaconv.cpu.blocks import AXES, Grid, compact_box, four_axes, new_tickets, records, take_job
from numbaconv.cpu.gemm import sweeps
from numbaconv.cpu.gemm.product import ANY_HEIGHT, Panels, multiply
from numbaconv.cpu.gemm.tables import clear_padding, list_cells, list_rows
from numbaconv.cpu.gemm.transfer import gather, scatter
from numbaconv.cpu.gemm.views import Reach, View, round_up, staging_pitch
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.threads import flat_operand, flat_result, parallel

MOST_COLUMNS = 512  # with more, too few cells fit a block, and most of them are its halo
LEAST_DEPTH = 4  # with less, the product is cheaper than adding up the taps

TABLES = 4
OFFSETS, SLOTS, A_ROWS, C_ROWS = range(TABLES)


def suits(task: Task) -> bool:
    problem: ConvProblem = task.problem
    lanes = simd.lanes(arrays.sum_dtype(task.results[0].dtype).itemsize)
    return (
        problem.groups == 1
        and problem.pads_with_zeros
        and problem.in_channels <= lanes * 3 // 4
        and problem.in_channels < prod(problem.weight_shape[1:]) <= MOST_COLUMNS
        and problem.out_channels >= LEAST_DEPTH
    )


@compiled
def add_taps(
    products: np.ndarray,
    windows: np.ndarray,
    taps: np.ndarray,
    sums: np.ndarray,
    slots: np.ndarray,
    bias: np.ndarray,
) -> None:
    """`sums[slots[i]:] = bias + sum over j of products[windows[i] + taps[j]:]`, a vector each."""
    simd.keep_small()
    height, _ = simd.shape_of(simd.zeros(sums, 1, ANY_HEIGHT))
    for row in range(0, len(windows), height):
        tile = simd.add_row(simd.zeros(sums, 1, ANY_HEIGHT), bias)
        for tap in taps:
            tile = simd.add_rows(tile, products[tap:], windows, row)
        simd.store_rows(tile, sums, slots, row)


@parallel
def multiply_and_add(
    part: int,
    dy: np.ndarray,
    dx: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    scratch: np.ndarray,
    scratch_tables: np.ndarray,
    tickets: np.ndarray,
    table: np.ndarray,
    grid: np.ndarray,
    dy_view: np.ndarray,
    dx_view: np.ndarray,
    phases: np.ndarray,
    taps: np.ndarray,
    stage_rows: np.ndarray,
    depth: np.ndarray,
) -> None:
    """Take blocks of `dx` until none is left. `bias` is a vector, then a panel's width of zeros."""
    simd.keep_small()
    sizes, tables, products = table[0], scratch_tables[part], scratch[part]
    offsets, slots, a_rows, c_rows = tables[OFFSETS], tables[SLOTS], tables[A_ROWS], tables[C_ROWS]
    sums, stage, zeros = (
        products[sizes.sums :],
        products[sizes.stage :],
        bias[simd.lanes_of(bias) :],
    )
    while True:
        block = take_job(tickets, part, sizes.blocks)
        if block < 0:
            return
        cells = list_cells(grid, dy_view, block, offsets, slots)
        cells = clear_padding(products, offsets, slots, cells, sizes.columns)
        gather(dy, offsets[:cells], sizes.dy_step, stage, stage_rows, len(depth))
        for column in range(0, sizes.columns, sizes.width):
            b, c = weights[column * len(depth) :], products[column:]
            multiply(
                sizes.vectors, stage, stage_rows[:cells], depth, b, c, slots[:cells], zeros, b[:0]
            )

        cells = list_cells(grid, dx_view, block, offsets, slots)
        if sizes.has_gaps:  # cells that no tap reaches get the bias alone
            add_taps(products, slots[:cells], taps[:0], sums, slots[:cells], bias)
        for phase in range(len(phases)):
            rows = list_rows(grid, dy_view, dx_view, block, phases[phase], a_rows, c_rows)
            own_taps = taps[phases[phase, 0].first_step : phases[phase, 0].last_step]
            add_taps(products, a_rows[:rows], own_taps, sums, c_rows[:rows], bias)
        scatter(dx, offsets[:cells], sizes.dx_step, sums, slots, sizes.channels)


def plan(task: Task, threads: int) -> Plan:
    problem: ConvProblem = task.problem
    dtype = arrays.sum_dtype(task.results[0].dtype)
    filters, channels, lanes = problem.out_channels, problem.in_channels, simd.lanes(dtype.itemsize)
    panels = Panels.fit(1, prod(problem.weight_shape[1:]), dtype)
    reaches = [Reach.backward(window) for window in four_axes(Window(), problem.windows, Window())]
    dy_view = View(problem.output_shape, task.operands[0], reaches, panels.total * panels.width)
    dx_view = View(problem.input_shape, task.results[0], [Reach()] * AXES, lanes)
    pitch = staging_pitch(filters, dtype)
    lengths = four_axes(problem.batch, problem.lengths, 1)
    parts = limits.parts_for(problem.macs, threads)

    def buffer_ends(box: Shape) -> list[int]:
        stage_size = round_up(dy_view.cells(box) * pitch)
        return [*accumulate([dy_view.buffer_size(box), dx_view.buffer_size(box), stage_size])]

    def fits(box: Shape) -> bool:
        is_small = buffer_ends(box)[-1] * dtype.itemsize <= limits.BLOCK_BYTES
        return is_small and (parts == 1 or prod(box) <= prod(lengths) // (4 * parts))

    box = compact_box(lengths, fits, dy_view.cells)
    grid = Grid([range(length) for length in lengths], box)
    sums_start, stage_start, part_size = buffer_ends(box)
    entries = max(dy_view.cells(box), prod(box))
    part_bytes = part_size * dtype.itemsize + TABLES * entries * 8
    parts = min(parts, limits.affordable(part_bytes))

    phases = sweeps.by_phase(reaches, 1)
    dy_table, tap_offsets = dy_view.lay_out(box)
    taps = tap_offsets[phases.tap_order] + phases.tap_order * channels
    sizes = {
        **panels.sizes,
        "blocks": grid.blocks,
        "channels": channels,
        "dy_step": dy_view.channel_step,
        "dx_step": dx_view.channel_step,
        "sums": sums_start,
        "stage": stage_start,
        "has_gaps": phases.accumulate,
    }
    geometry = records(sizes), grid.table, dy_table, dx_view.lay_out(box)[0], phases.table, taps
    stage_tables = np.arange(dy_view.cells(box)) * pitch, np.arange(filters)

    def run(dy: np.ndarray, weight: np.ndarray, *bias_and_dx: np.ndarray, extras: Extras) -> None:
        *given_bias, dx = bias_and_dx
        bias = np.zeros(lanes + panels.width, dtype)
        bias[:channels] = given_bias[0] if given_bias else 0
        operands = flat_operand(dy), flat_result(dx), _pack(weight, panels, dtype), bias
        scratch = arrays.empty((parts, part_size), Format(dtype))
        tables, tickets = np.empty((parts, TABLES, entries), np.int64), new_tickets(parts)
        multiply_and_add(parts, *operands, scratch, tables, tickets, *geometry, *stage_tables)

    return Plan(run, parts * part_bytes + filters * dy_view.pitch * dtype.itemsize)


def _pack(weight: np.ndarray, panels: Panels, dtype: np.dtype) -> np.ndarray:
    """A row for each filter, with the channels of each tap side by side."""
    rows = weight.reshape(*weight.shape[:2], -1).mT.reshape(len(weight), -1)
    packed = arrays.empty((panels.total, len(weight), panels.width), Format(dtype))
    packed[-1] = 0
    for number, panel in enumerate(packed):
        columns = rows[:, number * panels.width : (number + 1) * panels.width]
        panel[:, : columns.shape[1]] = columns
    return packed.ravel()
