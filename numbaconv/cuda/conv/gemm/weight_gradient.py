"""The weight gradient as an implicit GEMM, with split-K.

    for split, entry, filter:           # M is the entries and N the filters
        for each output of the split:   # K
            partial_sums[split, entry, filter] += im2col[output, entry] * dy[output, filter]

M and N are small and K is huge, so K is split among the blocks. Later launches add up the splits
in a fixed order, and copy the sums into the weight's own layout.
"""

from functools import cache

import numpy as np

from numbaconv.cuda.common.vectors import Patch, Vec4, load_scalars, load_vec4, store_four
from numbaconv.cuda.conv.gemm.im2col import im2col_reader
from numbaconv.cuda.conv.gemm.microkernel import GemmPass, gemm_kernel
from numbaconv.cuda.conv.gemm.staging import place_across_k, stash_across_k
from numbaconv.cuda.conv.implicit_gemm import BlockTile, GemmBlock, partial_sums_offset
from numbaconv.cuda.conv.plain_conv import locate_output
from numbaconv.cuda.runtime.aliases import KernelFunction, Scalar
from numbaconv.cuda.runtime.compiler import device_function, int32


@device_function
def store_patch(block: GemmBlock, row: int, column: int, patch: Patch) -> None:
    """Four entries by four filters. Both axes of the partial sums are padded to multiples of four.

    One value at a time: a 16-byte store would tie the sums to aligned registers, and they spill.
    """
    conv, sums = block.conv, block.given.partial_sums
    entry, first_filter = int32(block.top + row), int32(block.left + column)
    if entry < conv.window_size and first_filter < conv.filters:
        offset, pitch = partial_sums_offset(block, entry, first_filter), conv.padded_filters
        store_four(sums, offset, 1, 4, False, patch[0])
        store_four(sums, offset + pitch, 1, 4, False, patch[1])
        store_four(sums, offset + 2 * pitch, 1, 4, False, patch[2])
        store_four(sums, offset + 3 * pitch, 1, 4, False, patch[3])


@cache
def weight_gradient_kernel(dtype: np.dtype, loads_vec4: bool, tile: BlockTile) -> KernelFunction:
    load = load_vec4 if loads_vec4 else load_scalars
    read_im2col = im2col_reader(load)
    columns, all_fetch_b = tile.columns, tile.rows == tile.columns

    @device_function
    def fetch(block: GemmBlock, k: int, zero: Scalar) -> tuple[Vec4, Vec4]:
        """Four entries and four filters of one output."""
        conv, steps = block.conv, block.conv.result  # `dy` is laid out as the forward result is
        own, step = place_across_k()
        output, first_filter = int32(k + step), int32(block.left + own)
        a = read_im2col(block, output, int32(block.top + own), zero)

        count = int32(conv.filters - first_filter) if all_fetch_b or own < columns else int32(0)
        image = locate_output(conv, output).image
        pixel = int32(output - image * conv.image_outputs)
        channel = int32(block.group * conv.filters + first_filter)
        offset = int32(int32(image * steps.image) + int32(channel * steps.channel))
        offset = int32(offset + pixel * steps.pixel)
        return a, load(block.given.dy, offset, steps.channel, count, output < conv.outputs, zero)

    name = f"gemm_weight_{tile}_{dtype}_{'vec4' if loads_vec4 else 'scalar'}"
    return gemm_kernel(tile, dtype, GemmPass(name, fetch, stash_across_k, store_patch, True))
