"""The im2col matrix `[output, window entry]`, read straight from the input.

    output = image * pixels + pixel
    entry = tap * padded_channels + channel
    im2col[output, entry] = source[image, channel, pixel * stride + tap * dilation + origin]

`origin` is minus the leading padding; each phase of an input gradient has its own.
`locate_output` and `source_offset` do that sum along the depth, the height and the width.

The channels are padded with zeros to a multiple of four, so four entries in a row share one tap.
Anything outside the input, or beyond the matrix's last row or column, is zero. So a tile may hang
over the edge of the matrix.
"""

from functools import cache

from numbaconv.cuda.common.fast_divmod import fast_divmod
from numbaconv.cuda.common.vectors import Vec4
from numbaconv.cuda.conv.implicit_gemm import GemmBlock
from numbaconv.cuda.conv.plain_conv import locate_output, source_offset
from numbaconv.cuda.runtime.aliases import DeviceFunction, Scalar
from numbaconv.cuda.runtime.compiler import device_function, int32


@cache
def im2col_reader(load: DeviceFunction) -> DeviceFunction:
    """`load` is `load_vec4` if four channels lie side by side in memory, or else `load_scalars`."""

    @device_function
    def read_im2col(block: GemmBlock, output: int, entry: int, zero: Scalar) -> Vec4:
        """`im2col[output, entry : entry + 4]`, of this block's group."""
        conv, step = block.conv, block.conv.source.channel
        tap, channel = fast_divmod(entry, conv.padded_channels)
        offset, is_inside = source_offset(conv, locate_output(conv, output), tap)
        offset = int32(offset + (block.group * conv.channels + channel) * step)
        count = int32(conv.channels - channel) if entry < conv.window_size else int32(0)
        is_inside &= output < conv.outputs
        return load(block.given.source, offset, step, count, is_inside, zero)

    return read_im2col
