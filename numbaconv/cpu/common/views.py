"""Plan how a block of outputs sees an array: which pixels it needs, and their layout in a buffer.

Along each axis the buffer has one or more *segments* of evenly spaced pixels. Overlapping windows
share one segment of consecutive pixels. A wide stride or dilation would fill that with pixels that
no tap reads, so then each tap gets a segment of its own, with a pixel for each window.

For three outputs of two taps, the buffer holds these pixels:

    stride 1:   0 1 2 3             one segment: 2 pixels for a window, and 1 for each further one
    stride 5:   0 5 10 | 1 6 11     two segments, with a spacing of 5
"""

from collections.abc import Sequence
from functools import lru_cache, reduce
from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core.arrays import CACHE_LINE, Format, dense_steps
from numbaconv.core.indexing import MODES
from numbaconv.core.phases import stride_phases
from numbaconv.core.problem import Shape
from numbaconv.core.window import Window, ceil_div
from numbaconv.cpu.common.blocking import AXES, BlockGrid, four_axes, steps_of
from numbaconv.cpu.common.indirection import BlockView, PixelCopy, ViewAxis
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.launch import table

# So many channel planes can be read side by side without evicting one another from the cache.
FEW_PLANES = 6


class Access(NamedTuple):
    """What the outputs along one axis read: tap `t` of output `o` is at the position

        o // phases * stride + shifts[t]

    Only a strided input gradient has several phases. So many consecutive outputs then share a
    window, and tap `t` serves just those with `o % phases == phase_of_tap[t]`.
    """

    shifts: np.ndarray
    phase_of_tap: np.ndarray
    stride: int
    phases: int
    mode: str

    @classmethod
    @lru_cache(maxsize=32)  # a network has few kinds of window, and each plan asks for eight
    def forward(cls, window: Window) -> "Access":
        shifts = np.arange(window.size) * window.dilation - window.before
        return cls(shifts, np.zeros_like(shifts), window.stride, 1, window.mode)

    @classmethod
    def backward(cls, window: Window) -> "Access":
        shifts, phase_of_tap = np.empty((2, window.size), np.int64)
        for phase in stride_phases(window, window.stride):
            shifts[phase.taps] = phase.origin + np.arange(len(phase.taps)) * phase.dilation
            phase_of_tap[phase.taps] = phase.pixels.start
        return cls(shifts, phase_of_tap, 1, window.stride, "zeros")

    @property
    def lowest_shift(self) -> int:
        return min(self.shifts.item(0), self.shifts.item(-1))

    @property
    def span(self) -> int:
        return abs(self.shifts.item(-1) - self.shifts.item(0)) + 1

    def stays_inside(self, length: int, outputs: int) -> bool:
        """Whether so many outputs read no padding of a source of this length."""
        end = (outputs - 1) // self.phases * self.stride + self.lowest_shift + self.span
        return self.lowest_shift >= 0 and end <= length

    def segments(self, outputs: int, prefer_shared: bool) -> "Segments":
        """The layout of what so many consecutive outputs read."""
        windows = ceil_div(outputs - 1, self.phases) + 1
        shared = (windows - 1) * self.stride + self.span
        if shared <= len(self.shifts) * windows * (2 if prefer_shared else 1):
            return Segments(1, shared, is_shared=True)
        return Segments(len(self.shifts), windows, is_shared=False)


SAME_PIXEL = Access.forward(Window())


class Segments(NamedTuple):
    number: int
    pixels: int  # in each
    is_shared: bool


