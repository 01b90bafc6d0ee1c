"""The weight gradient, by split-K.

for split, group, c, s, four filters:           # a warp each
    for each of the thread's patches of dy:     # a warp's threads have neighbouring ones
        load the pixels under the patch
        for row, filter, r:                     # unrolled
            sums[r, filter] += pixels[row * stride + r] * dy[row, filter]
    partial_sums[split, group, :, s, c, filters] = the sums of the warp, by shuffles
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.task import Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda.common import limits
from numbaconv.cuda.common.coalescing import WARP
from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod
from numbaconv.cuda.common.intrinsics import (
    advance,
    advance_by_steps,
    read_if_below,
    unrolled,
    write_vec4,
)
from numbaconv.cuda.common.patches import SMALL_BLOCK, in_small_blocks
from numbaconv.cuda.common.reduction import add_across_warp
from numbaconv.cuda.conv.phases import forward_conv
from numbaconv.cuda.conv.plain_conv import PlainConv, result_offset
from numbaconv.cuda.conv.split_k import GradientArrays, SplitLayout, plan_split_gradient
from numbaconv.cuda.conv.stencil.columns import (
    ROWS,
    ColumnShape,
    Patches,
    column_loader,
    column_under,
    first_output,
)
from numbaconv.cuda.runtime.aliases import KernelFunction, Pointer
from numbaconv.cuda.runtime.compiler import cuda, device_function, int32, named_kernel, uint32
from numbaconv.cuda.runtime.launch import as_int32

PATCHES_FOR_THREAD = 8  # at the least, so that they outweigh the shuffles


class Warps(NamedTuple):
    """A warp's number counts through the fours of filters, the window's columns, and these."""

    channels: FastDivmod
    groups: FastDivmod
    splits: int


class GradientPatch(NamedTuple):
    dy: Pointer  # to its first output and filter
    rows: int  # from there to the last output
    filters: int  # and to the group's last filter


@cache
def weight_gradient_kernel(shape: ColumnShape, dtype: np.dtype) -> KernelFunction:
    (taps, stride, filters), halo, sum_type = shape, shape.halo, dtype.type

    @device_function
    def add_output(
        row: int, j: int, sums: Pointer, pixels: Pointer, patch: GradientPatch, conv: PlainConv
    ) -> None:
        if int32(row) < patch.rows:  # a zero in its place would make NaN of an infinity
            output = advance_by_steps(patch.dy, row, conv.height.result_step)
            pointer = advance_by_steps(output, j, conv.result.channel)
            dy = read_if_below(j, patch.filters, pointer, sum_type(0))
            for r in range(taps):
                sums[r, j] += pixels[row * stride + r] * dy

    @device_function
    def store_tap(r: int, sums: Pointer, partial_sums: Pointer, row_step: int) -> None:
        for j in range(filters):
            sums[r, j] = add_across_warp(sums[r, j])
        if cuda.threadIdx.x % WARP == 0:
            four = sums[r, 0], sums[r, 1], sums[r, 2], sums[r, 3]
            write_vec4(advance_by_steps(partial_sums, r, row_step), 0, four)

    load_column = column_loader(shape)
    add_patch = unrolled([(row, j) for row in range(ROWS) for j in range(filters)], add_output)
    store_taps = unrolled([(r,) for r in range(taps)], store_tap)

    @named_kernel(f"stencil_weight_{shape}_{dtype}", SMALL_BLOCK)
    def weight_gradient(
        given: GradientArrays, count: int, conv: PlainConv, patches: Patches, warps: Warps
    ) -> None:
        thread, zero = cuda.grid(1), sum_type(0)
        if thread >= count:
            return
        rest, four = fast_divmod(thread // WARP, patches.filter_fours)
        rest, s = fast_divmod(rest, conv.width.taps)
        rest, c = fast_divmod(rest, warps.channels)
        split, group = fast_divmod(rest, warps.groups)
        number, k = uint32(split * WARP + thread % WARP), int32(4 * four)
        pixels, sums = cuda.local.array(halo, sum_type), cuda.local.array((taps, 4), sum_type)
        for r in range(taps):
            sums[r, 0] = sums[r, 1] = sums[r, 2] = sums[r, 3] = 0

        dy = advance(given.dy, int32((group * conv.filters + k) * conv.result.channel))
        while number < uint32(patches.total.value):
            first = first_output(conv, patches, number)
            column = column_under(given.source, conv, first, group * conv.channels + c, s)
            load_column(pixels, column, zero)
            rows, own = int32(conv.height.outputs.value - first.row), int32(conv.filters - k)
            patch = GradientPatch(advance(dy, result_offset(conv, first)), rows, own)
            add_patch(sums, pixels, patch, conv)
            number = uint32(number + warps.splits * WARP)

        tap_step = int32(conv.channels * conv.padded_filters)
        offset = (rest * conv.taps + s) * tap_step + c * conv.padded_filters + k
        store_taps(sums, advance(given.partial_sums, offset), conv.width.taps.value * tap_step)

    return weight_gradient


def plan(task: Task, multiprocessors: int) -> Plan:
    conv = forward_conv(task)
    patches, columns = Patches.of(conv), conv.groups * conv.channels * conv.width.taps.value
    in_split = columns * patches.filter_fours.value * WARP  # threads
    to_fill = ceil_div(multiprocessors * limits.RESIDENT_THREADS, in_split)
    splits = min(to_fill, patches.total.value // (WARP * PATCHES_FOR_THREAD))
    splits = max(splits, ceil_div(patches.total.value * ROWS, WARP * limits.LONGEST_SUM))
    warps = Warps(FastDivmod.of(conv.channels), FastDivmod.of(conv.groups), splits)
    kernel = weight_gradient_kernel(ColumnShape.of(conv), arrays.sum_dtype(task.results[0].dtype))
    launch = in_small_blocks(splits * in_split, kernel, *as_int32((conv, patches, warps)))
    tap_step = conv.channels * conv.padded_filters
    group_step = conv.taps * tap_step
    parts = SplitLayout(
        splits, conv.groups * group_step, group_step, tap_step, 1, conv.padded_filters
    )
    return plan_split_gradient(task, launch, parts)
