"""The forward pass, and each stride phase of the input gradient, as an implicit GEMM.

    for output, filter:                 # M and N
        for entry:                      # K
            result[output, filter] += im2col[output, entry] * weights[entry, filter]

The weights were packed as `[group, entry, filter]`, with the filters padded to a multiple of four.
"""

from functools import cache

import numpy as np

from numbaconv.cuda.common.vectors import Patch, Vec4, load_scalars, load_vec4
from numbaconv.cuda.conv.gemm.im2col import im2col_reader
from numbaconv.cuda.conv.gemm.microkernel import GemmPass, gemm_kernel
from numbaconv.cuda.conv.gemm.staging import place_across_k, place_along_k, stash_along_k
from numbaconv.cuda.conv.implicit_gemm import SMALL_TILE, BlockTile, GemmBlock, store_row
from numbaconv.cuda.runtime.aliases import KernelFunction, Scalar
from numbaconv.cuda.runtime.compiler import device_function, int32


@device_function
def store_patch(block: GemmBlock, row: int, column: int, patch: Patch) -> None:
    """Four outputs by four filters. `store_row` adds the bias, and applies any epilogue."""
    store_row(block, row, column, patch[0])
    store_row(block, int32(row + 1), column, patch[1])
    store_row(block, int32(row + 2), column, patch[2])
    store_row(block, int32(row + 3), column, patch[3])


@cache
def forward_kernel(dtype: np.dtype, loads_vec4: bool, tile: BlockTile) -> KernelFunction:
    read_im2col = im2col_reader(load_vec4 if loads_vec4 else load_scalars)
    columns, all_fetch_b = tile.columns, tile.rows == tile.columns

    @device_function
    def fetch(block: GemmBlock, k: int, zero: Scalar) -> tuple[Vec4, Vec4]:
        """Four entries of one output, and four filters of one entry."""
        conv = block.conv
        row, step = place_along_k()
        a = read_im2col(block, int32(block.top + row), int32(k + step), zero)

        column, step = place_across_k()
        first_filter, entry = int32(block.left + column), int32(k + step)
        count = int32(conv.filters - first_filter) if all_fetch_b or column < columns else int32(0)
        line = block.group * conv.window_size + entry
        offset = int32(line * conv.padded_filters + first_filter)
        return a, load_vec4(block.given.weights, offset, 1, count, entry < conv.window_size, zero)

    name = f"gemm_{tile}_{dtype}_{'vec4' if loads_vec4 else 'scalar'}"
    may_split = tile == SMALL_TILE  # the larger tiles have no register to spare for that
    return gemm_kernel(tile, dtype, GemmPass(name, fetch, stash_along_k, store_patch, may_split))
