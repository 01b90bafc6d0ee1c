"""What `gemm` and `tensor_core` share: the tiles of a product C = A x B, and their blocks.

A group's convolution is such a product, of A (M x K) and B (K x N):

    pass                        M                  K                  N
    forward, input gradient     outputs            window entries     filters
    weight gradient             window entries     outputs            filters

A window entry is a tap and a channel. A block computes one tile of C, over one split of K.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbaconv.core import arrays
from numbaconv.core.task import Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda.common import limits
from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod
from numbaconv.cuda.common.intrinsics import like
from numbaconv.cuda.common.vectors import Vec4, add_products, round_up, splat
from numbaconv.cuda.conv.plain_conv import PlainConv, locate_output, result_offset
from numbaconv.cuda.conv.results import PlainArrays, load_bias, store_result
from numbaconv.cuda.conv.split_k import GradientArrays, SplitLayout, plan_split_gradient
from numbaconv.cuda.runtime.aliases import KernelFunction
from numbaconv.cuda.runtime.compiler import cuda, device_function, int32
from numbaconv.cuda.runtime.launch import GpuLaunch, as_int32

LARGEST_BLOCK_K = 32  # every kernel's BLOCK_K divides this, and this divides a split of K
SMALLEST_BLOCK_K = 8


class BlockTile(NamedTuple):
    """The part of C that a block computes, and its threads."""

    rows: int
    columns: int
    threads: int

    @property
    def patches(self) -> int:
        """How many patches of 16 sums each thread has."""
        return self.rows * self.columns // (16 * self.threads)

    def count_in(self, m: int, n: int) -> int:
        return ceil_div(m, self.rows) * ceil_div(n, self.columns)

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}"


SMALL_TILE = BlockTile(64, 64, 128)
# Takes M, N, the number of such products, and the multiprocessors.
TileRule = Callable[[int, int, int, int], BlockTile]


class TileGrid(NamedTuple):
    """A block's number counts through these, fastest first, and then through the splits of K."""

    tiles_across: FastDivmod
    tiles_down: FastDivmod
    groups: FastDivmod
    k: int
    k_per_split: int
    split_size: int  # the elements of one split's result


GemmArrays = PlainArrays | GradientArrays


class GemmBlock(NamedTuple):
    """All that a block needs to know."""

    given: Any  # one of `GemmArrays`: the pass decides which
    conv: PlainConv
    group: int
    top: int  # the tile's first row of C
    left: int  # and its first column
    k_start: int
    k_stop: int
    split: int
    split_size: int  # each split has a result of its own, of so many elements


@device_function
def own_block(
    given: GemmArrays, conv: PlainConv, grid: TileGrid, rows: int, columns: int, may_split: bool
) -> GemmBlock:
    """Find this block's tile, of so many rows and columns, and its range of K."""
    rest, across = fast_divmod(cuda.blockIdx.x, grid.tiles_across)
    rest, down = fast_divmod(rest, grid.tiles_down)
    split, group = fast_divmod(rest, grid.groups)
    top, left = int32(down * rows), int32(across * columns)
    start = int32(split * grid.k_per_split)
    stop = int32(start + min(grid.k_per_split, int32(grid.k - start)))
    if not may_split:  # only a forward kernel, which saves registers by knowing this
        split, start, stop = int32(0), int32(0), conv.window_size
    return GemmBlock(given, conv, group, top, left, start, stop, split, grid.split_size)


@device_function
def store_row(block: GemmBlock, row: int, column: int, sums: Vec4) -> None:
    """Store four filters of one output, with the bias and the epilogue. `row` is the tile's."""
    given, conv, one = block.given, block.conv, like(sums[0], 1)
    output, n = int32(block.top + row), int32(block.left + column)
    if output < conv.outputs:
        bias = load_bias(given.epilogue, conv, block.group, n, like(one, 0))
        offset = result_offset(conv, locate_output(conv, output))
        offset = int32(block.split * block.split_size + offset)
        store_result(given, conv, offset, block.group, n, add_products(bias, sums, splat(one)))


@device_function
def partial_sums_offset(block: GemmBlock, entry: int, n: int) -> int:
    """A weight gradient's partial sums are `[split, group, window entry, padded filter]`."""
    line = int32((block.split * block.conv.groups + block.group) * block.conv.window_size + entry)
    return int32(line * block.conv.padded_filters + n)


def count_waves(tile: BlockTile, m: int, n: int, products: int, multiprocessors: int) -> int:
    """How many blocks the busiest multiprocessor gets, for so many products of this size."""
    return ceil_div(tile.count_in(m, n) * products, multiprocessors)


def count_splits(conv: PlainConv, multiprocessors: int) -> int:
    """For the forward pass: so many splits give every multiprocessor a block of the small tile."""
    blocks = SMALL_TILE.count_in(conv.outputs, conv.filters) * conv.groups
    most_splits = conv.window_size // (SMALLEST_BLOCK_K * limits.SHORTEST_SPLIT)
    return max(min(multiprocessors // blocks, most_splits), 1)


def _grid(tile: BlockTile, conv: PlainConv, m: int, k: int, length: int, size: int) -> TileGrid:
    counts = ceil_div(conv.filters, tile.columns), ceil_div(m, tile.rows), conv.groups
    across, down, groups = map(FastDivmod.of, counts)
    return TileGrid(across, down, groups, k, round_up(length, LARGEST_BLOCK_K), size)


def forward_launch(
    kernel: KernelFunction, tile: BlockTile, conv: PlainConv, splits: int
) -> GpuLaunch:
    m, k = conv.outputs, conv.window_size
    grid = _grid(tile, conv, m, k, ceil_div(k, splits), m * conv.groups * conv.filters)
    blocks = tile.count_in(m, conv.filters) * conv.groups * splits
    return GpuLaunch(kernel, blocks, tile.threads, as_int32((conv, grid)))


def plan_weight_gradient(
    task: Task, conv: PlainConv, multiprocessors: int, tile_for: TileRule, kernel_for: Callable
) -> Plan:
    """Split K until the GPU is full, as far as the scratch allows, and until no sum is too long.

    `kernel_for(tile)` is a kernel that takes `GradientArrays`, the `PlainConv` and a `TileGrid`.
    """
    m, n, k, pitch = conv.window_size, conv.filters, conv.outputs, conv.padded_filters
    size, itemsize = conv.groups * m * pitch, arrays.sum_dtype(task.results[0].dtype).itemsize
    most_splits = ceil_div(k, SMALLEST_BLOCK_K * limits.SHORTEST_SPLIT)
    tile = tile_for(m, n, conv.groups * min(most_splits, multiprocessors), multiprocessors)
    blocks = tile.count_in(m, n) * conv.groups
    to_fill = multiprocessors * limits.RESIDENT_THREADS // (blocks * tile.threads)
    splits = max(min(to_fill, most_splits, limits.SPARE_BYTES // (2 * size * itemsize)), 1)
    grid = _grid(tile, conv, m, k, min(ceil_div(k, splits), limits.LONGEST_SUM), size)
    splits, tap_step = ceil_div(k, grid.k_per_split), conv.padded_channels.value * pitch
    launch = GpuLaunch(kernel_for(tile), blocks * splits, tile.threads, as_int32((conv, grid)))
    parts = SplitLayout(splits, size, m * pitch, tap_step, filter_step=1, channel_step=pitch)
    return plan_split_gradient(task, launch, parts)
