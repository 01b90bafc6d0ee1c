"""Pools whose windows are too large for one thread: a tree reduction in shared memory.

    for n, c, output:                   # a block each
        each thread reduces every 256th pixel of the window
        for half in 128, 64, ..., 1:
            each thread below `half` takes over the result of thread + half
        thread 0 stores the result

A global pool of a large image is the usual case.
"""

from functools import cache

import numpy as np

from numbaconv.cuda.common.intrinsics import index_at, is_given, like, write
from numbaconv.cuda.common.layout import Tensor, unravel
from numbaconv.cuda.common.reduction import start_sum, value_of
from numbaconv.cuda.pooling.windows import PoolGeometry, beats, divisor_at, pixel_in, window_of
from numbaconv.cuda.runtime.aliases import KernelFunction
from numbaconv.cuda.runtime.compiler import THREADS, cuda, device_function, kernel, named_kernel


@device_function
def winner_of(x: Tensor, n: int, c: int, one: int, other: int) -> int:
    """Of two pixels, the one that a search from the window's start would end up with."""
    first, last = min(one, other), max(one, other)
    return last if beats(x[n, c, last], x[n, c, first]) else first


@kernel
def wide_maximum(x: Tensor, y: Tensor, indices: Tensor, pool: PoolGeometry) -> None:
    """Either result may be missing."""
    winners, thread = cuda.shared.array(THREADS, np.int64), cuda.threadIdx.x
    n, c, output = index_at(y, cuda.blockIdx.x)
    window = window_of(pool, output)
    winner = window.corner
    for tap in range(thread, window.layers * window.rows * window.columns, THREADS):
        pixel = pixel_in(window, *unravel(tap, window.rows, window.columns))
        winner = winner_of(x, n, c, winner, pixel)
    half = THREADS // 2
    while half:
        winners[thread] = winner
        cuda.syncthreads()
        if thread < half:
            winner = winner_of(x, n, c, winner, winners[thread + half])
        cuda.syncthreads()
        half //= 2
    if thread == 0 and is_given(y.data):
        write(y.data, cuda.blockIdx.x, x[n, c, winner])
    if thread == 0 and is_given(indices.data):
        write(indices.data, cuda.blockIdx.x, winner)


@cache
def wide_average_kernel(dtype: np.dtype) -> KernelFunction:
    sum_type = dtype.type

    @named_kernel(f"wide_average_{dtype}")
    def wide_average(x: Tensor, y: Tensor, pool: PoolGeometry) -> None:
        totals, thread = cuda.shared.array(THREADS, sum_type), cuda.threadIdx.x
        n, c, output = index_at(y, cuda.blockIdx.x)
        window, total = window_of(pool, output), start_sum(y.zero)
        for tap in range(thread, window.layers * window.rows * window.columns, THREADS):
            total += x[n, c, pixel_in(window, *unravel(tap, window.rows, window.columns))]
        totals[thread] = value_of(total)
        half = THREADS // 2
        while half:
            cuda.syncthreads()
            if thread < half:
                totals[thread] += totals[thread + half]
            half //= 2
        if thread == 0:
            y[n, c, output] = totals[0] / like(y.zero, divisor_at(pool, output))

    return wide_average
