"""Cut a convolution's outputs into tiles.

Height and width each get a `MinimalFilter`, if they have 3 or 5 taps. The taps along any other
axis, such as the depth, are *outer taps*: the products sum over them as they do over channels.

With a dilation `d`, a tile takes every `d`-th output, so `d` tiles interleave to cover one *span*.
For F(4, 3) and a dilation of 2, a span is 8 outputs: one tile has 0, 2, 4, 6, and one the rest.
"""

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import Pass, Task
from numbaconv.core.window import Window, ceil_div
from numbaconv.cpu import simd
from numbaconv.cpu.common.blocking import four_axes, source_and_target
from numbaconv.cpu.common.panels import Panels
from numbaconv.cpu.common.views import Access, ArrayView, pitch_for
from numbaconv.cpu.conv.winograd.matrices import MinimalFilter

MOST_DILATION = 4
UNTRANSFORMED = MinimalFilter()


class Scheme(NamedTuple):
    """For example F(4x4, 3x3). The kernels are compiled for each."""

    height: MinimalFilter
    width: MinimalFilter

    @property
    def points(self) -> int:
        return self.height.points * self.width.points

    @property
    def products(self) -> int:
        """The matrix products of a block: one for each point, and the guard's."""
        return self.points + 1

    @property
    def taps(self) -> int:
        return self.height.taps * self.width.taps

    def __str__(self) -> str:
        return "_".join(f"f{axis.outputs}x{axis.taps}" for axis in self)


def schemes(problem: ConvProblem) -> Iterator[Scheme]:
    """Those that suit the problem, with six points along an axis or with four."""
    for points in (6, 4):
        axes = [
            MinimalFilter(points + 1 - window.size, window.size)
            if window.size in (3, 5) and window.size < points and window.dilation <= MOST_DILATION
            else UNTRANSFORMED
            for window in (Window(), *problem.windows)[-2:]
        ]
        if axes != [UNTRANSFORMED] * 2:
            yield Scheme(*axes)


class Tiling:
    """The tiles of one pass. An input gradient is the forward pass of the mirrored filter.

    The *source* is the array whose patches are transformed. The *target* has the tiles: it is the
    result or, for the weight gradient, `dy`.
    """

    def __init__(self, task: Task, scheme: Scheme) -> None:
        problem: ConvProblem = task.problem
        self.scheme, self.is_mirrored = scheme, task.pass_ is Pass.CONV_INPUT
        source_shape, target_shape = source_and_target(task)
        self.dtype = arrays.sum_dtype(task.results[0].dtype)
        self.lanes, self.channels = simd.lanes(self.dtype.itemsize), source_shape[1]
        self.panels = Panels.fit(1, target_shape[1], self.dtype)

        # Each of these has an entry for each of the four axes.
        self.windows = four_axes(Window(), problem.windows, Window())
        minimal_filters = UNTRANSFORMED, UNTRANSFORMED, *scheme
        axes = [*zip(self.windows, minimal_filters, strict=True)]
        self.spacings = [window.dilation if own.taps > 1 else 1 for window, own in axes]
        self.spans = [own.outputs * window.dilation if own.taps > 1 else 1 for window, own in axes]
        self.outputs = four_axes(problem.batch, target_shape[2:], 1)
        self.span_counts = tuple(map(ceil_div, self.outputs, self.spans))

        self.outer_taps = prod(window.size // own.taps for window, own in axes)
        self.k_size = self.outer_taps * self.channels
        # Packing goes by windows. All the inputs of a span make one, and so do its outputs.
        patches = [self._patches(*axis) for axis in axes]
        pitch = pitch_for(self.channels, self.dtype)
        self.source = ArrayView(source_shape, task.operands[0], patches, pitch)
        is_result = task.pass_ is not Pass.CONV_WEIGHT
        spans = [Access.forward(Window(span, span)) for span in self.spans]
        target_format = task.results[0] if is_result else task.operands[1]
        target = ArrayView(target_shape, target_format, spans, self.panels.width)
        has_panels = target.has_vectors_of(self.dtype) and not self.panels.is_ragged
        self.target = target._replace(in_place=is_result and has_panels)

    def _patches(self, window: Window, own: MinimalFilter) -> Access:
        before = window.span - 1 - window.before if self.is_mirrored else window.before
        if own.taps > 1:
            window = Window(
                own.points * window.dilation, own.outputs * window.dilation, mode=window.mode
            )
        return Access.forward(window._replace(before=before))

    def tiles(self, box: Shape) -> int:
        """Those in a box of spans."""
        return prod(box) * prod(self.spacings)

    @property
    def all_tiles(self) -> int:
        """With a dilation, some tiles of the last span may hold no output. They do not count."""
        return prod(
            outputs // span * spacing + min(outputs % span, spacing)
            for outputs, span, spacing in zip(self.outputs, self.spans, self.spacings, strict=True)
        )

    @property
    def macs(self) -> int:
        return self.all_tiles * self.scheme.points * self.k_size * self.panels.columns

    def padded(self, channels: int) -> int:
        return ceil_div(channels, self.lanes) * self.lanes

    def point_step(self, values: int) -> int:
        """Room for one point's values. An odd count of lines spreads the points over the cache."""
        line = arrays.CACHE_LINE // self.dtype.itemsize
        return (ceil_div(values, line) | 1) * line

    def by_outer_tap(self, taps: np.ndarray) -> np.ndarray:
        """From an entry for each tap of the filter, to `[outer tap, i, j]`."""
        (_, depth, height, width), (_, tall), (_, wide) = self.windows, *self.scheme
        split = taps.reshape(depth.size, height.size // tall, tall, width.size // wide, wide)
        return split.transpose(0, 1, 3, 2, 4).reshape(-1, tall, wide)
