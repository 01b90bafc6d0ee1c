"""Group the tiles into blocks. A thread packs, transforms and multiplies one block at a time."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.common.blocking import AXES, BlockGrid, block_range, largest_box
from numbaconv.cpu.common.indirection import BlockView
from numbaconv.cpu.conv.winograd.tiling import Tiling
from numbaconv.cpu.runtime.kernel import Flat, Table, compiled, inlined
from numbaconv.cpu.runtime.launch import row_dtype, table
from numbaconv.cpu.runtime.workspace import Buffer

# With fewer tiles, fetching the filters, or transforming their gradients back, would take too long.
BLOCK_TILES = 64
MOST_INPUT_BYTES = 8 * 2**20


class Tile(NamedTuple):
    source: int  # where its patch starts in the packed source
    target: int  # where its first output lies, counted from the block's
    rows: int  # of its outputs: fewer at the edges of an image
    columns: int


class TileOfFullBlock(NamedTuple):
    image: int  # its first output, counted from the block's
    layer: int
    row: int
    column: int
    source: int  # as in `Tile`
    target: int


class TileAxis(NamedTuple):
    outputs: int
    span: int
    spacing: int  # between two outputs of a tile


class TileLayout(NamedTuple):
    """The blocks of both views count spans, not pixels."""

    axes: Sequence[TileAxis]
    full_block: Sequence[TileOfFullBlock]
    source: BlockView
    target: BlockView
    outer_taps: Table  # each one's offset in the packed source
    source_row: int  # between the rows of a patch, in the packed source
    source_column: int
    target_row: int  # between the rows of a tile, in the target or in its buffer
    target_column: int


class TileBlocks:
    """A tiling's blocks: their `layout` for a kernel, and the `buffers` that both kernels have."""

    def __init__(self, tiling: Tiling, most_tiles: int) -> None:
        tile_bytes = tiling.scheme.products * tiling.k_size * tiling.dtype.itemsize
        most_tiles = min(most_tiles, BLOCK_TILES, MOST_INPUT_BYTES // tile_bytes)
        box = largest_box(tiling.span_counts, lambda box: tiling.tiles(box) <= most_tiles)
        self.grid, self.tiles = BlockGrid.over(tiling.span_counts, box), tiling.tiles(box)
        source, target, spacings = tiling.source, tiling.target, tiling.spacings
        if source.channel_step == 1:
            source = source.with_line_copies(box, tiling.span_counts[-1])
        (source_view, offsets) = source.lay_out(self.grid)
        (target_view, _) = target.lay_out(self.grid)
        self.outputs, self.target_size = target.pixels(box), target.buffer_size(box)
        self.buffers = {
            # A transform reads whole vectors, even past the channels of the last pixel.
            "source": Buffer(source.buffer_size(box) + tiling.lanes, tiling.dtype, source.by_lines),
            "noise": Buffer(tiling.panels.width, tiling.dtype),
            "zeros": Buffer(tiling.panels.width, tiling.dtype, is_zeroed=True),
            "tiles": Buffer(self.tiles, row_dtype(Tile)),
            "doubts": Buffer(tiling.scheme.points),
            **dict.fromkeys(("offsets", "slots"), Buffer(max(source.pixels(box), self.outputs))),
        }

        # `taps[outer tap, i, j]` leads from an output's window to a tap, in the packed source.
        offsets = offsets.reshape([len(access.shifts) for access in source.accesses])
        picks = [np.arange(w.size) * step for w, step in zip(tiling.windows, spacings, strict=True)]
        self.taps = tiling.by_outer_tap(offsets[np.ix_(*picks)])

        source_steps = np.asarray(source_view.axes)["buffer_step"]
        target_steps = np.asarray(target_view.axes)[
            "array_step" if target.in_place else "buffer_step"
        ]
        firsts = (
            [number * span + phase for number in range(size) for phase in range(spacing)]
            for size, span, spacing in zip(box, tiling.spans, spacings, strict=True)
        )
        full_block = table(
            TileOfFullBlock._make((*first, source_steps @ first, target_steps @ first))
            for first in product(*firsts)
        )
        axes = table(map(TileAxis, tiling.outputs, tiling.spans, spacings))
        steps = *(source_steps * spacings)[2:], *(target_steps * spacings)[2:]
        views = source_view, target_view
        self.layout = TileLayout(axes, full_block, *views, self.taps[:, 0, 0].copy(), *steps)


@compiled
def list_tiles(layout: TileLayout, block: int, tiles: Flat) -> int:
    """Fill a table of `Tile` with those of a block that hold an output; count them."""
    simd.keep_small()
    blocks, axes, count = layout.target.blocks, layout.axes, 0
    height, width = axes[2], axes[3]
    # The outputs from the block's corner to the end of each axis.
    images = axes[0].outputs - block_range(blocks[0], block)[0]
    layers = axes[1].outputs - block_range(blocks[1], block)[0]
    rows = height.outputs - block_range(blocks[2], block)[0] * height.span
    columns = width.outputs - block_range(blocks[3], block)[0] * width.span
    for first in layout.full_block:
        if (
            first.image < images
            and first.layer < layers
            and first.row < rows
            and first.column < columns
        ):
            tile, count = tiles[count], count + 1
            tile.source, tile.target = first.source, first.target
            tile.rows = (min(rows - first.row, height.span) - 1) // height.spacing + 1
            tile.columns = (min(columns - first.column, width.span) - 1) // width.spacing + 1
    return count


@compiled
def locate_block(layout: TileLayout, block: int) -> tuple[int, int]:
    """Where a block's first output lies in the target, and how many outputs it has."""
    corner, outputs = 0, 1
    for number in range(AXES):
        axis, (start, stop) = layout.axes[number], block_range(layout.target.blocks[number], block)
        corner += start * axis.span * layout.target.axes[number].array_step
        outputs *= min(stop * axis.span, axis.outputs) - start * axis.span
    return corner, outputs


@inlined
def locate_output(layout: TileLayout, tile: Tile, row: int, column: int) -> tuple[int, int]:
    """Where one of a tile's outputs has its window in the source, and its place in the target."""
    window = tile.source + row * layout.source_row + column * layout.source_column
    return window, tile.target + row * layout.target_row + column * layout.target_column
