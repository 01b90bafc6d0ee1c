"""The pools' gradients, as gathers: each element of `dx` has one thread, so none needs atomics.

for n, c, pixel:                    # a thread each
    for each output whose window covers the pixel:
        dx[n, c, pixel] += its share of dy[n, c, output]
"""

from math import nan

from numbaconv.cuda.common.intrinsics import index_at, like, write
from numbaconv.cuda.common.layout import Tensor, Triple, unravel
from numbaconv.cuda.common.reduction import start_sum, value_of
from numbaconv.cuda.pooling.windows import PoolGeometry, divisor_of, has_tap_on, outputs_over
from numbaconv.cuda.runtime.compiler import cuda, device_function, kernel


@device_function
def is_in_window(pool: PoolGeometry, output: Triple, index: int) -> bool:
    """Whether a caller's index, which may be any number, is a pixel of an output's window."""
    if not 0 <= index < pool.depth.length * pool.height.length * pool.width.length:
        return False
    return has_tap_on(pool, output, unravel(index, pool.height.length, pool.width.length))


@kernel
def maximum_gradient(
    dy: Tensor, indices: Tensor, dx: Tensor, count: int, pool: PoolGeometry, checks: int
) -> None:
    """If it `checks`, an index outside its window gives NaN, since a kernel cannot raise."""
    thread = cuda.grid(1)
    if thread >= count:
        return
    n, c, pixel = index_at(dx, thread)
    d, h, w = unravel(pixel, pool.height.length, pool.width.length)
    layers, rows, columns = outputs_over(pool, d, h, w)
    # With the very steps of `dy`, one offset serves both arrays.
    total, winners = start_sum(dx.zero), Tensor(indices.data, indices.zero, dy.steps, ())
    for layer in range(*layers):
        for row in range(*rows):
            for column in range(*columns):
                output = (layer * pool.height.outputs + row) * pool.width.outputs + column
                winner = winners[n, c, output]
                if checks and not is_in_window(pool, (layer, row, column), winner):
                    total += like(dx.zero, nan)
                elif winner == pixel:
                    total += dy[n, c, output]
    write(dx.data, thread, value_of(total))


@kernel
def average_gradient(dy: Tensor, dx: Tensor, count: int, pool: PoolGeometry) -> None:
    thread = cuda.grid(1)
    if thread >= count:
        return
    n, c, pixel = index_at(dx, thread)
    d, h, w = unravel(pixel, pool.height.length, pool.width.length)
    layers, rows, columns = outputs_over(pool, d, h, w)
    total = start_sum(dx.zero)
    for layer in range(*layers):
        for row in range(*rows):
            for column in range(*columns):
                if has_tap_on(pool, (layer, row, column), (d, h, w)):
                    output = (layer * pool.height.outputs + row) * pool.width.outputs + column
                    total += dy[n, c, output] / like(dx.zero, divisor_of(pool, layer, row, column))
    write(dx.data, thread, value_of(total))
