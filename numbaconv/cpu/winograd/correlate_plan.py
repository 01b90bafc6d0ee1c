"""Plan the forward pass and the input gradient."""

from itertools import accumulate
from math import prod

import numpy as np

from numbaconv import arrays
from numbaconv.algorithm import NOTHING, Epilogue, Plan, Task
from numbaconv.arrays import Format
from numbaconv.cpu import limits
from numbaconv.cpu.blocks import largest_box, new_tickets, records
from numbaconv.cpu.epilogue import unpack
from numbaconv.cpu.gemm.views import round_up, staging_pitch
from numbaconv.cpu.gemm.weights import kept
from numbaconv.cpu.threads import flat_operand, flat_result
from numbaconv.cpu.winograd.correlate import CHUNK, TABLES, kernels_for
from numbaconv.cpu.winograd.tiling import TILE, Blocks, Tiling
from numbaconv.window import ceil_div

BLOCK_TILES = 64
# Large filters that serve few tiles are not worth storing transformed. Each item then transforms
# its own, for a slab of channels at a time, and uses them while they are in the cache.
FEW_TILES, LARGE_FILTER_BYTES, SLAB = 128, 2**21, 64


def plan(task: Task, tiling: Tiling, threads: int) -> Plan:
    scheme, panels, dtype = tiling.scheme, tiling.panels, tiling.dtype
    depth, points = tiling.channels * tiling.layers, scheme.points
    parts = limits.parts_for(tiling.macs, threads)
    filter_bytes = points * depth * panels.total * panels.width * dtype.itemsize
    is_packed = task.is_frozen or tiling.all_tiles > FEW_TILES or filter_bytes < LARGE_FILTER_BYTES
    most_tiles = min(BLOCK_TILES, ceil_div(tiling.all_tiles * panels.total, parts))
    blocks = Blocks(
        tiling, largest_box(tiling.lengths, lambda box: tiling.tiles(box) <= most_tiles)
    )

    slab = tiling.padded(tiling.channels if is_packed else min(SLAB, tiling.channels))
    tile_pitch = staging_pitch(tiling.layers * slab, dtype)
    depth_each = min(slab, tiling.channels) * tiling.layers
    input_step, product_step, filter_step = (
        tiling.point_step(values)
        for values in (
            blocks.tiles * tile_pitch,
            blocks.tiles * panels.width,
            depth_each * panels.width,
        )
    )
    chunk_size = CHUNK * scheme.taps * panels.width
    buffers = {
        "stage": blocks.stage_size,
        "transformed": ceil_div(tiling.channels, slab) * points * input_step,
        "products": points * product_step,
        "sums": blocks.target_size,
        "chunk": chunk_size,
        "filters": 0 if is_packed else points * filter_step,
    }
    *starts, part_size = accumulate(map(round_up, buffers.values()), initial=0)
    part_bytes = (
        part_size * dtype.itemsize + 8 * TABLES * blocks.entries + TILE.itemsize * blocks.tiles
    )
    parts = min(parts, limits.affordable(part_bytes))
    bias_start = panels.total * points * filter_step if is_packed else 0
    packed_size = bias_start + (panels.total + 1) * panels.width

    taps, column_step = _tap_tables(task, tiling, blocks)
    sizes = records(
        blocks.sizes
        | dict(zip(buffers, starts, strict=True))
        | {
            "depth": depth,
            "taps": scheme.taps,
            "column_step": column_step,
            "slab": slab,
            "tile_pitch": tile_pitch,
            "input_step": input_step,
            "product_step": product_step,
            "filter_step": filter_step,
            "bias": bias_start,
        }
    )
    rows = np.outer([tile_pitch, panels.width], np.arange(blocks.tiles))
    steps = np.add.outer(
        np.arange(min(slab, tiling.channels)), np.arange(tiling.layers) * slab
    ).ravel()
    arguments = sizes, blocks.grid.taper(parts, panels.total), *blocks.tables, taps, rows, steps
    pack_filters, correlate = kernels_for(scheme)
    pack_parts = limits.parts_for(bias_start * limits.MOVE_COST, threads)

    def buffers_for(count: int, size: int, first_zero: int) -> np.ndarray:
        buffer = arrays.empty((count, size), Format(dtype))
        if panels.ragged:  # junk in the spare columns could make the arithmetic slow
            buffer[:, first_zero:][:, :chunk_size] = 0
        return buffer

    def pack(weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        packed = arrays.empty((packed_size,), Format(dtype))
        packed[bias_start:] = 0
        if bias is not None:
            packed[bias_start:][: panels.columns] = bias
        if is_packed:
            chunks = buffers_for(pack_parts, chunk_size, 0)
            pack_filters(pack_parts, flat_operand(weight), packed, chunks, sizes, taps)
        return packed

    def run(*given: np.ndarray, epilogue: Epilogue = NOTHING, store: dict | None = None) -> None:
        source, *weights, target = given
        packed = kept(store, (scheme, dtype), lambda: pack(*weights))
        operands = flat_operand(source), flat_operand(weights[0]), flat_result(target), packed
        scratch = (
            buffers_for(parts, part_size, sizes[0]["chunk"]),
            np.empty((parts, TABLES, blocks.entries), np.int64),
            np.empty((parts, blocks.tiles), TILE),
            new_tickets(parts),
        )
        scratch[0][:, : blocks.zeroed] = 0
        correlate(parts, *operands, *unpack(epilogue, dtype), *scratch, *arguments)

    extras = ("store", "epilogue") if tiling.target.has_vectors(dtype) else ("store",)
    return Plan(run, packed_size * dtype.itemsize + parts * part_bytes, tiling.macs, extras)


def _tap_tables(task: Task, tiling: Tiling, blocks: Blocks) -> tuple[np.ndarray, int]:
    """For each tap of each row of the product: its offset in the weights and its slot in a chunk,
    in the weights' order within each chunk; and its offset in the stage, in the slots' order.

    Also the step between the weights' columns.
    """
    shape = task.problem.weight_shape
    out_step, in_step, *_, tap_step = arrays.dense_steps(shape, task.operands[1].channels_last)
    row_step, column_step = (out_step, in_step) if tiling.is_mirrored else (in_step, out_step)
    numbers = np.arange(prod(shape[2:]))[:: -1 if tiling.is_mirrored else 1]
    numbers = blocks.by_layer(tiling, numbers.reshape([window.size for window in tiling.windows]))
    channels = np.arange(tiling.channels)
    offsets = np.add.outer(channels * row_step, numbers * tap_step).ravel()
    chunks, places = np.divmod(np.arange(offsets.size), CHUNK * tiling.scheme.taps)
    order = np.lexsort((offsets, chunks))
    in_stage = np.add.outer(channels, blocks.taps).ravel()
    return np.stack([offsets[order], places[order] * tiling.panels.width, in_stage]), column_step
