"""The kernel of the forward pass and of the input gradient.

The product's rows are outputs, its depth is taps and source channels, and `b` is the weights.
"""

import numpy as np

from numbaconv.cpu.blocks import AXES
from numbaconv.cpu.gemm.product import locate_panel, multiply
from numbaconv.cpu.gemm.tables import clear_padding, list_cells, list_rows
from numbaconv.cpu.gemm.transfer import gather, scatter, scatter_add
from numbaconv.cpu.simd import same_type_or
from numbaconv.cpu.threads import parallel

# The rows of a part's scratch tables.
TABLES = 7
SOURCE_OFFSETS, SOURCE_SLOTS, TARGET_OFFSETS, TARGET_SLOTS, A_ROWS, C_ROWS, PHASE_ENDS = range(7)


@parallel
def correlate(
    part: int,
    source: np.ndarray,
    target: np.ndarray,
    scratch: np.ndarray,
    scratch_tables: np.ndarray,
    table: np.ndarray,
    bounds: np.ndarray,
    grid: np.ndarray,
    source_view: np.ndarray,
    target_view: np.ndarray,
    phases: np.ndarray,
    depth: np.ndarray,
) -> None:
    """Compute this part's items, each one panel of channels over one block of outputs.

    `scratch` holds the packed weights, the bias, and then two buffers for each part.
    A row of `phases` is a phase for each axis, then the range of `depth` that it uses.
    """
    sizes, tables = table[0], scratch_tables[part]
    offsets, slots = tables[SOURCE_OFFSETS], tables[SOURCE_SLOTS]
    target_offsets, target_slots = tables[TARGET_OFFSETS], tables[TARGET_SLOTS]
    a_rows, c_rows, phase_ends = tables[A_ROWS], tables[C_ROWS], tables[PHASE_ENDS]
    stage = scratch[sizes.buffers + part * (sizes.stage_size + sizes.sums_size) :]
    sums = stage[sizes.stage_size :]
    read_in_place, write_in_place = source_view[0].in_place, target_view[0].in_place
    staged = outputs = 0

    for item in range(bounds[part], bounds[part + 1]):
        block, panel = item // sizes.panels, item % sizes.panels
        group, column, columns = locate_panel(sizes, panel)
        is_first = item == bounds[part]

        if is_first or panel == 0:
            if not read_in_place:
                staged = list_cells(grid, source_view, block, offsets, slots)
                staged = clear_padding(stage, offsets, slots, staged, sizes.channels)
            if sizes.has_gaps or not write_in_place:
                outputs = list_cells(grid, target_view, block, target_offsets, target_slots)
            end = 0
            for phase in range(len(phases)):
                rows = a_rows[end:], c_rows[end:]
                end += list_rows(grid, source_view, target_view, block, phases[phase], *rows)
                phase_ends[phase] = end

        inputs = source[group * sizes.channels * sizes.source_channel_step :]
        if (is_first or column == 0) and not read_in_place:
            gather(
                inputs, offsets[:staged], sizes.source_channel_step, stage, slots, sizes.channels
            )

        results = target[(group * sizes.columns + column) * sizes.target_channel_step :]
        a = same_type_or(inputs, stage) if read_in_place else stage
        c = same_type_or(results, sums) if write_in_place else sums
        bias = scratch[sizes.bias + panel * sizes.width :]
        if sizes.has_gaps:
            # Outputs that no tap reaches get a product of no depth: the bias alone.
            every = (target_offsets if write_in_place else target_slots)[:outputs]
            multiply(sizes.vectors, a, every, depth[:0], bias, c, every, bias, False)
        start = 0
        for phase in range(len(phases)):
            first, last, end = phases[phase, AXES], phases[phase, AXES + 1], phase_ends[phase]
            b = scratch[(panel * len(depth) + first) * sizes.width :]
            taps = depth[first:last]
            multiply(
                sizes.vectors, a, a_rows[start:end], taps, b, c, c_rows[start:end], bias, False
            )
            start = end

        written = results, target_offsets[:outputs], sizes.target_channel_step
        if sizes.is_margin:
            scatter_add(*written, sums, target_slots, columns)
        elif not write_in_place:
            scatter(*written, sums, target_slots, columns)
