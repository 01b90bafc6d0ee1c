"""The input gradient of a layer with few input channels, such as a network's first.

Those channels alone would leave most lanes of the microkernel empty. So its columns are every tap
of every channel instead, and the taps are added up afterwards. This is GEMM followed by col2im:

    for each block of dx, shared out among the threads:
        pack the pixels of dy that reach it
        products[dy pixel, tap, channel] = dy[dy pixel, :] @ weight[:, channel, tap]
        for each stride phase, and each of its pixels of dx:
            dx[pixel, :] = bias + the sum over its taps of products[dy pixel of the tap, tap, :]
"""

from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.core.window import Window
from numbaconv.cpu import simd
from numbaconv.cpu.common.blocking import AXES, BlockGrid, compact_box, four_axes
from numbaconv.cpu.common.indirection import BlockView, clear_padding, list_pixels
from numbaconv.cpu.common.microkernel import FULL_MR, MatrixA, MatrixC, multiply
from numbaconv.cpu.common.packing import gather, scatter
from numbaconv.cpu.common.panels import Panels
from numbaconv.cpu.common.views import SAME_PIXEL, Access, ArrayView, pitch_for
from numbaconv.cpu.conv.gemm.tap_groups import TapGroups, by_phase, list_rows
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.kernel import Flat, Part, Table, compiled, parallel, take_jobs
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result
from numbaconv.cpu.runtime.workspace import Buffer, Workspace

MOST_COLUMNS = 512  # with more, too few pixels fit a block, and most of them are its halo
LEAST_K = 4  # with less, the product is cheaper than adding up the taps


class Geometry(NamedTuple):
    block_count: int
    channels: int  # of dx
    panels: Panels  # of the taps and channels
    dy: BlockView  # its slots are those of the pixels' rows in `Buffers.products`
    dx: BlockView
    phases: TapGroups
    taps: Table  # [tap], by phase: from a window's corner in `products` to its channel 0
    a_rows: Table  # [pixel]: its place in the packed dy
    a_columns: Table  # [output channel]


class Buffers(NamedTuple):
    products: Flat  # [dy pixel, tap, channel]
    sums: Flat  # [dx pixel, lane]
    dy: Flat  # [pixel, channel]: the packed block
    zeros: Flat  # [NR]
    offsets: Table  # [pixel]: its place in dy, and later in dx
    slots: Table  # [pixel]: its place in `products`, and later in `sums`
    windows: Table  # [pixel of a phase]: where its window starts in `products`
    phase_slots: Table  # [pixel of a phase]: its place in `sums`


@compiled
def add_taps(terms: MatrixA, sums: MatrixC, bias: Flat) -> None:
    """`sums[m] = bias + the sum over k of terms[m, k]`, where each of those is a vector."""
    simd.keep_small()
    height, _ = simd.shape_of(simd.zeros(bias, 1, FULL_MR))
    for row in range(0, len(terms.rows), height):
        tile = simd.add_row(simd.zeros(bias, 1, FULL_MR), bias)
        for tap in terms.columns:
            tile = simd.add_rows(tile, terms.values[tap:], terms.rows, row)
        simd.store_rows(tile, sums.values, sums.rows, row)


@parallel
def multiply_and_add(
    part: Part, dy: Flat, weights: Flat, bias: Flat, dx: Flat, geometry: Geometry, buffers: Buffers
) -> None:
    simd.keep_small()
    panels, phases = geometry.panels, geometry.phases
    filters = len(geometry.a_columns)
    products, sums, offsets, slots = buffers.products, buffers.sums, buffers.offsets, buffers.slots
    windows, phase_slots = buffers.windows, buffers.phase_slots
    for block in take_jobs(part, geometry.block_count):
        pixels = list_pixels(geometry.dy, block, offsets, slots)
        pixels = clear_padding(products, offsets, slots, pixels, panels.columns)
        gather(dy, offsets[:pixels], geometry.dy.channel_step, buffers.dy, geometry.a_rows, filters)
        a = MatrixA(buffers.dy, geometry.a_rows[:pixels], geometry.a_columns)
        for column in range(0, panels.columns, panels.width):
            b, c = weights[column * filters :], MatrixC(products[column:], slots[:pixels])
            multiply(panels.vectors, a, b, c, buffers.zeros, b[:0])

        pixels = list_pixels(geometry.dx, block, offsets, slots)
        if phases.accumulate:  # pixels that no tap reaches get the bias alone
            every = slots[:pixels]
            add_taps(MatrixA(products, every, every[:0]), MatrixC(sums, every), bias)
        for phase in range(len(phases.outputs)):
            served = phases.outputs[phase]
            rows = list_rows(geometry.dy, geometry.dx, block, served, windows, phase_slots)
            taps = geometry.taps[phases.k_bounds[phase] : phases.k_bounds[phase + 1]]
            add_taps(
                MatrixA(products, windows[:rows], taps), MatrixC(sums, phase_slots[:rows]), bias
            )
        scatter(dx, offsets[:pixels], geometry.dx.channel_step, sums, slots, geometry.channels)


