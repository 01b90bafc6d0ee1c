"""Plan the forward pass and the input gradient. `kernel.py` has their loops."""

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.task import Extras, Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cpu.common.epilogue import flat_epilogue
from numbaconv.cpu.common.non_finite import has_non_finite
from numbaconv.cpu.common.views import pitch_for
from numbaconv.cpu.conv.winograd import early_exit, guard
from numbaconv.cpu.conv.winograd.blocks import TileBlocks
from numbaconv.cpu.conv.winograd.correlate import filters
from numbaconv.cpu.conv.winograd.correlate.kernel import kernel_for
from numbaconv.cpu.conv.winograd.correlate.records import Buffers, Geometry
from numbaconv.cpu.conv.winograd.tiling import Tiling
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result, new_flags, unless
from numbaconv.cpu.runtime.workspace import Buffer, Workspace

# Large filters that serve few tiles are not worth storing transformed. Each item then transforms
# its own, for a block of channels at a time, and uses them while they are in the cache.
FEW_TILES, BLOCK_CHANNELS = 128, 64
SMALL_FILTER_BYTES, MOST_FILTER_BYTES = 2 * 2**20, 40 * 2**20


def plan(task: Task, tiling: Tiling, threads: int, plain: Plan) -> Plan:
    """`plain` takes over a call that is abandoned."""
    scheme, panels, dtype = tiling.scheme, tiling.panels, tiling.dtype
    parts, columns = limits.parts_for(tiling.macs, threads), panels.total * panels.width
    blocks = TileBlocks(tiling, ceil_div(tiling.all_tiles * panels.total, parts))
    most_bytes = MOST_FILTER_BYTES if tiling.all_tiles > FEW_TILES else SMALL_FILTER_BYTES
    are_stored = (
        task.is_frozen or scheme.products * tiling.k_size * columns * dtype.itemsize <= most_bytes
    )

    channels = tiling.channels if are_stored else min(BLOCK_CHANNELS, tiling.channels)
    block_channels, block_k = tiling.padded(channels), channels * tiling.outer_taps
    tile_pitch = pitch_for(tiling.outer_taps * block_channels, dtype)
    input_step = tiling.point_step(blocks.tiles * tile_pitch)
    product_step = tiling.point_step(blocks.tiles * panels.width)
    filter_step = tiling.point_step(block_k * panels.width)
    chunk = Buffer(filters.CHUNK * scheme.taps * panels.width, dtype, is_zeroed=panels.is_ragged)
    workspace = Workspace(
        Buffers,
        parts,
        inputs=Buffer(
            ceil_div(tiling.channels, block_channels) * scheme.products * input_step, dtype
        ),
        products=Buffer(scheme.products * product_step, dtype),
        results=Buffer(scheme.height.outputs * scheme.width.outputs * panels.width, dtype),
        target=Buffer(blocks.target_size, dtype),
        chunk=chunk,
        filters=Buffer(0 if are_stored else scheme.products * filter_step, dtype),
        deferred_windows=Buffer(blocks.outputs),
        deferred_places=Buffer(blocks.outputs),
        **blocks.buffers,
    )
    job_bounds = blocks.grid.job_bounds(workspace.parts, panels.total)
    geometry = Geometry(
        layout=blocks.layout,
        filters=filters.map_filters(task, tiling, blocks, filter_step),
        model=guard.noise_model(guard.OUTPUTS, dtype, block_k),
        job_bounds=job_bounds,
        sample=np.unique(job_bounds[:-1].reshape(workspace.parts, -1)[:, 0]),
        channels=tiling.channels,
        block_channels=block_channels,
        are_filters_stored=are_stored,
        input_step=input_step,
        product_step=product_step,
        a_rows=np.arange(blocks.tiles) * tile_pitch,
        a_columns=np.add.outer(
            np.arange(channels), np.arange(tiling.outer_taps) * block_channels
        ).ravel(),
        c_rows=np.arange(blocks.tiles) * panels.width,
    )
    launch = Launch(kernel_for(scheme), geometry, workspace)
    stored_size = panels.total * scheme.products * filter_step if are_stored else 0
    chunks = Workspace(
        filters.ChunkBuffer, limits.parts_for(stored_size * limits.MOVE_COST, threads), chunk=chunk
    )
    store_filters = Launch(filters.storing_kernel(scheme), geometry, chunks)

    def pack(weight: np.ndarray, bias: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        stored = arrays.empty_beside(weight, (stored_size + columns,), Format(dtype))
        stored[stored_size:] = 0
        if bias is not None:
            stored[stored_size:][: panels.columns] = bias
        if are_stored:
            store_filters(flat_operand(weight), stored)
        return stored[:stored_size], stored[stored_size:]

    def reconsider(counts: np.ndarray, *given: np.ndarray, extras: Extras) -> None:
        # An infinite weight defers its whole panel. Only `gemm` gets the padding's terms right.
        if counts[early_exit.IS_ABANDONED] or has_non_finite(given[1], threads)[0]:
            plain.run(*given, extras=extras)

    def run(*given: np.ndarray, extras: Extras) -> None:
        source, weight, *bias, target = given
        packed = extras.cached((scheme, dtype), lambda: pack(weight, *bias))
        operands = flat_operand(source), flat_operand(weight), *packed
        counts = new_flags(source, early_exit.COUNTS)
        launch(*operands, flat_result(target), flat_epilogue(extras.epilogue, dtype), counts)
        unless(counts[early_exit.IN_ALL :], lambda: None, reconsider, counts, *given, extras=extras)

    workspace_bytes = (stored_size + columns) * dtype.itemsize + workspace.bytes
    fuses = tiling.target.has_vectors_of(dtype)
    return Plan(run, workspace_bytes, tiling.macs, fuses_epilogue=fuses, takes_pitch=fuses)
