"""Cut a convolution's outputs into tiles, and the tiles into blocks.

Height and width each get a `Form`. The taps of an axis that has none, such as the depth, are
`layers`: the product treats them as more channels. With a dilation `d`, every `d`-th output belongs
to one tile, so the grid's cell is `d` interleaved tiles.
"""

import operator
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv import arrays
from numbaconv.algorithm import Pass, Task
from numbaconv.cpu import simd
from numbaconv.cpu.blocks import AXES, Grid, block_range, four_axes, records
from numbaconv.cpu.gemm.product import Panels
from numbaconv.cpu.gemm.views import Reach, View, round_up, staging_pitch
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.winograd.matrices import Form
from numbaconv.problem import ConvProblem, Shape
from numbaconv.window import Window, ceil_div

MOST_DILATION = 4

# Where a tile starts in the two buffers and among the staged cells, and how many of its rows and
# columns of outputs exist.
TILE = np.dtype([(name, np.int64) for name in ("source", "target", "cell", "rows", "columns")])


class Scheme(NamedTuple):
    height: Form
    width: Form

    @property
    def points(self) -> int:
        return self.height.cells * self.width.cells

    @property
    def taps(self) -> int:
        return self.height.taps * self.width.taps

    @property
    def outputs(self) -> int:
        return self.height.outputs * self.width.outputs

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
        is_whole = not any(map(operator.mod, self.outputs, self.spans)) and not self.panels.ragged
        if is_whole and self.target.has_vectors(self.dtype) and task.pass_ is not Pass.CONV_WEIGHT:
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


class Blocks:
    """A tiling's blocks of the size `box`: the tables that a kernel needs to stage them."""

    def __init__(self, tiling: Tiling, box: Shape) -> None:
        self.grid = Grid([range(length) for length in tiling.lengths], box)
        self.tiles = tiling.tiles(box)
        source, target = tiling.source, tiling.target
        if source.channel_step == 1:
            source = source.for_box(box, tiling.lengths[-1])
        source_table, offsets = source.lay_out(box)
        target_table, _ = target.lay_out(box)
        self.cells, self.target_cells = source.cells(box), target.cells(box)
        # A transform reads whole vectors, even past the channels of the last cell.
        self.stage_size = round_up(source.buffer_size(box) + tiling.lanes)
        self.zeroed = self.stage_size * source.by_lines
        self.target_size = target.buffer_size(box)
        self.entries = max(self.cells, self.target_cells)

        # `taps[layer, i, j]` is the offset in the stage of a tap from its output's first.
        offsets = offsets.reshape([reach.taps for reach in source.reaches])
        picks = [
            np.arange(w.size) * each
            for w, each in zip(tiling.windows, tiling.spacings, strict=True)
        ]
        self.taps = self.by_layer(tiling, offsets[np.ix_(*picks)])

        # Along each axis, each tile's first output in the block, and its place in the two buffers.
        firsts, places = [], []
        for axis, (span, spacing) in enumerate(zip(tiling.spans, tiling.spacings, strict=True)):
            cell, phase = np.divmod(np.arange(box[axis] * spacing), spacing)
            firsts.append(cell * span + phase)
            places.append(firsts[-1])
        pattern = np.stack([each.ravel() for each in np.meshgrid(*firsts, indexing="ij")], axis=1)
        source_steps = source_table["buffer_step"]
        target_steps = target_table["array_step" if target.in_place else "buffer_step"]
        corners = pattern @ source_steps
        self.pattern = np.column_stack(
            [pattern, corners, pattern @ target_steps, corners // source.pitch]
        )
        axes = records(
            *(
                {"outputs": outputs, "span": span, "spacing": spacing, "tile": form.outputs}
                for outputs, span, spacing, form in zip(
                    tiling.outputs, tiling.spans, tiling.spacings, tiling.forms, strict=True
                )
            )
        )
        source_row, source_column = source_steps[2:] * tiling.spacings[2:]
        target_row, target_column = target_steps[2:] * tiling.spacings[2:]
        layers = self.taps[:, 0, 0].copy()
        self.tables = self.grid.table, source_table, target_table, axes, self.pattern, layers
        self.sizes = {
            **tiling.panels.sizes,
            "channels": tiling.channels,
            "pitch": source.pitch,
            "cells": self.cells,
            "target_step": target.channel_step,
            "source_row": source_row,
            "source_column": source_column,
            "target_row": target_row,
            "target_column": target_column,
            "cell_row": source_row // source.pitch,
            "cell_column": source_column // source.pitch,
            # A transform can multiply a value by a thousand, and the product by a weight.
            "safe_exponent": 2 * np.finfo(tiling.dtype).maxexp - 40,
        }

    @staticmethod
    def by_layer(tiling: Tiling, taps: np.ndarray) -> np.ndarray:
        """From an entry for each tap of the four axes, to `[layer, i, j]`."""
        height, width = tiling.scheme
        split = taps.reshape(
            taps.shape[1], -1, height.taps, taps.shape[3] // width.taps, width.taps
        )
        return split.transpose(0, 1, 3, 2, 4).reshape(-1, height.taps, width.taps)


@compiled
def list_tiles(
    grid: np.ndarray, axes: np.ndarray, pattern: np.ndarray, block: int, tiles: np.ndarray
) -> int:
    """List the tiles of a full block's `pattern` that this block has; count them."""
    simd.keep_small()
    images = axes[0].outputs - block_range(grid[0], block)[0]
    layers = axes[1].outputs - block_range(grid[1], block)[0]
    height, width, count = axes[2], axes[3], 0
    rows = height.outputs - block_range(grid[2], block)[0] * height.span
    columns = width.outputs - block_range(grid[3], block)[0] * width.span
    for number in range(len(pattern)):
        entry = pattern[number]
        if entry[0] < images and entry[1] < layers and entry[2] < rows and entry[3] < columns:
            tile = tiles[count]
            tile.source, tile.target, tile.cell = entry[AXES], entry[AXES + 1], entry[AXES + 2]
            tile.rows = min((rows - entry[2] - 1) // height.spacing + 1, height.tile)
            tile.columns = min((columns - entry[3] - 1) // width.spacing + 1, width.tile)
            count += 1
    return count
