"""Plan the forward pass and the input gradient."""

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.task import Extras, Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cpu import limits
from numbaconv.cpu.blocks import records
from numbaconv.cpu.epilogue import unpack
from numbaconv.cpu.gemm.views import staging_pitch
from numbaconv.cpu.non_finite import is_finite
from numbaconv.cpu.threads import flat_operand, flat_result
from numbaconv.cpu.winograd import alarms, guard
from numbaconv.cpu.winograd.blocks import Blocks, Scratch
from numbaconv.cpu.winograd.correlate import TABLES, kernel_for
from numbaconv.cpu.winograd.filters import CHUNK, tap_tables, transformers
from numbaconv.cpu.winograd.tiling import Tiling

# Large filters that serve few tiles are not worth storing transformed. Each item then transforms
# its own, for a slab of channels at a time, and uses them while they are in the cache.
FEW_TILES, SLAB = 128, 64
SMALL_FILTER_BYTES, MOST_FILTER_BYTES = 2 * 2**20, 40 * 2**20


def plan(task: Task, tiling: Tiling, threads: int) -> Plan:
    scheme, panels, dtype = tiling.scheme, tiling.panels, tiling.dtype
    depth, planes = tiling.channels * tiling.layers, scheme.planes
    parts = limits.parts_for(tiling.macs, threads)
    filter_bytes = planes * depth * panels.total * panels.width * dtype.itemsize
    most_bytes = MOST_FILTER_BYTES if tiling.all_tiles > FEW_TILES else SMALL_FILTER_BYTES
    is_packed = task.is_frozen or filter_bytes <= most_bytes
    blocks = Blocks(tiling, ceil_div(tiling.all_tiles * panels.total, parts))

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
        "transformed": ceil_div(tiling.channels, slab) * planes * input_step,
        "products": planes * product_step,
        "results": scheme.height.outputs * scheme.width.outputs * panels.width,
        "estimates": panels.width,
        "sums": blocks.target_size,
        "chunk": chunk_size,
        "filters": 0 if is_packed else planes * filter_step,
    }
    scratch = Scratch(blocks, buffers, TABLES, "chunk")
    parts = min(parts, limits.affordable(scratch.part_bytes))
    bias_start = panels.total * planes * filter_step if is_packed else 0
    packed_size = bias_start + (panels.total + 1) * panels.width

    taps, column_step = tap_tables(task, tiling, blocks)
    sizes = records(
        blocks.sizes
        | scratch.starts
        | guard.constants(guard.OUTPUTS, dtype, depth_each)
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
            "is_packed": is_packed,
        }
    )
    rows = np.outer([tile_pitch, panels.width], np.arange(blocks.tiles))
    steps = np.add.outer(
        np.arange(min(slab, tiling.channels)), np.arange(tiling.layers) * slab
    ).ravel()
    bounds = blocks.grid.taper(parts, panels.total)
    pilots = np.unique(bounds[: -1 : len(bounds) // parts if parts > 1 else 1])
    arguments = pilots, sizes, bounds, *blocks.tables, taps, rows, steps
    (_, pack_filters), correlate = transformers(scheme), kernel_for(scheme)
    pack_parts = limits.parts_for(bias_start * limits.MOVE_COST, threads)

    def pack(weight: np.ndarray, bias: np.ndarray | None = None) -> np.ndarray:
        packed = arrays.empty((packed_size,), Format(dtype))
        packed[bias_start:] = 0
        if bias is not None:
            packed[bias_start:][: panels.columns] = bias
        if is_packed:
            chunks = arrays.empty((pack_parts, chunk_size), Format(dtype))
            chunks[:, : chunk_size * panels.ragged] = 0
            pack_filters(pack_parts, flat_operand(weight), packed, chunks, sizes, taps)
        return packed

    def run(*given: np.ndarray, extras: Extras) -> None:
        source, *weights, target = given
        packed = extras.cached((scheme, dtype), lambda: pack(*weights))
        operands = flat_operand(source), flat_operand(weights[0]), flat_result(target), packed
        counts = alarms.new_alarms()
        correlate(
            parts,
            *operands,
            *unpack(extras.epilogue, dtype),
            *scratch.arrays(parts),
            counts,
            *arguments,
        )
        # A weight that is not finite casts doubt on a whole panel, and needs care at the edges.
        has_doubts = counts[alarms.ITEMS] > 0
        if alarms.is_abandoned(counts, pilots) or (
            has_doubts and not is_finite(weights[0], threads)
        ):
            raise alarms.Abandoned

    fuses = tiling.target.has_vectors(dtype)
    return Plan(run, packed_size * dtype.itemsize + parts * scratch.part_bytes, tiling.macs, fuses)