def suits(task: Task) -> bool:
    problem: ConvProblem = task.problem
    lanes = simd.lanes(arrays.sum_dtype(task.results[0].dtype).itemsize)
    are_apart = all(window.span <= window.stride for window in problem.windows)  # so, no halo
    return (
        task.pass_ is Pass.CONV_INPUT
        and problem.groups == 1
        and problem.pads_with_zeros
        and problem.in_channels <= lanes * 3 // 4
        and problem.in_channels
        < prod(problem.weight_shape[1:])
        <= MOST_COLUMNS * (8 if are_apart else 1)
        and problem.out_channels >= LEAST_K
    )


def plan(task: Task, threads: int) -> Plan:
    problem: ConvProblem = task.problem
    dtype = arrays.sum_dtype(task.results[0].dtype)
    filters, channels, lanes = problem.out_channels, problem.in_channels, simd.lanes(dtype.itemsize)
    panels = Panels.fit(1, prod(problem.weight_shape[1:]), dtype)
    accesses = [*map(Access.backward, four_axes(Window(), problem.windows, Window()))]
    dy = ArrayView(problem.output_shape, task.operands[0], accesses, panels.total * panels.width)
    dx = ArrayView(problem.input_shape, task.results[0], [SAME_PIXEL] * AXES, lanes)
    pitch, lengths = pitch_for(filters, dtype), four_axes(problem.batch, problem.lengths, 1)
    parts = limits.parts_for(problem.macs, threads)

    def fits(box: Shape) -> bool:
        values = dy.pixels(box) * (dy.pitch + pitch) + dx.buffer_size(box)
        is_shared = parts == 1 or prod(box) <= prod(lengths) // (4 * parts)
        return is_shared and values * dtype.itemsize <= limits.BLOCK_BYTES

    box = compact_box(lengths, fits, dy.pixels)
    workspace = Workspace(
        Buffers,
        parts,
        products=Buffer(dy.buffer_size(box) + lanes, dtype),  # the last tap's vector runs on
        sums=Buffer(dx.buffer_size(box), dtype),
        dy=Buffer(dy.pixels(box) * pitch, dtype),
        zeros=Buffer(panels.width, dtype, is_zeroed=True),
        **dict.fromkeys(("offsets", "slots"), Buffer(max(dy.pixels(box), prod(box)))),
        **dict.fromkeys(("windows", "phase_slots"), Buffer(prod(box))),
    )
    grid, phases = BlockGrid.over(lengths, box), by_phase(accesses, 1)
    (dy_view, tap_offsets), (dx_view, _) = dy.lay_out(grid), dx.lay_out(grid)
    taps = tap_offsets[phases.tap_order] + phases.tap_order * channels
    a_tables = np.arange(dy.pixels(box)) * pitch, np.arange(filters)
    geometry = Geometry(grid.total, channels, panels, dy_view, dx_view, phases, taps, *a_tables)
    launch = Launch(multiply_and_add, geometry, workspace)

    def pack(weight: np.ndarray, bias: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Panels with a row for each output channel, and the channels of each tap side by side."""
        rows = weight.reshape(filters, channels, -1).mT.reshape(filters, -1)
        packed = arrays.empty_beside(weight, (panels.total, filters, panels.width), Format(dtype))
        biases = arrays.empty_beside(weight, (lanes,), Format(dtype))
        packed[-1] = biases[...] = 0
        if bias is not None:
            biases[:channels] = bias
        for number in range(panels.total):
            columns = rows[:, number * panels.width : (number + 1) * panels.width]
            packed[number, :, : columns.shape[1]] = columns
        return packed.ravel(), biases

    def run(*given: np.ndarray, extras: Extras) -> None:
        source, *weight_and_bias, target = given
        packed = extras.cached(("few channels", dtype), lambda: pack(*weight_and_bias))
        launch(flat_operand(source), *packed, flat_result(target))

    return Plan(run, workspace.bytes + filters * dy.pitch * dtype.itemsize)
