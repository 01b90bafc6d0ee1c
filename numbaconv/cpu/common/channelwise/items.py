"""Cut a pass that treats each channel alone into items: a box of pixels in one channel block."""

from collections.abc import Sequence
from itertools import product
from math import prod
from typing import NamedTuple

from numbaconv.core.arrays import Format
from numbaconv.core.indexing import PoolAxis, outputs_reaching, window_within
from numbaconv.core.problem import Shape
from numbaconv.core.window import ceil_div
from numbaconv.cpu.common.blocking import largest_box
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.launch import table
from numbaconv.cpu.runtime.workspace import Buffer

PREFETCH_UNIT = 64
LARGEST_BUFFER = 2**22  # bytes
CACHED_BYTES = 2**23  # an input this small is probably in the cache, and not worth prefetching

Ranges = list[tuple[int, int]]  # along each axis, a start and a stop


class PixelBox(NamedTuple):
    layer: int
    layer_stop: int
    row: int
    row_stop: int
    column: int
    column_stop: int
    first: int  # the run of consecutive pixels that holds it
    stop: int
    plane_size: int  # of its array, in pixels
    prefetch_rate: int = 0  # pixels to prefetch for every `PREFETCH_UNIT` that a kernel visits


class ChannelBlocks(NamedTuple):
    """Each image's groups are cut into blocks. For a pool, a group is one channel."""

    images: int
    image_groups: int
    groups: int  # of a whole block
    group_sizes: tuple[int, int]  # its channels in the input, and in the output

    @property
    def in_image(self) -> int:
        return ceil_div(self.image_groups, self.groups)

    @property
    def pitches(self) -> tuple[int, ...]:
        return tuple(self.groups * size for size in self.group_sizes)


class Side(NamedTuple):
    """One array's part of each item."""

    boxes: Sequence[PixelBox]
    channels: int  # of an image
    pitch: int  # the channels of a whole block


class Items(NamedTuple):
    """Items count through the boxes, then an image's channel blocks, and then the images."""

    total: int
    blocks: int  # in an image
    axes: Sequence[PoolAxis]  # depth, height and width
    inputs: Side  # that an item reads
    outputs: Side  # that it visits
    own: Side  # that it writes: its outputs or, going backward, some inputs


class Channelwise:
    def __init__(
        self, axes: tuple[PoolAxis, ...], blocks: ChannelBlocks, form: Format, is_forward: bool
    ) -> None:
        self.axes, self.blocks, self.dtype, self.is_forward = axes, blocks, form.dtype, is_forward
        self.is_planar, self.pitch = not form.channels_last, max(blocks.pitches)
        self.inputs, self.outputs = zip(
            *((axis.length, axis.outputs) for axis in axes), strict=True
        )
        self.lengths = self.outputs if is_forward else self.inputs
        # Going backward, a stride may leave some pixels out of every window. They need no buffer.
        period = tuple(1 if is_forward else min(axis.stride, axis.length) for axis in axes)
        self._least_bytes = self._buffer_bytes(period)

    def rejection(self) -> str | None:
        if self.is_planar and self._least_bytes > LARGEST_BUFFER:
            return "a window's pixels lie too far apart for its buffers"
        return None

    def cut(self, parts: int, visits: Shape, patch: int = 1) -> tuple[Items, Buffer]:
        """The items, and a buffer for any run.

        A kernel's loops cover the shape `visits`, and compute `patch` pixels at once.
        """
        # A box holds at least a few windows, so that little is fetched twice.
        room = max(limits.BLOCK_BYTES // 3, 3 * self._least_bytes)
        blocks = self.blocks.images * self.blocks.in_image
        share = max(prod(self.lengths) * blocks // (4 * parts if parts > 1 else 1), patch)
        sizes = largest_box(
            self.lengths, lambda box: prod(box) <= share and self._buffer_bytes(box) <= room
        )
        cuts = (
            [(start, min(start + size, length)) for start in range(0, length, size)]
            for size, length in zip(sizes, self.lengths, strict=True)
        )
        boxes = [self._boxes(list(own)) for own in product(*cuts)]
        is_far = (
            not self.is_planar
            and blocks * self.pitch * prod(self.inputs) * self.dtype.itemsize > CACHED_BYTES
        )
        inputs, outputs, own = (
            table(
                box._replace(prefetch_rate=is_far * box.plane_size * PREFETCH_UNIT // prod(visits))
                for box in kind
            )
            for kind in zip(*boxes, strict=True)
        )
        longest = max(box.stop - box.first for three in boxes for box in three)
        x, y = (
            (self.blocks.image_groups * size, self.blocks.groups * size)
            for size in self.blocks.group_sizes
        )
        sides = Side(inputs, *x), Side(outputs, *y), Side(own, *(y if self.is_forward else x))
        items = Items(blocks * len(boxes), self.blocks.in_image, table(self.axes), *sides)
        return items, Buffer(longest * self.pitch * self.is_planar, self.dtype)

    def _boxes(self, own: Ranges) -> list[PixelBox]:
        outputs = own if self.is_forward else list(map(outputs_reaching, self.axes, own))
        inputs = list(map(_read_by, self.axes, outputs))
        return [_box(inputs, self.inputs), _box(outputs, self.outputs), _box(own, self.lengths)]

    def _buffer_bytes(self, sizes: Shape) -> int:
        """For an item in the middle, where no edge cuts its windows short."""
        starts = [(length - size) // 2 for length, size in zip(self.lengths, sizes, strict=True)]
        boxes = self._boxes([(at, at + size) for at, size in zip(starts, sizes, strict=True)])
        return max(box.stop - box.first for box in boxes) * self.pitch * self.dtype.itemsize


def _read_by(axis: PoolAxis, outputs: tuple[int, int]) -> tuple[int, int]:
    """The range of pixels that some outputs' windows span."""
    solid = axis._replace(dilation=1)
    first, _ = window_within(solid, outputs[0], 0, axis.length)
    last, pixels = window_within(solid, outputs[1] - 1, 0, axis.length)
    return first, min(last + pixels, axis.length) if outputs[0] < outputs[1] else first


def _box(ranges: Ranges, lengths: Shape) -> PixelBox:
    first = last = 0
    for (start, stop), length in zip(ranges, lengths, strict=True):
        first, last = first * length + start, last * length + stop - 1
    if any(start >= stop for start, stop in ranges):
        first, last = 0, -1
    return PixelBox(*ranges[0], *ranges[1], *ranges[2], first, last + 1, prod(lengths))
