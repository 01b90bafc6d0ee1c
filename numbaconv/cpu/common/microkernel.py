"""The microkernel: the one matrix product behind every pass of `gemm` and of `winograd`.

    C[m, n] = bias[n] + sum over k of A[m, k] * B[k, n]

As in BLIS, a tile of MR by NR sums stays in vector registers while `k` runs:

    for each block of at most KC values of k:
        for each MR rows of A:
            tile = 0
            for k in the block:
                tile += outer(A[rows, k], B[k, :])      # MR broadcasts, and a vector load of B
            C[rows, :] = tile + (bias in the first block, else C[rows, :])

`B` is a packed panel, `B[k, n] = b[k * NR + n]`. `A` and `C` are reached through tables of offsets,
which is where a convolution's rank, stride, dilation and memory order all go.
"""

from typing import NamedTuple

from numbaconv.core.arrays import CACHE_LINE, is_bfloat16
from numbaconv.core.task import Pass, Task
from numbaconv.cpu import simd
from numbaconv.cpu.runtime.kernel import Flat, Table, compiled, inlined
from numbaconv.cpu.simd import MAX_VECTORS

# So many rows of B stay in the second-level cache while every row of A uses them. Cutting a long
# sum into such blocks also keeps it accurate.
KC = 1024
FULL_MR = 32  # a cap above every tile's height, so the registers alone set it
WIDE_MR, EDGE_MR = simd.tile_height(MAX_VECTORS), 4  # of the widest tile, and of its shorter form
PREFETCHES = simd.TARGET.prefetches


class MatrixA(NamedTuple):
    """`A[m, k] = values[rows[m] + columns[k]]`"""

    values: Flat
    rows: Table
    columns: Table


class MatrixC(NamedTuple):
    """`C[m, n] = values[rows[m] + n]`"""

    values: Flat
    rows: Table


class Finish(NamedTuple):
    """The part of an epilogue that is cheap enough to be done while a tile is in registers."""

    addend: Flat  # laid out as `C` is, or empty
    ceiling: float  # of a ReLU: 6 or infinity. Zero stands for no ReLU.


def can_take_pairs(task: Task) -> bool:
    """Whether the processor's dot product of bfloat16 pairs can do this task, twice as fast."""
    problem, forms = task.problem, task.operands[:2]
    if not (simd.HAS_BFLOAT16 and all(is_bfloat16(form.dtype) for form in (*forms, *task.results))):
        return False
    if task.pass_ is Pass.CONV_WEIGHT:
        return problem.batch % 2 == 0
    if task.pass_ is Pass.CONV_INPUT:
        return problem.out_channels // problem.groups % 2 == 0 and problem.pads_with_zeros
    return problem.in_channels // problem.groups % 2 == 0


@compiled
def multiply_tiles(
    vectors: int,
    most_rows: int,
    a: MatrixA,
    b: Flat,
    c: MatrixC,
    bias: Flat,
    upcoming: Flat,
    holds_pairs: bool | None,
    finish: Finish | None,
) -> None:
    """The two inner loops. `vectors` and `most_rows` are constants, which fix NR and MR."""
    simd.keep_small()
    mr, nr = simd.shape_of(simd.zeros(b, vectors, most_rows))
    # Each step fetches a line of `upcoming`, and one of what follows `b`: often the next `b`.
    # Both sit behind a branch, since beside the multiply-adds they would make LLVM spill the tile.
    ahead, line, b_size = 0, simd.values_in(b, CACHE_LINE), len(a.columns) * nr
    for m in range(0, len(a.rows), mr):
        tile = simd.zeros(b, vectors, most_rows)  # of the dtype of `b`
        for k in range(len(a.columns)):
            if PREFETCHES and ahead < b_size:
                simd.prefetch(b, b_size + ahead)
            if PREFETCHES and ahead < len(upcoming):
                simd.prefetch(upcoming, ahead)
            ahead += line
            tile = simd.add_outer(
                tile, a.values, a.rows, m, simd.read(a.columns, k), b, k * nr, holds_pairs
            )
        tile = simd.add_row_or_rows(tile, bias, c.values, c.rows, m)
        if finish is not None:
            if len(finish.addend):
                tile = simd.add_rows(tile, finish.addend, c.rows, m)
            if finish.ceiling:
                tile = simd.rectified(tile, finish.ceiling)
        simd.store_rows(tile, c.values, c.rows, m)


@inlined
def count_edge_rows(rows: int) -> int:
    """How many of the last rows go to short tiles, because a tall one would be part empty."""
    left_over = rows % WIDE_MR
    if left_over == 0 or left_over > EDGE_MR:
        return 0
    # One or two rows would waste most of a short tile, so take the last tall tile's rows as well.
    return min(left_over + WIDE_MR if left_over + WIDE_MR <= 2 * EDGE_MR else left_over, rows)


@inlined
def finish_if(is_last: bool, finish: Finish | None) -> Finish | None:
    if finish is None:
        return None
    return Finish(finish.addend[: len(finish.addend) * is_last], finish.ceiling if is_last else 0.0)


@compiled
def multiply(
    vectors: int,
    a: MatrixA,
    b: Flat,
    c: MatrixC,
    bias: Flat,
    upcoming: Flat,
    holds_pairs: bool | None = None,
    finish: Finish | None = None,
) -> None:
    """The product, with an NR of so many vectors. With an empty `bias`, add it to `C` instead.

    `upcoming` is whatever the caller will need next: it is prefetched on the way. `holds_pairs` is
    `True` if each value of `A` and `B` is two bfloat16 values. That is compiled in.
    """
    simd.keep_small()
    k_size, nr = len(a.columns), vectors * simd.lanes_of(b)
    blocks = max(k_size - 1, 0) // KC + 1
    for block in range(blocks):
        start, stop = k_size * block // blocks, k_size * (block + 1) // blocks
        a_block, b_block = (
            MatrixA(a.values, a.rows, a.columns[start:stop]),
            b[start * nr :],
        )
        initial = bias[:0] if block else bias
        last = finish_if(block == blocks - 1, finish)
        if vectors == MAX_VECTORS:
            edge = len(a.rows) - count_edge_rows(len(a.rows))
            a_tall = MatrixA(a.values, a.rows[:edge], a_block.columns)
            c_tall = MatrixC(c.values, c.rows[:edge])
            a_edge = MatrixA(a.values, a.rows[edge:], a_block.columns)
            c_edge = MatrixC(c.values, c.rows[edge:])
            multiply_tiles(
                MAX_VECTORS, FULL_MR, a_tall, b_block, c_tall, initial, upcoming, holds_pairs, last
            )
            nothing = upcoming[:0]
            multiply_tiles(
                MAX_VECTORS, EDGE_MR, a_edge, b_block, c_edge, initial, nothing, holds_pairs, last
            )
        elif vectors == 1:
            multiply_tiles(1, FULL_MR, a_block, b_block, c, initial, upcoming, holds_pairs, last)
        elif MAX_VECTORS > 2:  # a constant, so a target with few registers compiles neither
            if vectors == 2:
                multiply_tiles(
                    2, FULL_MR, a_block, b_block, c, initial, upcoming, holds_pairs, last
                )
            else:
                multiply_tiles(
                    3, FULL_MR, a_block, b_block, c, initial, upcoming, holds_pairs, last
                )
