"""Gather the filters from the weights, and transform them.

A row of a panel is one channel of one layer: it has a tile's taps for each of the panel's columns.
"""

from collections.abc import Callable
from functools import cache
from math import prod
from typing import Any

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.task import Task
from numbaconv.cpu import simd
from numbaconv.cpu.gemm.product import locate_panel
from numbaconv.cpu.gemm.transfer import gather
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.threads import parallel
from numbaconv.cpu.winograd import guard
from numbaconv.cpu.winograd.blocks import Blocks
from numbaconv.cpu.winograd.tiling import Scheme, Tiling
from numbaconv.cpu.winograd.transforms import transforms_of

WEIGHT_OFFSETS, WEIGHT_SLOTS, DIRECT_WEIGHTS, DIRECT_DEPTH = range(4)
CHUNK = 16  # so many rows of a panel's filters are gathered at a time


def tap_tables(task: Task, tiling: Tiling, blocks: Blocks) -> tuple[np.ndarray, int]:
    """For each tap of each row of the product: its offset in the weights and its slot in a chunk,
    in the weights' order within each chunk; then its offsets in the weights and in the stage, in
    the slots' order.

    Also the step between the weights' columns.
    """
    shape = task.problem.weight_shape
    out_step, in_step, *_, tap_step = arrays.dense_steps(shape, task.operands[1].channels_last)
    row_step, column_step = (out_step, in_step) if tiling.is_mirrored else (in_step, out_step)
    numbers = np.arange(prod(shape[2:]))[:: -1 if tiling.is_mirrored else 1]
    numbers = tiling.by_layer(numbers.reshape([window.size for window in tiling.windows]))
    channels = np.arange(tiling.channels)
    offsets = np.add.outer(channels * row_step, numbers * tap_step).ravel()
    chunks, places = np.divmod(np.arange(offsets.size), CHUNK * tiling.scheme.taps)
    order = np.lexsort((offsets, chunks))
    in_stage = np.add.outer(channels, blocks.taps).ravel()
    slots = places * tiling.panels.width
    return np.stack([offsets[order], slots[order], offsets, in_stage]), column_step


@compiled
def gather_filters(
    weight: np.ndarray, sizes: Any, taps: np.ndarray, panel: int, first: int, buffer: np.ndarray
) -> int:
    """Fill `buffer[row, tap, column]` with a chunk of a panel's rows; count them."""
    simd.keep_small()
    _, column, columns = locate_panel(sizes, panel)
    rows = min(CHUNK, sizes.depth - first)
    start, stop = first * sizes.taps, (first + rows) * sizes.taps
    offsets, slots = taps[WEIGHT_OFFSETS][start:stop], taps[WEIGHT_SLOTS][start:stop]
    gather(weight[column * sizes.column_step :], offsets, sizes.column_step, buffer, slots, columns)
    return rows


@cache
def transformers(scheme: Scheme) -> tuple[Any, Callable[..., None]]:
    """The function that transforms some filters, and the kernel that transforms all beforehand."""
    filters, wide = transforms_of(scheme).filters, scheme.width.taps
    width, points, planes = scheme.width.cells, scheme.points, scheme.planes

    @compiled
    def transform_filters(
        weight: np.ndarray,
        sizes: Any,
        taps: np.ndarray,
        panel: int,
        rows: tuple[int, int],
        buffer: np.ndarray,
        target: np.ndarray,
    ) -> None:
        """Fill `target[plane, row, column]` with a range of a panel's rows."""
        simd.keep_small()
        lanes, tap_steps = simd.lanes_of(buffer), (wide * sizes.width, sizes.width)
        point_steps = width * sizes.filter_step, sizes.filter_step
        for first in range(rows[0], rows[1], CHUNK):
            for row in range(gather_filters(weight, sizes, taps, panel, first, buffer)):
                for column in range(0, sizes.width, lanes):
                    start = row * sizes.taps * sizes.width + column
                    slot = (first - rows[0] + row) * sizes.width + column
                    energy = guard.scaled(
                        filters((buffer, start, tap_steps), (target, slot, point_steps)), sizes
                    )
                    simd.store(energy, target, slot + points * sizes.filter_step, lanes)

    def pack(
        part: int,
        weight: np.ndarray,
        packed: np.ndarray,
        buffers: np.ndarray,
        table: np.ndarray,
        taps: np.ndarray,
    ) -> None:
        sizes, parts = table[0], len(buffers)
        chunks = (sizes.depth - 1) // CHUNK + 1
        items = sizes.panels * chunks
        for item in range(items * part // parts, items * (part + 1) // parts):
            panel, first = item // chunks, item % chunks * CHUNK
            target = packed[panel * planes * sizes.filter_step + first * sizes.width :]
            transform_filters(weight, sizes, taps, panel, (first, first + 1), buffers[part], target)

    return transform_filters, parallel(pack, f"winograd_filters_{scheme}")