class ArrayView(NamedTuple):
    """An array as a kernel's blocks read or write it. A `box` is the size of a block of outputs."""

    shape: Shape
    form: Format
    accesses: Sequence[Access]  # along the four axes
    pitch: int  # between two pixels in the buffer
    in_place: bool = False  # whether the kernel uses the array itself, and no buffer
    by_lines: bool = False  # whether whole lines are copied, not single pixels
    plane: int = 0  # the size of one channel in the buffer, if channels are not innermost there

    def with_line_copies(self, box: Shape, width: int) -> "ArrayView":
        """Copy whole lines where blocks are as wide as the outputs.

        That matters most for a first layer, whose pixels have three values. The padding at the
        ends of the lines is then never written: the buffer must start as zeros.
        """
        access, line = self.accesses[-1], self._segments(box)[-1]
        # A line must go into the buffer as it is, with nothing but zeros before and after it.
        is_plain = access.mode == "zeros" and access.phases == 1 and line.is_shared
        if (
            self.in_place
            or box[-1] < width
            or not is_plain
            or not -line.pixels < access.lowest_shift <= 0
        ):
            return self
        if self.channel_step == 1:
            return self._replace(by_lines=self.pitch == self.shape[1])
        if self.shape[1] <= FEW_PLANES:
            return self._replace(by_lines=True, pitch=1, plane=self.pixels(box))
        return self

    @property
    def channel_step(self) -> int:
        return dense_steps(self.shape, self.form.channels_last)[1]

    @property
    def packed_channel_step(self) -> int:
        """The step between channels where the microkernel finds them."""
        return self.channel_step if self.in_place else self.plane or 1

    def window_offsets(self, tap_offsets: np.ndarray, channels: int) -> np.ndarray:
        """The offset from a window's corner of each channel of each of these taps."""
        return np.add.outer(tap_offsets, np.arange(channels) * self.packed_channel_step).ravel()

    def pixels(self, box: Shape) -> int:
        """The most pixels that a block needs."""
        return prod(each.number * each.pixels for each in self._segments(box))

    def buffer_size(self, box: Shape) -> int:
        return (
            0 if self.in_place else self.pixels(box) * (self.shape[1] if self.plane else self.pitch)
        )

    def block_bytes(self, itemsize: int) -> int:
        """The room for a block. If one window overflows the cache, let neighbours share it."""
        return max(limits.BLOCK_BYTES, self.pixels((1,) * AXES) * self.pitch * itemsize * 5 // 4)

    def has_vectors_of(self, dtype: np.dtype) -> bool:
        """Whether the array itself holds each pixel's channels as the microkernel does."""
        return self.form.dtype == dtype and self.channel_step == 1

    def is_readable(self, dtype: np.dtype) -> bool:
        """Whether the microkernel could read `A` from the array about as fast as from a buffer."""
        return self.has_vectors_of(dtype) or (
            self.form.dtype == dtype and self.shape[1] <= FEW_PLANES
        )

    def lay_out(self, grid: BlockGrid) -> tuple[BlockView, np.ndarray]:
        """The view as kernels take it, and the offset of each tap from its window's corner."""
        lengths, layout = four_axes(self.shape[0], self.shape[2:], 1), self._segments(grid.box)
        array_steps, channel_step = steps_of(self.shape, self.form)
        sizes = [each.number * each.pixels for each in layout]
        axes, tap_offsets, origins = [], [], []
        for number, access in enumerate(self.accesses):
            (segments, pixels, is_shared), array_step = layout[number], array_steps[number]
            buffer_step = self.pitch * prod(sizes[number + 1 :])
            # Each tap's place and the distance between windows, in pixels of the buffer or array.
            taps, advance, step = np.arange(segments) * pixels, 1, buffer_step
            if self.in_place:
                taps, advance, step = access.shifts, access.stride, array_step
            elif is_shared:
                taps, advance = access.shifts - access.lowest_shift, min(access.stride, pixels)
            axis = ViewAxis(
                length=lengths[number],
                mode=MODES[access.mode],
                array_step=array_step,
                stride=access.stride,
                phases=access.phases,
                first_segment=sum(each.number for each in layout[:number]),
                segments=segments,
                spacing=1 if is_shared else access.stride,
                window_pixels=access.span if is_shared else 1,
                pixels_per_window=access.stride if is_shared else 1,
                buffer_step=buffer_step,
                segment_step=pixels * buffer_step,
                window_step=advance * step,
            )
            axes.append(axis)
            tap_offsets.append(taps * step)
            origins.append(np.array([access.lowest_shift]) if is_shared else access.shifts)
        copy = PixelCopy(self.shape[1], channel_step)
        if self.by_lines:  # the tables then list the first pixel of each line
            before, planes = -self.accesses[-1].lowest_shift, self.shape[1] if self.plane else 1
            axes[-1], origins[-1][0] = axes[-1]._replace(window_pixels=1, pixels_per_window=0), 0
            values = min(lengths[-1], layout[-1].pixels - before) * self.pitch
            copy = PixelCopy(values, 1, before * self.pitch, planes, self.plane)
        tables = grid.blocks, table(axes), np.concatenate(origins)
        view = BlockView(*tables, self.in_place, channel_step, copy)
        return view, reduce(np.add.outer, tap_offsets).ravel()

    def _segments(self, box: Shape) -> list[Segments]:
        # Without channels innermost, only consecutive pixels of a line can be moved as vectors.
        prefer_shared = (False, False, False, self.channel_step > 1)
        return list(map(Access.segments, self.accesses, box, prefer_shared))


def crowds_cache(channels: int, dtype: np.dtype) -> bool:
    """Whether pixels with so many channels would all fall in a few of the cache's sets."""
    return channels * dtype.itemsize % (8 * CACHE_LINE) == 0


def pitch_for(channels: int, dtype: np.dtype) -> int:
    """Room in a buffer for a pixel's channels."""
    return channels + (CACHE_LINE // dtype.itemsize if crowds_cache(channels, dtype) else 0)
