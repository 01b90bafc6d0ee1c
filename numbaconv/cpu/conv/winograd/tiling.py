"""Cut a convolution's outputs into tiles.

Height and width each get a `Form`. The taps of an axis that has none, such as the depth, are
`layers`: the product treats them as more channels. With a dilation `d`, every `d`-th output belongs
to one tile, so the grid's cell is `d` interleaved tiles.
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
from numbaconv.cpu.blocks import four_axes
from numbaconv.cpu.gemm.product import Panels
from numbaconv.cpu.gemm.views import Reach, View, staging_pitch
from numbaconv.cpu.winograd.matrices import Form

MOST_DILATION = 4


class Scheme(NamedTuple):
    height: Form
    width: Form

    @property
    def points(self) -> int:
        return self.height.cells * self.width.cells

    @property
    def planes(self) -> int:
        """The products of a block: one for each point, and the guard's."""
        return self.points + 1

    @property
    def taps(self) -> int:
        return self.height.taps * self.width.taps

    def __str__(self) -> str:
        return "_".join(f"f{form.outputs}x{form.taps}" for form in self)


def schemes(problem: ConvProblem) -> Iterator[Scheme]:
    """Those that suit the problem, with tiles of six cells or of four."""
    for cells in (6, 4):
        forms = [
            Form(cells + 1 - window.size, window.size)
            if window.size in (3, 5) and window.size < cells and window.dilation <= MOST_DILATION
            else Form()
            for window in (Window(), *problem.windows)[-2:]
        ]
        if forms != [Form()] * 2:
            yield Scheme(*forms)


class Tiling:
    """The geometry of one pass. An input gradient is the forward pass of the mirrored filter."""

    def __init__(self, task: Task, scheme: Scheme) -> None:
        problem: ConvProblem = task.problem
        self.scheme, self.is_mirrored = scheme, task.pass_ is Pass.CONV_INPUT
        shapes = problem.input_shape, problem.output_shape
        source_shape, target_shape = reversed(shapes) if self.is_mirrored else shapes
        target_format = task.operands[1] if task.pass_ is Pass.CONV_WEIGHT else task.results[0]
        self.dtype = arrays.sum_dtype(task.results[0].dtype)
        self.lanes = simd.lanes(self.dtype.itemsize)
        self.channels = source_shape[1]
        self.panels = Panels.fit(1, target_shape[1], self.dtype)

        self.windows = four_axes(Window(), problem.windows, Window())
        self.forms = Form(), Form(), *scheme
        self.spacings = [w.dilation if f.taps > 1 else 1 for w, f in self._axes()]
        self.spans = [
            form.outputs * each for form, each in zip(self.forms, self.spacings, strict=True)
        ]
        self.outputs = four_axes(problem.batch, target_shape[2:], 1)
        self.lengths = tuple(map(ceil_div, self.outputs, self.spans))
        self.layers = prod(window.size // form.taps for window, form in self._axes())
        self.source = View(
            source_shape,
            task.operands[0],
            [self._reach(*axis) for axis in self._axes()],
            staging_pitch(self.channels, self.dtype),
        )
        tiles = [Reach(span, span) for span in self.spans]
        self.target = View(target_shape, target_format, tiles, self.panels.width)
        has_panels = self.target.has_vectors(self.dtype) and not self.panels.ragged
        if has_panels and task.pass_ is not Pass.CONV_WEIGHT:
            self.target = self.target._replace(in_place=True)

    def _axes(self) -> Iterator[tuple[Window, Form]]:
        return zip(self.windows, self.forms, strict=True)

    def _reach(self, window: Window, form: Form) -> Reach:
        before = window.span - 1 - window.before if self.is_mirrored else window.before
        if form.taps == 1:
            return Reach.forward(window._replace(before=before))
        cells, outputs = form.cells * window.dilation, form.outputs * window.dilation
        return Reach(cells, outputs, origin=-before, mode=window.mode)

    def tiles(self, box: Shape) -> int:
        return prod(box) * prod(self.spacings)

    @property
    def all_tiles(self) -> int:
        """Less those of a dilated grid's last cell that hold no output."""
        return prod(
            outputs // span * spacing + min(outputs % span, spacing)
            for outputs, span, spacing in zip(self.outputs, self.spans, self.spacings, strict=True)
        )

    @property
    def macs(self) -> int:
        depth = self.layers * self.channels
        return self.all_tiles * self.scheme.points * depth * self.panels.columns

    def padded(self, channels: int) -> int:
        return ceil_div(channels, self.lanes) * self.lanes

    def point_step(self, values: int) -> int:
        """Room for one point's values. An odd count of lines spreads the points over the cache."""
        line = arrays.CACHE_LINE // self.dtype.itemsize
        return (ceil_div(values, line) | 1) * line

    def by_layer(self, taps: np.ndarray) -> np.ndarray:
        """From an entry for each tap of the four axes, to `[layer, i, j]`."""
        (_, tall), (_, wide) = self.scheme
        split = taps.reshape(taps.shape[1], -1, tall, taps.shape[3] // wide, wide)
        return split.transpose(0, 1, 3, 2, 4).reshape(-1, tall, wide)
