"""Matrix-vector products: a 1x1 convolution of a few pixels, or a linear layer at a small batch.

Each weight is used so seldom that packing it would cost more than the product, so none is packed.

    forward           y[m, n] = bias[n] + dot(x[m, :], weight[n, :])        # dot_rows
    input gradient    dx[m, :] = the sum over k of dy[m, k] * weight[k, :]  # add_rows
    weight gradient   dweight[m, :] = the sum over k of dy[k, m] * x[k, :]  # add_rows
"""

from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.core.window import Window
from numbaconv.cpu import simd
from numbaconv.cpu.common.microkernel import FULL_MR
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.kernel import Flat, Part, Table, inlined, parallel, share_of
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result
from numbaconv.cpu.runtime.workspace import Buffer, Workspace

MOST_PIXELS = 8
LONGEST_SUM = 2**13  # in one lane; a longer one would lose accuracy
HEIGHT = simd.tile_height(1)


class Product(NamedTuple):
    """`C[m, n]` is a sum over `k`. `A[m, k]` is `a[m * m_step + k * k_step]`."""

    m: int
    n: int
    k: int
    m_step: int
    k_step: int
    tile_rows: Table  # multiples of `k`


class Buffers(NamedTuple):
    sums: Flat  # [row of a tile, lane]
    places: Table  # [row of a tile]: in `sums`


@parallel
def dot_rows(
    part: Part, a: Flat, b: Flat, bias: Flat, c: Flat, product: Product, buffers: Buffers
) -> None:
    """`B` is `[n, k]`. A tile has a vector of partial sums for each of a few of its rows."""
    simd.keep_small()
    sums, lanes, size = buffers.sums, simd.lanes_of(buffers.sums), product.k
    for row in range(HEIGHT):
        buffers.places[row] = row * lanes
    first, stop = share_of(part, product.n)
    for n in range(first, stop, HEIGHT):
        rows, weights = product.tile_rows[: stop - n], b[n * size :]
        for m in range(product.m):
            tile = simd.zeros(sums, 1, FULL_MR)
            for k in range(0, size, lanes):
                count = min(lanes, size - k)
                tile = simd.add_products(
                    tile, weights, rows, 0, k, simd.load(sums, a, m * size + k, count), count
                )
            simd.store_rows(tile, sums, buffers.places, 0)
            for row in range(len(rows)):
                total = simd.sum_of(simd.load(sums, sums, row * lanes, lanes))
                simd.write(
                    c,
                    m * product.n + n + row,
                    total + simd.read(bias, n + row) if len(bias) else total,
                )


@inlined
def add_columns(
    zeros: simd.Vector,
    a: Flat,
    b: Flat,
    bias: Flat,
    c: Flat,
    product: Product,
    m: int,
    n: int,
    count: int,
) -> None:
    total = simd.load(zeros, bias, n, count) if len(bias) else zeros
    for k in range(product.k):
        total += simd.load(zeros, b, k * product.n + n, count) * simd.read(
            a, m * product.m_step + k * product.k_step
        )
    simd.store(total, c, m * product.n + n, count)


@parallel
def add_rows(
    part: Part, a: Flat, b: Flat, bias: Flat, c: Flat, product: Product, buffers: Buffers
) -> None:
    """`B` is `[k, n]`. An item is four vectors of one row of `C`."""
    simd.keep_small()
    zeros, width = (
        simd.double_width(simd.double_width(buffers.sums)),
        4 * simd.lanes_of(buffers.sums),
    )
    panels = (product.n - 1) // width + 1
    first, stop = share_of(part, product.m * panels)
    # The large matrix is walked once: `B` if it has the more rows, and otherwise `C`.
    by_panel = product.k > product.m
    outer, inner = divmod(first, product.m if by_panel else panels)
    for _ in range(first, stop):
        m, n = (inner, outer * width) if by_panel else (outer, inner * width)
        if n + width <= product.n:
            add_columns(zeros, a, b, bias, c, product, m, n, width)
        else:
            add_columns(zeros, a, b, bias, c, product, m, n, product.n - n)
        inner += 1
        if inner == (product.m if by_panel else panels):
            outer, inner = outer + 1, 0


def suits(task: Task) -> bool:
    problem: ConvProblem = task.problem
    pixels, lanes = (
        prod(problem.lengths),
        simd.lanes(arrays.sum_dtype(task.results[0].dtype).itemsize),
    )
    activations = (
        task.operands if task.pass_ is Pass.CONV_WEIGHT else (task.operands[0], *task.results)
    )
    return (
        problem.groups == 1
        and all(window == Window(mode=window.mode) for window in problem.windows)
        and problem.batch * pixels <= MOST_PIXELS
        and (pixels == 1 or all(form.channels_last for form in activations))
        and max(problem.in_channels // lanes, problem.out_channels) <= LONGEST_SUM
    )


def plan(task: Task, threads: int) -> Plan:
    problem: ConvProblem = task.problem
    pixels, channels, filters = (
        problem.batch * prod(problem.lengths),
        problem.in_channels,
        problem.out_channels,
    )
    m, n, k, m_step, k_step = {
        Pass.CONV: (pixels, filters, channels, channels, 1),
        Pass.CONV_INPUT: (pixels, channels, filters, filters, 1),
        Pass.CONV_WEIGHT: (filters, channels, pixels, 1, filters),
    }[task.pass_]
    dtype = arrays.sum_dtype(task.results[0].dtype)
    workspace = Workspace(
        Buffers,
        limits.parts_for(channels * filters * (limits.MOVE_COST // 2 + pixels), threads),
        sums=Buffer(HEIGHT * simd.lanes(dtype.itemsize), dtype),
        places=Buffer(HEIGHT),
    )
    product = Product(m, n, k, m_step, k_step, np.arange(HEIGHT) * k)
    launch = Launch(dot_rows if task.pass_ is Pass.CONV else add_rows, product, workspace)

    def run(*given: np.ndarray, extras: Extras) -> None:
        a, b, *bias = map(flat_operand, given[:-1])
        a, b = (b, a) if task.pass_ is Pass.CONV_WEIGHT else (a, b)
        launch(a, b, bias[0] if bias else b[:0], flat_result(given[-1]))

    return Plan(run, workspace.bytes)
