"""How a block of outputs sees an array: which cells it needs, and their layout in a buffer."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any, NamedTuple

import numpy as np

from numbaconv.core.arrays import CACHE_LINE, Format, dense_steps
from numbaconv.core.indexing import MODES
from numbaconv.core.problem import Shape
from numbaconv.core.window import Window, ceil_div
from numbaconv.cpu import limits
from numbaconv.cpu.blocks import AXES, four_axes, records

# So many channel planes can be read side by side without evicting one another from the cache.
FEW_PLANES = 6


class Reach(NamedTuple):
    """What the outputs along one axis read.

    Output `o` uses window number `(o + lead) // spread`, and tap `t` of window `w` is at position
    `w * stride + shift(t)`. Only an input gradient has a `spread`: that many consecutive outputs,
    its phases, share a window, and each uses its own subset of the taps.
    """

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    origin: int = 0
    spread: int = 1
    lead: int = 0
    mode: str = "zeros"

    @classmethod
    def forward(cls, window: Window) -> "Reach":
        return cls(window.size, window.stride, window.dilation, -window.before, mode=window.mode)

    @classmethod
    def backward(cls, window: Window) -> "Reach":
        """Cell `i` gets tap `t` of output `(i + before - t * dilation) / stride`, if whole."""
        spread = window.stride
        return cls(window.size, 1, -window.dilation, spread - 1, spread, lead=window.before)

    def shift(self, tap: Any) -> Any:
        return (tap * self.dilation + self.origin) // self.spread

    def phases(self) -> np.ndarray:
        """The phase that each tap serves."""
        return -np.arange(self.taps) * self.dilation % self.spread

    @property
    def lowest_shift(self) -> int:
        return min(self.shift(0), self.shift(self.taps - 1))

    @property
    def span(self) -> int:
        return abs(self.shift(self.taps - 1) - self.shift(0)) + 1

    def strips(self, outputs: int, prefer_whole: bool) -> tuple[int, int]:
        """The number of strips that hold what so many outputs read, and the cells in each.

        One strip of consecutive cells serves overlapping windows best. Wide strides and dilations
        would fill it with unread cells, so then each tap gets a strip, with a cell per window.
        """
        windows = ceil_div(outputs - 1, self.spread) + 1
        whole = (windows - 1) * self.stride + self.span
        if whole <= self.taps * windows * (2 if prefer_whole else 1):
            return 0, whole
        return self.taps, windows


class View(NamedTuple):
    """A batch of shape `shape`, read by blocks through a buffer with `pitch` values per cell."""

    shape: Shape
    form: Format
    reaches: Sequence[Reach]
    pitch: int
    in_place: bool = False
    by_lines: bool = False
    plane: int = 0  # the values of one channel in the buffer, if channels are not innermost there

    def for_box(self, box: Shape, width: int) -> "View":
        """Copy whole lines, not cells, where blocks are as wide as the outputs.

        The padding at the ends of the lines is then never written: the buffer must start as zeros.
        """
        reach, (strips, cells) = self.reaches[-1], self._strips(box)[-1]
        is_plain = reach.mode == "zeros" and reach.spread == 1 and -cells < reach.lowest_shift <= 0
        if self.in_place or box[-1] < width or strips or reach.lead or not is_plain:
            return self
        if self.channel_step == 1:
            return self._replace(by_lines=self.pitch == self.shape[1])
        if self.shape[1] <= FEW_PLANES:
            return self._replace(by_lines=True, pitch=1, plane=self.cells(box))
        return self

    @property
    def channel_step(self) -> int:
        return dense_steps(self.shape, self.form.channels_last)[1]

    @property
    def product_channel_step(self) -> int:
        """The step between channels where the product finds them."""
        return self.channel_step if self.in_place else self.plane or 1

    def depth(self, tap_offsets: np.ndarray, channels: int) -> np.ndarray:
        """The offset from a window of each channel of each of these taps."""
        return np.add.outer(tap_offsets, np.arange(channels) * self.product_channel_step).ravel()

    def cells(self, box: Shape) -> int:
        """The most cells that a block of this size needs."""
        return prod(max(strips, 1) * cells for strips, cells in self._strips(box))

    def block_bytes(self, itemsize: int) -> int:
        """The room for a block. If one window overflows the cache, let neighbours share it."""
        return max(limits.BLOCK_BYTES, self.cells((1,) * AXES) * self.pitch * itemsize * 5 // 4)

    def has_vectors(self, dtype: np.dtype) -> bool:
        """Whether the array itself holds each cell's channels as the tile does."""
        return self.form.dtype == dtype and self.channel_step == 1

    def can_stay(self, dtype: np.dtype) -> bool:
        """Whether the product could read its `a` from the array about as fast as from a buffer."""
        return self.has_vectors(dtype) or (self.form.dtype == dtype and self.shape[1] <= FEW_PLANES)

    def buffer_size(self, box: Shape) -> int:
        return (
            0
            if self.in_place
            else round_up(self.cells(box) * (self.shape[1] if self.plane else self.pitch))
        )

    def lay_out(self, box: Shape) -> tuple[np.ndarray, np.ndarray]:
        """The table that `tables.py` reads, and the offset of each tap from its window."""
        batch_step, _, *spatial_steps = dense_steps(self.shape, self.form.channels_last)
        array_steps = four_axes(batch_step, spatial_steps, 0)
        lengths = four_axes(self.shape[0], self.shape[2:], 1)
        axes, tap_offsets, buffer_step = [], [], self.pitch
        for reach, (strips, cells), length, array_step in reversed(
            [*zip(self.reaches, self._strips(box), lengths, array_steps, strict=True)]
        ):
            cells_per_window = 1 if strips else reach.stride
            in_place_step = reach.stride * array_step
            axes.append(
                {
                    "length": length,
                    "mode": MODES[reach.mode],
                    "array_step": array_step,
                    "lead": reach.lead,
                    "spread": reach.spread,
                    "stride": reach.stride,
                    "dilation": reach.dilation,
                    "origin": reach.origin if strips else reach.lowest_shift * reach.spread,
                    "strips": max(strips, 1),
                    "cell_spacing": reach.stride if strips else 1,
                    "cells_of_window": 1 if strips else reach.span,
                    "cells_per_window": cells_per_window,
                    "buffer_step": buffer_step,
                    "strip_step": cells * buffer_step,
                    "in_place": self.in_place,
                    "row_step": in_place_step
                    if self.in_place
                    else min(cells_per_window, cells) * buffer_step,
                }
            )
            taps = np.arange(reach.taps)
            if self.in_place:
                tap_offsets.append(reach.shift(taps) * array_step)
            elif strips:
                tap_offsets.append(taps * cells * buffer_step)
            else:
                tap_offsets.append((reach.shift(taps) - reach.lowest_shift) * buffer_step)
            buffer_step *= max(strips, 1) * cells
        # What `stage_block` copies for each listed cell: from each plane, a run of values.
        copy = {
            "planes": 1,
            "plane_step": 0,
            "plane": 0,
            "run": self.shape[1],
            "run_step": self.channel_step,
            "shift": 0,
        }
        if self.by_lines:
            before, cells = -self.reaches[-1].lowest_shift, self._strips(box)[-1][1]
            axes[0] |= {"origin": 0, "cells_of_window": 1, "cells_per_window": 0}
            copy |= {
                "run": min(lengths[-1], cells - before) * self.pitch,
                "run_step": 1,
                "shift": before * self.pitch,
            }
            if self.plane:
                copy |= {
                    "planes": self.shape[1],
                    "plane_step": self.channel_step,
                    "plane": self.plane,
                }
        axes = [axis | copy for axis in axes]
        return records(*reversed(axes)), reduce(np.add.outer, reversed(tap_offsets)).ravel()

    def _strips(self, box: Shape) -> list[tuple[int, int]]:
        # Without channels innermost, only consecutive cells of a line can be moved as vectors.
        prefer_whole = (False, False, False, self.channel_step > 1)
        return list(map(Reach.strips, self.reaches, box, prefer_whole))


def round_up(values: int) -> int:
    """A buffer size that leaves the next buffer on a cache line."""
    return ceil_div(values, 16) * 16


def crowds_cache(channels: int, dtype: np.dtype) -> bool:
    """Whether cells with so many channels would all fall in a few of the cache's sets."""
    return channels * dtype.itemsize % (8 * CACHE_LINE) == 0


def staging_pitch(channels: int, dtype: np.dtype) -> int:
    """Room in a buffer for a cell's channels."""
    return channels + (CACHE_LINE // dtype.itemsize if crowds_cache(channels, dtype) else 0)
