"""Plan the weight gradient. `kernel.py` has its loops."""

from math import prod

import numpy as np

from numbaconv.core.task import Extras, Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cpu.common import split_k
from numbaconv.cpu.common.panels import WeightPacking
from numbaconv.cpu.conv.winograd import early_exit, guard
from numbaconv.cpu.conv.winograd.blocks import TileBlocks
from numbaconv.cpu.conv.winograd.tiling import Tiling
from numbaconv.cpu.conv.winograd.weight_gradient.kernel import kernel_for
from numbaconv.cpu.conv.winograd.weight_gradient.records import CHUNK, Buffers, Geometry
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.launch import Launch, flat_operand, new_flags, unless
from numbaconv.cpu.runtime.workspace import Buffer, Workspace


def plan(task: Task, tiling: Tiling, threads: int, plain: Plan) -> Plan:
    """`plain` takes over a call that is abandoned."""
    scheme, panels, dtype = tiling.scheme, tiling.panels, tiling.dtype
    tap_order = tiling.by_outer_tap(np.arange(prod(task.problem.weight_shape[2:]))).ravel()
    packing = WeightPacking(task, panels, tap_order, threads)
    parts = limits.parts_for(tiling.macs, threads)
    splits = split_k.count_splits(task, packing, parts, tiling.macs / task.problem.macs)
    blocks = TileBlocks(tiling, ceil_div(tiling.all_tiles, splits))
    jobs = split_k.list_jobs(blocks.grid, splits, panels.total, parts)

    input_step = tiling.point_step(blocks.tiles * CHUNK)
    gradient_step = tiling.point_step(blocks.tiles * panels.width)
    product_step = tiling.point_step(CHUNK * panels.width)
    chunks, rows = tiling.outer_taps * ceil_div(tiling.channels, CHUNK), scheme.taps * tiling.k_size
    words = tiling.padded(ceil_div(blocks.outputs, 8 * dtype.itemsize))
    workspace = Workspace(
        Buffers,
        min(parts, len(jobs)),
        inputs=Buffer(chunks * scheme.products * input_step, dtype),
        dy=Buffer(blocks.target_size, dtype, is_zeroed=panels.is_ragged),
        gradients=Buffer(scheme.products * gradient_step, dtype),
        products=Buffer(scheme.products * product_step, dtype),
        results=Buffer(scheme.taps * panels.width, dtype),
        faint=Buffer(scheme.taps),
        supports=Buffer((panels.width + rows) * words, f"u{dtype.itemsize}"),
        is_noted=Buffer(1 + rows, np.bool_),
        **dict.fromkeys(("windows", "outputs"), Buffer(blocks.outputs)),
        **dict.fromkeys(("deferred_taps", "deferred_rows"), Buffer(rows)),
        **blocks.buffers,
    )
    geometry = Geometry(
        layout=blocks.layout,
        panels=panels,
        model=guard.noise_model(guard.WEIGHT_GRADIENTS, dtype, blocks.tiles),
        jobs=jobs,
        sample=np.arange(workspace.parts) * len(jobs) // workspace.parts,
        channels=tiling.channels,
        input_step=input_step,
        gradient_step=gradient_step,
        product_step=product_step,
        a_rows=np.arange(CHUNK),
        a_columns=np.arange(blocks.tiles) * CHUNK,
        panel_rows=np.arange(max(CHUNK, blocks.outputs)) * panels.width,
        in_source=np.add.outer(blocks.taps, np.arange(tiling.channels)).ravel(),
        support_words=words,
        # A term taken alone costs about as much as a term of a whole row.
        sparse_terms=blocks.outputs * (4 + rows // 32),
    )
    launch = Launch(kernel_for(scheme), geometry, workspace)
    partial_sums = split_k.Splits(task, packing, jobs)

    def attempt(x: np.ndarray, dy: np.ndarray, dweight: np.ndarray, extras: Extras) -> np.ndarray:
        sums, counts = partial_sums.allocate(x, extras), new_flags(x, early_exit.COUNTS)
        launch(flat_operand(x), flat_operand(dy), sums, counts)
        is_abandoned = counts[early_exit.IS_ABANDONED :]
        unless(is_abandoned, lambda: partial_sums.add_up(sums, dweight, extras), lambda: None)
        return is_abandoned

    def run(x: np.ndarray, dy: np.ndarray, dweight: np.ndarray, *, extras: Extras) -> None:
        is_abandoned = attempt(x, dy, dweight, extras)  # its sums are freed before `plain` has any
        unless(is_abandoned, lambda: None, plain.run, x, dy, dweight, extras=extras)

    return Plan(run, partial_sums.bytes + workspace.bytes, tiling.macs, sums_bias=True)
