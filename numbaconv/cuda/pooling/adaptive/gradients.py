"""The gradients of adaptive and global pools. They gather: each pixel of `dx` is written once.

    for sheet, band of output rows, column of dx, lane:     # a thread each
        for row in the band:
            load the one or two outputs of that row whose windows have the column
            for each pixel from their top to the next row's:
                dx[pixel] = its share of those, and of the previous row's if they overlap it

There are no more outputs than pixels, so two windows overlap in one row or column at the most.
An index outside its window gives NaN to all the window, since a kernel cannot raise.
"""

from functools import cache
from math import nan
from typing import NamedTuple

import numpy as np

from numbaconv.core.task import Pass
from numbaconv.core.window import ceil_div
from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod, is_below
from numbaconv.cuda.common.intrinsics import like, read, write
from numbaconv.cuda.pooling.adaptive.sheets import Box, Sheets, overlapping
from numbaconv.cuda.pooling.windows import PoolArrays, is_pixel
from numbaconv.cuda.runtime.aliases import DeviceFunction, KernelFunction, Scalar
from numbaconv.cuda.runtime.compiler import THREADS, cuda, device_function, int32, named_kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, as_int32

THREAD_PIXELS = 16  # about so many share a thread's set-up


class Share(NamedTuple):
    """What an output adds to the pixels of its window."""

    to_each: Scalar
    winner: int  # a pixel, or -1
    to_winner: Scalar


class Bands(NamedTuple):
    total: FastDivmod  # in a sheet
    rows: int  # of outputs, in each


@device_function
def is_in_window(sheets: Sheets, window: Box, index: int, is_global: bool) -> bool:
    """Whether a caller's index, which may be any number, is a pixel of the window."""
    if is_global:
        return is_pixel(index, window.columns)
    h, w = fast_divmod(index, sheets.width.length)
    is_inside = is_below(h - window.top, window.rows) & is_below(w - window.left, window.columns)
    return is_inside & is_pixel(index, 2**31)


@cache
def share_functions(dtype: np.dtype, pass_: Pass) -> tuple[DeviceFunction, DeviceFunction]:
    """One that reads an output's `Share`, and one that gives a pixel's part of that."""
    sum_type, is_average = dtype.type, pass_ is Pass.AVERAGE_INPUT
    must_check = pass_ is Pass.MAX_ROUTE  # or else a search has just found the indices

    @device_function
    def read_share(
        given: PoolArrays, sheets: Sheets, output: int, window: Box, is_global: bool
    ) -> Share:
        zero = sum_type(0)
        dy = like(zero, read(given.source, output))
        if is_average:
            return Share(dy / like(zero, int32(window.rows * window.columns)), int32(-1), zero)
        index = read(given.indices, output)
        is_valid = not must_check or is_in_window(sheets, window, index, is_global)
        return Share(zero if is_valid else sum_type(nan), int32(index), dy)

    @device_function
    def part_of(share: Share, pixel: int) -> Scalar:
        if is_average:
            return share.to_each
        return share.to_each + cuda.selp(share.winner == pixel, share.to_winner, sum_type(0))

    return read_share, part_of


@cache
def adaptive_kernel(dtype: np.dtype, pass_: Pass) -> KernelFunction:
    (read_share, part_of), sum_type = share_functions(dtype, pass_), dtype.type

    @named_kernel(f"adaptive_{pass_.replace(' ', '_')}_{dtype}")
    def gradient(given: PoolArrays, count: int, sheets: Sheets, bands: Bands) -> None:
        thread, height, width, lanes = cuda.grid(1), sheets.height, sheets.width, sheets.lanes.value
        if thread >= count:
            return
        rest, lane = fast_divmod(thread, sheets.lanes)
        rest, w = fast_divmod(rest, width.length)
        sheet, band = fast_divmod(rest, bands.total)
        q, covering = overlapping(w, width.length, width.outputs)
        left, columns = overlapping(q, width.outputs, width.length)
        next_left, next_columns = overlapping(int32(q + 1), width.outputs, width.length)
        first = int32(band * bands.rows)
        end = min(int32(first + bands.rows), height.outputs.value)
        nothing = Share(sum_type(0), int32(-1), sum_type(0))
        # The row before the band is loaded too, for the one pixel that it may share.
        p, from_above = max(int32(first - 1), int32(0)), sum_type(0)
        while p < end:
            top, rows = overlapping(p, height.outputs, height.length)
            next_top, _ = fast_divmod((p + 1) * height.length.value, height.outputs)
            output = int32(sheet * sheets.y_step + (p * width.outputs.value + q) * lanes + lane)
            one, other = (
                read_share(given, sheets, output, Box(top, rows, left, columns), False),
                nothing,
            )
            if covering > 1:
                window = Box(top, rows, next_left, next_columns)
                other = read_share(given, sheets, int32(output + lanes), window, False)
            last = int32(next_top * width.length.value + w)
            pixel = int32(top * width.length.value + w) if p >= first else last
            while pixel < last:
                value = from_above + part_of(one, pixel) + part_of(other, pixel)
                write(given.result, int32(sheet * sheets.x_step + pixel * lanes + lane), value)
                pixel, from_above = int32(pixel + width.length.value), sum_type(0)
            if next_top < int32(top + rows):
                from_above = part_of(one, last) + part_of(other, last)
            p = int32(p + 1)

    return gradient


@cache
def global_kernel(dtype: np.dtype, pass_: Pass) -> KernelFunction:
    """With one output for each channel, a block simply writes consecutive elements."""
    read_share, part_of = share_functions(dtype, pass_)

    @named_kernel(f"adaptive_global_{pass_.replace(' ', '_')}_{dtype}")
    def gradient(given: PoolArrays, size: int, sheets: Sheets) -> None:
        start, pixels = int32(cuda.blockIdx.x * THREADS * THREAD_PIXELS), sheets.width.length
        offset = int32(start + cuda.threadIdx.x)
        window = Box(int32(0), int32(1), int32(0), pixels.value)
        while offset < min(int32(start + THREADS * THREAD_PIXELS), size):
            rest, lane = fast_divmod(offset, sheets.lanes)
            sheet, pixel = fast_divmod(rest, pixels)
            output = int32(sheet * sheets.lanes.value + lane)
            write(
                given.result,
                offset,
                part_of(read_share(given, sheets, output, window, True), pixel),
            )
            offset = int32(offset + THREADS)

    return gradient


def launch_for(sheets: Sheets, dtype: np.dtype, pass_: Pass) -> GpuLaunch:
    size, height = sheets.number * sheets.x_step, sheets.height
    if sheets.is_global:
        blocks = ceil_div(size, THREADS * THREAD_PIXELS)
        return GpuLaunch(global_kernel(dtype, pass_), blocks, THREADS, as_int32((size, sheets)))
    rows = ceil_div(THREAD_PIXELS * height.outputs.value, height.length.value)
    bands = Bands(FastDivmod.of(ceil_div(height.outputs.value, rows)), rows)
    threads = size // height.length.value * bands.total.value
    return GpuLaunch.for_each(threads, adaptive_kernel(dtype, pass_), *as_int32((sheets, bands)))
