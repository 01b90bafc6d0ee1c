"""Plan the weight gradient."""

from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.task import Extras, Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cpu import limits
from numbaconv.cpu.blocks import records
from numbaconv.cpu.channel_sum import store_bias
from numbaconv.cpu.gemm.weight_gradient import count_slices, list_jobs
from numbaconv.cpu.gemm.weights import Packing
from numbaconv.cpu.threads import flat_operand
from numbaconv.cpu.winograd import alarms, guard
from numbaconv.cpu.winograd.blocks import Blocks, Scratch
from numbaconv.cpu.winograd.tiling import Tiling
from numbaconv.cpu.winograd.weight_gradient import CHUNK, TABLES, kernel_for


def plan(task: Task, tiling: Tiling, threads: int) -> Plan:
    scheme, panels, dtype, problem = tiling.scheme, tiling.panels, tiling.dtype, task.problem
    numbers = np.arange(prod(problem.weight_shape[2:])).reshape([w.size for w in tiling.windows])
    tap_places = np.argsort(tiling.by_layer(numbers).ravel())
    packing = Packing(problem, task.results[0], panels, tap_places, False, threads)
    parts = limits.parts_for(tiling.macs, threads)
    slices = count_slices(problem, packing, parts, dtype, tiling.macs / problem.macs)
    blocks = Blocks(tiling, ceil_div(tiling.all_tiles, slices))
    jobs = list_jobs(np.unique(blocks.grid.split(slices)).tolist(), panels.total, parts)
    slices = int(jobs["slice"][-1]) + 1

    chunks = ceil_div(tiling.channels, CHUNK)
    input_step, gradient_step, product_step = (
        tiling.point_step(values)
        for values in (blocks.tiles * CHUNK, blocks.tiles * panels.width, CHUNK * panels.width)
    )
    buffers = {
        "stage": blocks.stage_size,
        "transformed": tiling.layers * chunks * scheme.planes * input_step,
        "gradients": scheme.planes * gradient_step,
        "products": scheme.planes * product_step,
        "results": scheme.taps * panels.width,
        "estimates": panels.width,
        "dy_stage": blocks.target_size,
    }
    words = tiling.padded(ceil_div(blocks.target_cells, 8 * dtype.itemsize))
    supports_shape = panels.width + blocks.taps.size * tiling.padded(tiling.channels), words
    taps = np.add.outer(blocks.taps.ravel(), np.arange(tiling.channels)).ravel()
    blocks.entries = max(blocks.entries, len(taps), supports_shape[0] // tiling.lanes)
    scratch = Scratch(blocks, buffers, TABLES, "dy_stage")
    part_bytes = scratch.part_bytes + prod(supports_shape) * dtype.itemsize
    parts = min(parts, limits.affordable(part_bytes), len(jobs))
    sizes = records(
        blocks.sizes
        | scratch.starts
        | guard.constants(guard.WEIGHT_GRADIENTS, dtype, blocks.tiles)
        | {
            "chunks": chunks,
            "padded": tiling.padded(tiling.channels),
            # A term taken alone costs about as much as a term of a whole row.
            "terms_allowed": blocks.target_cells * (4 + len(taps) // 32),
            "input_step": input_step,
            "gradient_step": gradient_step,
            "product_step": product_step,
        }
    )
    panel_rows = np.arange(max(len(taps), blocks.target_cells)) * panels.width
    pilots = np.arange(parts) * len(jobs) // parts
    arguments = (
        pilots,
        sizes,
        jobs,
        *blocks.tables,
        taps,
        panel_rows,
        np.arange(CHUNK),
        np.arange(blocks.tiles) * CHUNK,
        np.zeros(panels.width, dtype),
    )
    sum_slices = kernel_for(scheme)

    def run(x: np.ndarray, dy: np.ndarray, dweight: np.ndarray, *, extras: Extras) -> None:
        bias_sums = np.zeros((0 if extras.dbias is None else slices, panels.columns))
        partial_sums = arrays.empty((slices * packing.size,), Format(dtype))
        operands = flat_operand(x), flat_operand(dy), bias_sums, partial_sums
        supports = arrays.empty((parts, *supports_shape), Format(np.dtype(f"u{dtype.itemsize}")))
        counts = alarms.new_alarms()
        sum_slices(parts, *operands, *scratch.arrays(parts), supports, counts, *arguments)
        if alarms.is_abandoned(counts, pilots):
            raise alarms.Abandoned
        packing.unpack(partial_sums, dweight)
        store_bias(bias_sums, extras.dbias)

    sums_bytes = slices * (packing.size * dtype.itemsize + 8 * panels.columns)
    return Plan(run, sums_bytes + parts * part_bytes, tiling.macs, sums_bias=True)
