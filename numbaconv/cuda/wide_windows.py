"""Pools whose windows are too large for one thread: a block takes each output.

Every thread reduces its share of the window. Then half of the threads take over the results of the
other half, through shared memory, again and again until one is left.
"""

from functools import cache
from typing import Any

import numpy as np

from numbaconv.cuda.intrinsics import like, read, write, zero_for
from numbaconv.cuda.launch import THREADS, named
from numbaconv.cuda.layout import Layout, element_at, offset_of
from numbaconv.cuda.sums import add, value_of
from numbaconv.cuda.toolchain import cuda, device_function, kernel
from numbaconv.cuda.windows import Axes, Triple, divisor_at, window_of


@device_function
def cell_of(window: tuple[int, Triple, Triple], tap: int) -> int:
    corner, shape, steps = window
    line, column = divmod(tap, shape[2])
    layer, row = divmod(line, shape[1])
    return corner + layer * steps[0] + row * steps[1] + column * steps[2]


@device_function
def winner(x: Any, x_at: Layout, image: int, channel: int, one: int, other: int) -> int:
    """Of two cells, the one that a search from the window's start would end up with."""
    first, last = min(one, other), max(one, other)
    best = read(x, offset_of(x_at, image, channel, first))
    value = read(x, offset_of(x_at, image, channel, last))
    return last if value > best or value != value else first


@kernel
def wide_maximum(
    x: Any, y: Any, indices: Any, wants: tuple[int, int], axes: Axes, x_at: Layout, y_at: Layout
) -> None:
    winners = cuda.shared.array(THREADS, np.int64)
    thread, index = cuda.threadIdx.x, cuda.blockIdx.x
    image, channel, output = element_at(y_at, index)
    window = window_of(axes, output)
    where, shape, _ = window
    for tap in range(thread, shape[0] * shape[1] * shape[2], THREADS):
        where = winner(x, x_at, image, channel, where, cell_of(window, tap))
    half = THREADS // 2
    while half:
        winners[thread] = where
        cuda.syncthreads()
        if thread < half:
            where = winner(x, x_at, image, channel, where, winners[thread + half])
        cuda.syncthreads()
        half //= 2
    if thread == 0 and wants[0]:
        write(y, index, read(x, offset_of(x_at, image, channel, where)))
    if thread == 0 and wants[1]:
        write(indices, index, where)


@cache
def wide_average(dtype: np.dtype) -> Any:
    sum_type = dtype.type

    @kernel
    @named(f"wide_average_{dtype}")
    def average(x: Any, y: Any, divisor: int, axes: Axes, x_at: Layout, y_at: Layout) -> None:
        totals = cuda.shared.array(THREADS, sum_type)
        thread, index, zero = cuda.threadIdx.x, cuda.blockIdx.x, zero_for(y)
        image, channel, output = element_at(y_at, index)
        window = window_of(axes, output)
        running, shape = (zero, zero), window[1]
        for tap in range(thread, shape[0] * shape[1] * shape[2], THREADS):
            value = read(x, offset_of(x_at, image, channel, cell_of(window, tap)))
            running = add(running, like(zero, value))
        totals[thread] = value_of(running)
        half = THREADS // 2
        while half:
            cuda.syncthreads()
            if thread < half:
                totals[thread] += totals[thread + half]
            half //= 2
        if thread == 0:
            write(y, index, totals[0] / like(zero, divisor or divisor_at(axes, output)))

    return average
