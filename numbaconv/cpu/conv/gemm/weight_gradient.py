"""The kernel of the weight gradient: the forward product, with the two tables of `A` exchanged.

    for each split of the output pixels (split-K), shared out among the threads:
        for each of its blocks:
            pack the pixels of x that the block needs
            for each panel of NR output channels:
                A[m, k] = packed x[a_rows[m] + windows[k]]      # tap and channel m; pixel k
                B[k, n] = dy[pixel k, channel n], packed
                sums.weights[split, panel] += A @ B             # the microkernel
                sums.bias[split, panel] += the sum of B's rows

`common/split_k.py` then adds up the splits, in order, into `dweight` and `dbias`.
"""

from collections.abc import Sequence
from typing import NamedTuple

from numbaconv.cpu import simd
from numbaconv.cpu.common.indirection import BlockView, list_pixels, pack_block
from numbaconv.cpu.common.microkernel import MatrixA, MatrixC, multiply
from numbaconv.cpu.common.packing import gather
from numbaconv.cpu.common.panels import Panels, locate_panel
from numbaconv.cpu.common.split_k import Job, PartialSums, add_columns
from numbaconv.cpu.conv.gemm.tap_groups import ServedOutputs, list_rows
from numbaconv.cpu.runtime.kernel import Flat, Part, Table, parallel, take_jobs


class Geometry(NamedTuple):
    panels: Panels  # of the output channels
    jobs: Sequence[Job]
    x: BlockView
    dy: BlockView
    all_outputs: Sequence[ServedOutputs]  # the one tap group
    a_rows: Table  # [m]: from a window's corner to each tap and channel
    panel_rows: Table  # multiples of NR: where each row of B, or of C, starts
    group_step: int  # in the packed x, between groups of channels
    holds_pairs: bool | None  # see `pairs.py`


class Buffers(NamedTuple):
    x: Flat  # [pixel, channel]: the packed block
    dy: Flat  # [k, NR]: B
    zeros: Flat  # [NR]: the bias with which a split's sums start
    x_offsets: Table  # [pixel]: its place in the array
    x_slots: Table  # [pixel]: its place in the buffer
    dy_offsets: Table
    dy_slots: Table
    windows: Table  # [k]: where each output pixel's window starts


@parallel
def sum_splits(
    part: Part, x: Flat, dy: Flat, sums: PartialSums, geometry: Geometry, buffers: Buffers
) -> None:
    simd.keep_small()
    panels, a_rows = geometry.panels, geometry.a_rows
    dy_offsets, dy_slots, dy_step = buffers.dy_offsets, buffers.dy_slots, geometry.dy.channel_step
    packed_x = simd.same_type_or(x, buffers.x) if geometry.x.in_place else buffers.x
    panel_size = len(a_rows) * panels.width

    for number in take_jobs(part, len(geometry.jobs)):
        job = geometry.jobs[number]
        for block in range(job.first_block, job.block_stop):
            if not geometry.x.in_place:
                pack_block(x, geometry.x, block, buffers.x_offsets, buffers.x_slots, packed_x)
            if not geometry.dy.in_place:  # for the offsets; `list_rows` has the slots too
                list_pixels(geometry.dy, block, dy_offsets, dy_slots)
            served, windows = geometry.all_outputs, buffers.windows
            pixels = list_rows(geometry.x, geometry.dy, block, served, windows, dy_slots)
            # A split's first block starts from zeros. With no bias, `multiply` adds to C.
            initial = buffers.zeros if block == job.first_block else buffers.zeros[:0]

            for panel in range(job.first_panel, job.panel_stop):
                group, column, columns = locate_panel(panels, panel)
                channel, b = group * panels.columns + column, buffers.dy
                if geometry.dy.in_place:
                    b = simd.same_type_or(dy[dy_slots[0] :], b)
                else:
                    gather(
                        dy[channel * dy_step :], dy_offsets[:pixels], dy_step, b, dy_slots, columns
                    )
                a = MatrixA(packed_x[group * geometry.group_step :], a_rows, windows[:pixels])
                own_sums = sums.weights[(job.split * panels.total + panel) * panel_size :]
                c = MatrixC(own_sums, geometry.panel_rows[: len(a_rows)])
                multiply(
                    panels.vectors, a, b, c, initial, own_sums[:panel_size], geometry.holds_pairs
                )
                if len(sums.bias):
                    totals = sums.bias[job.split][channel : channel + columns]
                    add_columns(totals, b, geometry.panel_rows[:pixels])
