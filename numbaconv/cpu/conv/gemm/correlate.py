"""The kernel of the forward pass and of the input gradient: an indirect GEMM.

Both correlate a *source* with the weights, to make a *target*. Along one axis:

    y[o]  = sum over taps t of weight[t] * x[o * stride + t * dilation - padding]
    dx[i] = sum over taps t of weight[t] * dy[(i + padding - t * dilation) / stride], if it divides

Only the tables of offsets differ between the two:

    for each block of target pixels, shared out among the threads:
        pack the source pixels that it needs: through the prologue, padded, with channels innermost
        for each panel of NR target channels:
            C[m, n] = bias[n]
            for each tap group (usually there is one):
                A[m, k] = packed source[a_rows[m] + a_columns[k]]   # pixel m; tap and channel k
                B[k, n] = packed weights[panel]
                C += A @ B                                          # the microkernel
            copy C to the target, through the epilogue; in a margin, add it

An array whose layout already suits the microkernel is used in place, with no copy.
"""

from typing import NamedTuple

from numbaconv.cpu import simd
from numbaconv.cpu.common.blocking import share_before
from numbaconv.cpu.common.epilogue import (
    FlatEpilogue,
    ceiling_of,
    epilogue_from,
    fits_registers,
    is_active,
    no_epilogue,
    scatter_finished,
)
from numbaconv.cpu.common.indirection import BlockView, list_pixels, pack_block
from numbaconv.cpu.common.microkernel import Finish, MatrixA, MatrixC, multiply
from numbaconv.cpu.common.packing import scatter, scatter_add
from numbaconv.cpu.common.panels import Panels, locate_panel
from numbaconv.cpu.conv.gemm.prologue import FlatPrologue, has_prologue, pack_prepared
from numbaconv.cpu.conv.gemm.tap_groups import TapGroups, list_rows
from numbaconv.cpu.runtime.kernel import Flat, Part, Table, parallel, take_jobs


class Prefetch(NamedTuple):
    """While a block is computed, each product prefetches its share of the next block's array."""

    is_of_target: bool  # or else of the source: whichever is much larger
    distance: int  # from one block to the next, in values
    share: int


class Geometry(NamedTuple):
    panels: Panels  # of the target's channels
    job_bounds: Table  # [job + 1]: each job's first item. An item is a panel of a block.
    source: BlockView
    target: BlockView
    tap_groups: TapGroups
    a_columns: Table  # [k]: from a window's corner to each tap and channel
    group_step: int  # in the packed source, between groups of channels
    is_margin: bool  # whether these blocks lie on the padding
    prefetch: Prefetch
    holds_pairs: bool | None  # see `pairs.py`


class Buffers(NamedTuple):
    source: Flat  # [pixel, channel]: the packed block
    sums: Flat  # [pixel, NR]: C
    source_offsets: Table  # [pixel]: its place in the array
    source_slots: Table  # [pixel]: its place in the buffer
    target_offsets: Table
    target_slots: Table
    a_rows: Table  # [m]: where its window starts
    c_rows: Table  # [m]: where its results go


@parallel
def correlate(
    part: Part,
    source: Flat,
    weights: Flat,  # [panel, k, NR]
    biases: Flat,  # [panel, NR]
    target: Flat,
    prologue: FlatPrologue,
    epilogue: FlatEpilogue,
    geometry: Geometry,
    buffers: Buffers,
) -> None:
    simd.keep_small()
    panels, tap_groups = geometry.panels, geometry.tap_groups
    prefetch = geometry.prefetch
    source_view, target_view, a_columns = geometry.source, geometry.target, geometry.a_columns
    offsets, slots, sums = buffers.target_offsets, buffers.target_slots, buffers.sums
    a_rows, c_rows, group_count = buffers.a_rows, buffers.c_rows, len(tap_groups.outputs)
    # An array of another dtype is never used in place, but that branch too must have one type.
    source_as_is, target_as_is = simd.same_type_or(source, sums), simd.same_type_or(target, sums)
    packed = source_as_is if source_view.in_place else buffers.source
    prefetched = target_as_is if prefetch.is_of_target else source_as_is
    is_finished_in_registers = (
        target_view.in_place and fits_registers(epilogue) and not tap_groups.accumulate
    )
    early = epilogue if is_finished_in_registers else no_epilogue(epilogue)
    epilogue = no_epilogue(epilogue) if is_finished_in_registers else epilogue
    needs_pixels = tap_groups.accumulate or is_active(epilogue) or not target_view.in_place
    source_tables = buffers.source_offsets, buffers.source_slots
    last_block, pixels, rows = -1, 0, 0

    for job in take_jobs(part, len(geometry.job_bounds) - 1):
        for item in range(geometry.job_bounds[job], geometry.job_bounds[job + 1]):
            block, panel = item // panels.total, item % panels.total
            is_new, last_block = block != last_block, block
            if is_new and has_prologue(prologue):
                pack_prepared(source, source_view, block, *source_tables, packed, prologue)
            elif is_new and not source_view.in_place:
                pack_block(source, source_view, block, *source_tables, packed)
            if is_new and needs_pixels:
                pixels = list_pixels(target_view, block, offsets, slots)

            channel_group, column, columns = locate_panel(panels, panel)
            first_channel = channel_group * panels.columns + column
            a_values = packed[channel_group * geometry.group_step :]
            bias = biases[panel * panels.width :]
            c_values = target_as_is[first_channel:] if target_view.in_place else sums
            all_rows, nothing = (offsets if target_view.in_place else slots)[:pixels], bias[:0]
            finish = Finish(early.addend[first_channel:], ceiling_of(early))
            if tap_groups.accumulate:  # a product with K = 0 starts every output at the bias
                a, c = (
                    MatrixA(a_values, all_rows, a_columns[:0]),
                    MatrixC(c_values, all_rows),
                )
                multiply(panels.vectors, a, nothing, c, bias, nothing, geometry.holds_pairs, finish)
                bias = nothing  # with no bias, `multiply` adds to C
            next_block = (
                int(len(prefetched) * share_before(target_view.blocks, block)) + prefetch.distance
            )
            for group in range(group_count):
                if is_new or group_count > 1:
                    served = tap_groups.outputs[group]
                    rows = list_rows(source_view, target_view, block, served, a_rows, c_rows)
                first_k, k_stop = tap_groups.k_bounds[group], tap_groups.k_bounds[group + 1]
                a = MatrixA(a_values, a_rows[:rows], a_columns[first_k:k_stop])
                b = weights[(panel * len(a_columns) + first_k) * panels.width :]
                upcoming = prefetched[next_block + (panel * group_count + group) * prefetch.share :]
                c = MatrixC(c_values, c_rows[:rows])
                upcoming = upcoming[: prefetch.share]
                multiply(panels.vectors, a, b, c, bias, upcoming, geometry.holds_pairs, finish)

            step = target_view.channel_step
            results = target[first_channel * step :]
            if geometry.is_margin:
                scatter_add(results, offsets[:pixels], step, sums, slots, columns)
            elif is_active(epilogue):
                own = epilogue_from(epilogue, 0, first_channel)
                scatter_finished(results, offsets[:pixels], c_values, all_rows, columns, own)
            elif not target_view.in_place:
                scatter(results, offsets[:pixels], step, sums, slots, columns)
