"""The forward pass, or one stride phase of the input gradient.

for group, four filters, patch:                 # a thread each
    for s, c:                                   # column of the window, and channel
        load the pixels under the patch
        for r, row, filter:                     # unrolled
            sums[row, filter] += pixels[row * stride + r] * weight[r, s, c, filter]
"""

from functools import cache

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.task import Plan, Task
from numbaconv.cuda.common.fast_divmod import fast_divmod
from numbaconv.cuda.common.intrinsics import advance, advance_by_steps, read_vec4, unrolled
from numbaconv.cuda.common.patches import SMALL_BLOCK, in_small_blocks
from numbaconv.cuda.conv.phases import plan_phases
from numbaconv.cuda.conv.plain_conv import OutputPixel, PlainConv, result_offset
from numbaconv.cuda.conv.results import PlainArrays, load_bias, store_result
from numbaconv.cuda.conv.stencil.columns import (
    ROWS,
    ColumnShape,
    Patches,
    column_loader,
    column_under,
    first_output,
)
from numbaconv.cuda.runtime.aliases import KernelFunction, Pointer
from numbaconv.cuda.runtime.compiler import cuda, device_function, int32, named_kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, as_int32


@device_function
def store_row(
    row: int,
    given: PlainArrays,
    conv: PlainConv,
    first: OutputPixel,
    group: int,
    k: int,
    sums: Pointer,
) -> None:
    if int32(first.row + row) < conv.height.outputs.value:
        offset = int32(result_offset(conv, first) + row * conv.height.result_step)
        own = sums[row, 0], sums[row, 1], sums[row, 2], sums[row, 3]
        store_result(given, conv, offset, group, k, own)


@cache
def forward_kernel(shape: ColumnShape, dtype: np.dtype) -> KernelFunction:
    """The weights are packed as `[group, r, s, c, filter]`."""
    stride, filters, halo, sum_type = shape.stride, shape.filters, shape.halo, dtype.type

    @device_function
    def add_tap(r: int, sums: Pointer, pixels: Pointer, packed: Pointer, row_step: int) -> None:
        weights = read_vec4(advance_by_steps(packed, r, row_step), 0)
        for row in range(ROWS):
            for j in range(filters):
                sums[row, j] += pixels[row * stride + r] * weights[j]

    load_column = column_loader(shape)
    add_column = unrolled([(r,) for r in range(shape.taps)], add_tap)
    store_patch = unrolled([(row,) for row in range(ROWS)], store_row)

    @named_kernel(f"stencil_{shape}_{dtype}", SMALL_BLOCK)
    def stencil(given: PlainArrays, count: int, conv: PlainConv, patches: Patches) -> None:
        thread, zero = cuda.grid(1), sum_type(0)
        if thread >= count:
            return
        rest, number = fast_divmod(thread, patches.total)
        group, four = fast_divmod(rest, patches.filter_fours)
        first, k = first_output(conv, patches, number), int32(4 * four)
        pixels, sums = cuda.local.array(halo, sum_type), cuda.local.array((ROWS, 4), sum_type)
        bias = load_bias(given.epilogue, conv, group, k, zero)
        for row in range(ROWS):
            sums[row, 0], sums[row, 1], sums[row, 2], sums[row, 3] = bias

        tap_step = int32(conv.padded_channels.value * conv.padded_filters)
        row_step = int32(conv.width.taps.value * tap_step)
        s, c = int32(0), int32(0)
        while s < conv.width.taps.value:
            column = column_under(given.source, conv, first, group * conv.channels + c, s)
            load_column(pixels, column, zero)
            offset = int32((group * conv.taps + s) * tap_step + c * conv.padded_filters + k)
            add_column(sums, pixels, advance(given.weights, offset), row_step)
            c = int32(c + 1)
            if c == conv.channels:
                s, c = int32(s + 1), int32(0)
        store_patch(given, conv, first, group, k, sums)

    return stencil


def plan(task: Task, multiprocessors: int) -> Plan:
    dtype = arrays.sum_dtype(task.results[0].dtype)

    def launch_for(conv: PlainConv, splits: int) -> GpuLaunch:
        patches, kernel = Patches.of(conv), forward_kernel(ColumnShape.of(conv), dtype)
        threads = conv.groups * patches.filter_fours.value * patches.total.value
        return in_small_blocks(threads, kernel, *as_int32((conv, patches)))

    return plan_phases(task, launch_for)
