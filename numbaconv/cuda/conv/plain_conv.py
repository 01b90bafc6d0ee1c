"""A plain convolution with zero padding and 32-bit indices: all that a tuned kernel sees.

    result[image, group, filter, output] = sum over tap and channel of
        source[image, group, channel, output * stride + tap * dilation + origin] * weight[...]

The source is zero outside its edges. The forward pass is one of these. The input gradient is one
for each stride phase, with `dy` as the source, and so with channels and filters exchanged.
"""

from typing import NamedTuple

from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod, is_below
from numbaconv.cuda.common.layout import ArraySteps, Triple
from numbaconv.cuda.runtime.compiler import device_function, int32


class PlainAxis(NamedTuple):
    outputs: FastDivmod
    taps: FastDivmod
    stride: int
    dilation: int
    origin: int
    length: int  # of the source
    result_step: int  # between two outputs, in memory


class PlainConv(NamedTuple):
    depth: PlainAxis
    height: PlainAxis
    width: PlainAxis
    outputs: int  # pixels, over the whole batch
    image_outputs: int  # those of one image
    taps: int
    groups: int
    channels: int  # of the source, in a group
    padded_channels: FastDivmod  # the same, rounded up to whole vectors
    window_size: int  # taps times padded channels: the terms of one result
    filters: int  # channels of the result, in a group
    padded_filters: int
    source: ArraySteps
    result: ArraySteps
    result_start: int  # the offset of the first output
    stores_vec4: int  # whether the result's channels can be accessed four at a time

    @property
    def loads_vec4(self) -> bool:
        """The same for the source."""
        return self.source.channel == 1 and self.channels % 4 == 0


class OutputPixel(NamedTuple):
    image: int
    layer: int
    row: int
    column: int


@device_function
def locate_output(conv: PlainConv, output: int) -> OutputPixel:
    """`output` counts through the pixels of the whole batch."""
    line, column = fast_divmod(output, conv.width.outputs)
    plane, row = fast_divmod(line, conv.height.outputs)
    image, layer = fast_divmod(plane, conv.depth.outputs)
    return OutputPixel(image, layer, row, column)


@device_function
def locate_tap(conv: PlainConv, tap: int) -> Triple:
    line, column = fast_divmod(tap, conv.width.taps)
    layer, row = fast_divmod(line, conv.height.taps)
    return layer, row, column


@device_function
def source_offset(conv: PlainConv, output: OutputPixel, tap: int) -> tuple[int, bool]:
    """Where channel 0 under a tap of an output lies in the source, and whether it is inside."""
    return offset_under(conv, output, locate_tap(conv, tap))


@device_function
def offset_under(conv: PlainConv, output: OutputPixel, tap: Triple) -> tuple[int, bool]:
    """The same for a tap that is given by its layer, row and column."""
    depth, height, width = conv.depth, conv.height, conv.width
    tap_layer, tap_row, tap_column = tap
    d = int32(output.layer * depth.stride + tap_layer * depth.dilation + depth.origin)
    h = int32(output.row * height.stride + tap_row * height.dilation + height.origin)
    w = int32(output.column * width.stride + tap_column * width.dilation + width.origin)
    pixel = int32(int32(d * height.length + h) * width.length + w)
    is_inside = is_below(d, depth.length) & is_below(h, height.length) & is_below(w, width.length)
    return int32(output.image * conv.source.image + pixel * conv.source.pixel), is_inside


@device_function
def result_offset(conv: PlainConv, output: OutputPixel) -> int:
    """Where channel 0 of an output lies in the result."""
    pixel = output.layer * conv.depth.result_step + output.row * conv.height.result_step
    pixel += output.column * conv.width.result_step
    return int32(conv.result_start + output.image * conv.result.image + pixel)
