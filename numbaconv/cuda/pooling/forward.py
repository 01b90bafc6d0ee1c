"""Pooling with one thread for each output. The tensors are `[image, channel, pixel]`.

    for n, c, output:                   # a thread each
        for pixel in the output's window:
            y[n, c, output] = max or sum of x[n, c, pixel]

A thread's number is also the offset of its result, so a warp's stores coalesce.
"""

from numbaconv.cuda.common.intrinsics import index_at, is_given, like, write
from numbaconv.cuda.common.layout import Tensor
from numbaconv.cuda.common.reduction import start_sum, value_of
from numbaconv.cuda.pooling.windows import PoolGeometry, beats, divisor_at, pixel_in, window_of
from numbaconv.cuda.runtime.compiler import cuda, kernel


@kernel
def maximum(x: Tensor, y: Tensor, indices: Tensor, count: int, pool: PoolGeometry) -> None:
    """Either result may be missing. An index is the flat number of the winning pixel."""
    thread = cuda.grid(1)
    if thread >= count:
        return
    n, c, output = index_at(y, thread)
    window = window_of(pool, output)
    best, winner = x[n, c, window.corner], window.corner
    for layer in range(window.layers):
        for row in range(window.rows):
            for column in range(window.columns):
                pixel = pixel_in(window, layer, row, column)
                value = x[n, c, pixel]
                if beats(value, best):
                    best, winner = value, pixel
    if is_given(y.data):
        write(y.data, thread, best)
    if is_given(indices.data):
        write(indices.data, thread, winner)


@kernel
def average(x: Tensor, y: Tensor, count: int, pool: PoolGeometry) -> None:
    thread = cuda.grid(1)
    if thread >= count:
        return
    n, c, output = index_at(y, thread)
    window, total = window_of(pool, output), start_sum(y.zero)
    for layer in range(window.layers):
        for row in range(window.rows):
            for column in range(window.columns):
                total += x[n, c, pixel_in(window, layer, row, column)]
    write(y.data, thread, value_of(total) / like(y.zero, divisor_at(pool, output)))
