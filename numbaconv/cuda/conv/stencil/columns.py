"""A patch's halo for one channel and one column of the window: a column of the source."""

from typing import NamedTuple

from numbaconv.core.window import ceil_div
from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod, is_below
from numbaconv.cuda.common.intrinsics import advance, advance_by_steps, read_if_below, unrolled
from numbaconv.cuda.conv.plain_conv import OutputPixel, PlainConv
from numbaconv.cuda.runtime.aliases import DeviceFunction, Pointer, Scalar
from numbaconv.cuda.runtime.compiler import device_function, int32

ROWS = 8  # the outputs of a patch
TALLEST_HALO = 32  # so many pixels stay in registers beside the sums


class ColumnShape(NamedTuple):
    """What is compiled in."""

    taps: int  # along the height
    stride: int  # likewise
    filters: int  # of one thread

    @classmethod
    def of(cls, conv: PlainConv) -> "ColumnShape":
        return cls(conv.height.taps.value, conv.height.stride, min(conv.filters, 4))

    def __str__(self) -> str:
        return f"k{self.taps}s{self.stride}f{self.filters}"

    @property
    def halo(self) -> int:
        return (ROWS - 1) * self.stride + self.taps


class Patches(NamedTuple):
    """A patch's number counts through the outputs' columns, then down, and then the images."""

    total: FastDivmod
    down: FastDivmod
    filter_fours: FastDivmod

    @classmethod
    def of(cls, conv: PlainConv) -> "Patches":
        rows = conv.height.outputs.value
        down = ceil_div(rows, ROWS)
        fours = FastDivmod.of(conv.padded_filters // 4)
        return cls(FastDivmod.of(conv.outputs // rows * down), FastDivmod.of(down), fours)


@device_function
def first_output(conv: PlainConv, patches: Patches, number: int) -> OutputPixel:
    rest, column = fast_divmod(number, conv.width.outputs)
    image, down = fast_divmod(rest, patches.down)
    return OutputPixel(image, int32(0), int32(down * ROWS), column)


class Column(NamedTuple):
    start: Pointer  # to its first pixel, which may lie outside the source
    top: int  # that pixel's row
    height: int  # of the source; zero, if the whole column is padding
    row_step: int


@device_function
def column_under(
    source: Pointer, conv: PlainConv, first: OutputPixel, channel: int, tap_column: int
) -> Column:
    height, width, steps = conv.height, conv.width, conv.source
    h = int32(first.row * height.stride + height.origin)
    w = int32(first.column * width.stride + width.origin + tap_column * width.dilation)
    row_step = int32(width.length * steps.pixel)
    plane = int32(first.image * steps.image + channel * steps.channel)
    start = advance(source, int32(plane + h * row_step + w * steps.pixel))
    return Column(start, h, height.length if is_below(w, width.length) else int32(0), row_step)


@device_function
def load_pixel(row: int, pixels: Pointer, column: Column, zero: Scalar) -> None:
    pointer = advance_by_steps(column.start, row, column.row_step)
    pixels[row] = read_if_below(column.top + row, column.height, pointer, zero)


def column_loader(shape: ColumnShape) -> DeviceFunction:
    """A function of `(pixels, column, zero)` that fills a local array."""
    return unrolled([(row,) for row in range(shape.halo)], load_pixel)
