"""The kernel of the forward pass and of the input gradient.

The product's rows are outputs, its depth is taps and source channels, and `b` is the weights.
"""

import numpy as np

from numbaconv.cpu.blocks import position_of, take_job
from numbaconv.cpu.epilogue import finish
from numbaconv.cpu.gemm.product import locate_panel, multiply
from numbaconv.cpu.gemm.tables import list_cells, list_rows, stage_block
from numbaconv.cpu.gemm.transfer import scatter, scatter_add
from numbaconv.cpu.simd import keep_small, same_type_or
from numbaconv.cpu.threads import parallel

TABLES = 6
SOURCE_OFFSETS, SOURCE_SLOTS, TARGET_OFFSETS, TARGET_SLOTS, A_ROWS, C_ROWS = range(TABLES)


@parallel
def correlate(
    part: int,
    source: np.ndarray,
    target: np.ndarray,
    packed: np.ndarray,
    addend: np.ndarray,
    gate: np.ndarray,
    relu: bool,
    scratch: np.ndarray,
    scratch_tables: np.ndarray,
    tickets: np.ndarray,
    table: np.ndarray,
    bounds: np.ndarray,
    grid: np.ndarray,
    source_view: np.ndarray,
    target_view: np.ndarray,
    sweeps: np.ndarray,
    depth: np.ndarray,
) -> None:
    """Take runs of items until none is left. An item is one panel over one block of outputs.

    `packed` holds the weights, then the bias. `scratch` has two buffers for each part.
    """
    keep_small()
    sizes, tables = table[0], scratch_tables[part]
    offsets, slots = tables[SOURCE_OFFSETS], tables[SOURCE_SLOTS]
    target_offsets, target_slots = tables[TARGET_OFFSETS], tables[TARGET_SLOTS]
    a_rows, c_rows = tables[A_ROWS], tables[C_ROWS]
    stage = scratch[part * (sizes.stage_size + sizes.sums_size) :]
    sums = stage[sizes.stage_size :]
    read_in_place, write_in_place = source_view[0].in_place, target_view[0].in_place
    has_epilogue = relu or len(addend) > 0 or len(gate) > 0
    # Each product prefetches a share of the next block's source or, if that is small, its target.
    streamed = same_type_or(target, stage) if sizes.fetches_target else same_type_or(source, stage)
    listed_block = -1
    outputs = rows = 0

    while True:
        run = take_job(tickets, part, len(bounds) - 1)
        if run < 0:
            return
        for item in range(bounds[run], bounds[run + 1]):
            block, panel = item // sizes.panels, item % sizes.panels
            group, column, columns = locate_panel(sizes, panel)
            first_channel = group * sizes.columns + column
            results = target[first_channel * sizes.target_step :]

            is_new, listed_block = block != listed_block, block
            if is_new and not read_in_place:
                stage_block(source, grid, source_view, block, offsets, slots, stage)
            if is_new and (sizes.accumulates or has_epilogue or not write_in_place):
                outputs = list_cells(grid, target_view, block, target_offsets, target_slots)

            a = same_type_or(source, stage) if read_in_place else stage
            a = a[group * sizes.group_step :]
            c = same_type_or(results, sums) if write_in_place else sums
            origin = int(len(streamed) * position_of(grid, block)) + sizes.advance
            bias = packed[sizes.bias + panel * sizes.width :]
            if sizes.accumulates:  # a product of no depth starts every output at the bias
                every = (target_offsets if write_in_place else target_slots)[:outputs]
                multiply(sizes.vectors, a, every, depth[:0], bias, c, every, bias, a[:0])
            for sweep in range(len(sweeps)):
                if is_new or len(sweeps) > 1:
                    rows = list_rows(
                        grid, source_view, target_view, block, sweeps[sweep], a_rows, c_rows
                    )
                first, last = sweeps[sweep, 0].first_step, sweeps[sweep, 0].last_step
                b = packed[(panel * len(depth) + first) * sizes.width :]
                onward = origin + (panel * len(sweeps) + sweep) * sizes.fetched
                upcoming = streamed[onward:][: sizes.fetched]
                start = bias[:0] if sizes.accumulates else bias
                multiply(
                    sizes.vectors,
                    a,
                    a_rows[:rows],
                    depth[first:last],
                    b,
                    c,
                    c_rows[:rows],
                    start,
                    upcoming,
                )

            written = target_offsets[:outputs]
            if sizes.is_margin:
                scatter_add(results, written, sizes.target_step, sums, target_slots, columns)
            elif has_epilogue:
                epilogue = addend[first_channel:], gate[first_channel:], relu
                finish(
                    results,
                    written,
                    c,
                    written if write_in_place else target_slots,
                    columns,
                    epilogue,
                )
            elif not write_in_place:
                scatter(results, written, sizes.target_step, sums, target_slots, columns)
