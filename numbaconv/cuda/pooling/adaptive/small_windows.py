"""Adaptive pools with small windows: a thread for each output walks its window row by row."""

from functools import cache
from math import inf

import numpy as np

from numbaconv.core.task import Pass
from numbaconv.cuda.common.intrinsics import advance, like, read, write
from numbaconv.cuda.pooling.adaptive.sheets import Sheets, locate_output, store_maximum
from numbaconv.cuda.pooling.windows import PoolArrays, beats
from numbaconv.cuda.runtime.aliases import KernelFunction
from numbaconv.cuda.runtime.compiler import cuda, int32, named_kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, as_int32

MOST_PIXELS = 128  # of a window. So short a sum needs no compensation.


@cache
def pool_kernel(dtype: np.dtype, pass_: Pass) -> KernelFunction:
    value_type, is_maximum = dtype.type, pass_ is Pass.MAX

    @named_kernel(f"adaptive_small_{pass_}_{dtype}")
    def pool(given: PoolArrays, count: int, sheets: Sheets) -> None:
        output, width = cuda.grid(1), sheets.width.length.value
        if output >= count:
            return
        start, window = locate_output(sheets, output, False)
        x, first = advance(given.source, start), int32(window.top * width + window.left)
        result, winner = value_type(-inf if is_maximum else 0), first
        end = int32(first + window.rows * width)
        while first < end:
            pixel = first
            while pixel < int32(first + window.columns):
                value = like(result, read(x, int32(pixel * sheets.lanes.value)))
                if not is_maximum:
                    result += value
                elif beats(value, result):
                    result, winner = value, pixel
                pixel = int32(pixel + 1)
            first = int32(first + width)
        if is_maximum:
            store_maximum(given, output, result, winner)
        else:
            write(given.result, output, result / like(result, int32(window.rows * window.columns)))

    return pool


def launch_for(sheets: Sheets, dtype: np.dtype, pass_: Pass) -> GpuLaunch:
    outputs = sheets.number * sheets.y_step
    return GpuLaunch.for_each(outputs, pool_kernel(dtype, pass_), as_int32(sheets))
