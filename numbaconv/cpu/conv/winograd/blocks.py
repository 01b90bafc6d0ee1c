"""Group the tiles into blocks, and lay out a block's buffers."""

from itertools import accumulate

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.cpu import simd
from numbaconv.cpu.blocks import AXES, Grid, block_range, largest_box, new_tickets, records
from numbaconv.cpu.gemm.views import round_up
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.winograd.tiling import Tiling

# With fewer tiles, fetching the filters, or transforming their gradients back, would take too long.
BLOCK_TILES = 64
MOST_INPUT_BYTES = 8 * 2**20

# Where a tile starts in the two buffers, and how many of its rows and columns of outputs exist.
TILE = np.dtype([(name, np.int64) for name in ("source", "target", "rows", "columns")])


class Blocks:
    """A tiling's blocks, and the tables that a kernel needs to stage them."""

    def __init__(self, tiling: Tiling, most_tiles: int) -> None:
        tile_bytes = tiling.scheme.planes * tiling.layers * tiling.channels * tiling.dtype.itemsize
        most_tiles = min(most_tiles, BLOCK_TILES, MOST_INPUT_BYTES // tile_bytes)
        box = largest_box(tiling.lengths, lambda box: tiling.tiles(box) <= most_tiles)
        self.tiling = tiling
        self.grid = Grid([range(length) for length in tiling.lengths], box)
        self.tiles = tiling.tiles(box)
        source, target = tiling.source, tiling.target
        if source.channel_step == 1:
            source = source.for_box(box, tiling.lengths[-1])
        source_table, offsets = source.lay_out(box)
        target_table, _ = target.lay_out(box)
        self.target_cells = target.cells(box)
        # A transform reads whole vectors, even past the channels of the last cell.
        self.stage_size = round_up(source.buffer_size(box) + tiling.lanes)
        self.zeroed = self.stage_size * source.by_lines
        self.target_size = target.buffer_size(box)
        self.entries = max(source.cells(box), self.target_cells, tiling.scheme.points)

        # `taps[layer, i, j]` is the offset in the stage of a tap from its output's first.
        offsets = offsets.reshape([reach.taps for reach in source.reaches])
        picks = [
            np.arange(w.size) * each
            for w, each in zip(tiling.windows, tiling.spacings, strict=True)
        ]
        self.taps = tiling.by_layer(offsets[np.ix_(*picks)])

        # A row for each tile: its first output along the four axes, then the fields of `TILE`.
        firsts = []
        for axis, (span, spacing) in enumerate(zip(tiling.spans, tiling.spacings, strict=True)):
            cell, phase = np.divmod(np.arange(box[axis] * spacing), spacing)
            firsts.append(cell * span + phase)
        pattern = np.stack([each.ravel() for each in np.meshgrid(*firsts, indexing="ij")], axis=1)
        source_steps = source_table["buffer_step"]
        target_steps = target_table["array_step" if target.in_place else "buffer_step"]
        self.pattern = np.column_stack([pattern, pattern @ source_steps, pattern @ target_steps])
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
            "target_step": target.channel_step,
            "source_row": source_row,
            "source_column": source_column,
            "target_row": target_row,
            "target_column": target_column,
        }


class Scratch:
    """Each part's buffers, which lie end to end, and its tables."""

    def __init__(self, blocks: Blocks, buffers: dict[str, int], tables: int, *zeroed: str) -> None:
        """Junk in a panel's spare columns could make the arithmetic slow: name their buffers."""
        *starts, size = accumulate(map(round_up, buffers.values()), initial=0)
        self.starts, self._form = (
            dict(zip(buffers, starts, strict=True)),
            Format(blocks.tiling.dtype),
        )
        self._shapes = (size,), (tables, blocks.entries), (blocks.tiles,)
        self._zeroed = [(0, blocks.zeroed)] * (blocks.zeroed > 0)
        if blocks.tiling.panels.ragged:
            self._zeroed += [(self.starts[name], buffers[name]) for name in zeroed]
        self.part_bytes = (
            size * self._form.dtype.itemsize
            + 8 * tables * blocks.entries
            + TILE.itemsize * blocks.tiles
        )

    def arrays(self, parts: int) -> tuple[np.ndarray, ...]:
        """The buffers, the tables, the lists of tiles, and the tickets."""
        buffer_shape, tables_shape, tiles_shape = ((parts, *shape) for shape in self._shapes)
        buffers = arrays.empty(buffer_shape, self._form)
        for start, size in self._zeroed:
            buffers[:, start : start + size] = 0
        return (
            buffers,
            np.empty(tables_shape, np.int64),
            np.empty(tiles_shape, TILE),
            new_tickets(parts),
        )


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
            tile.source, tile.target = entry[AXES], entry[AXES + 1]
            tile.rows = min((rows - entry[2] - 1) // height.spacing + 1, height.tile)
            tile.columns = min((columns - entry[3] - 1) // width.spacing + 1, width.tile)
            count += 1
    return count


@compiled
def locate_block(
    grid: np.ndarray, axes: np.ndarray, view: np.ndarray, block: int
) -> tuple[int, int]:
    """Where a block's first output lies in the array that `view` describes, and how many it has."""
    corner, outputs = 0, 1
    for axis in range(AXES):
        start, stop = block_range(grid[axis], block)
        corner += start * axes[axis].span * view[axis].array_step
        outputs *= min(stop * axes[axis].span, axes[axis].outputs) - start * axes[axis].span
    return corner, outputs


@compiled(forceinline=True)
def locate_output(tile: np.record, sizes: np.record, row: int, column: int) -> tuple[int, int]:
    """Where one of a tile's outputs has its window in the source, and its place in the target."""
    return (
        tile.source + row * sizes.source_row + column * sizes.source_column,
        tile.target + row * sizes.target_row + column * sizes.target_column,
    )
