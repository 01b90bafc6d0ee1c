"""Gather the filters from the weights, a chunk of `k` at a time, and transform them."""

from collections.abc import Callable
from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core.task import Task
from numbaconv.cpu import simd
from numbaconv.cpu.common.packing import gather
from numbaconv.cpu.common.panels import locate_panel, weight_steps
from numbaconv.cpu.conv.winograd.blocks import TileBlocks
from numbaconv.cpu.conv.winograd.correlate.records import FilterMap, Geometry, Panel
from numbaconv.cpu.conv.winograd.tiling import Scheme, Tiling
from numbaconv.cpu.conv.winograd.transforms import transforms_of
from numbaconv.cpu.runtime.kernel import Flat, Kernel, Part, compiled, parallel, share_of

CHUNK = 16  # values of k


class ChunkBuffer(NamedTuple):
    chunk: Flat  # [k, tap, NR]


def map_filters(task: Task, tiling: Tiling, blocks: TileBlocks, point_step: int) -> FilterMap:
    channel_step, column_step, tap_step = weight_steps(task)
    taps = np.arange(prod(task.problem.weight_shape[2:]))[:: -1 if tiling.is_mirrored else 1]
    channels = np.arange(tiling.channels)
    in_weights = np.add.outer(channels * channel_step, tiling.by_outer_tap(taps) * tap_step).ravel()
    in_source = np.add.outer(channels, blocks.taps).ravel()
    chunks, places = np.divmod(np.arange(in_weights.size), CHUNK * tiling.scheme.taps)
    order = np.lexsort((in_weights, chunks))
    sizes = tiling.panels, tiling.k_size, tiling.scheme.taps, column_step, point_step
    return FilterMap(
        *sizes, in_weights, in_source, in_weights[order], places[order] * tiling.panels.width
    )


@compiled
def gather_chunk(filters: FilterMap, panel: Panel, first_k: int, chunk: Flat) -> int:
    """Fill `chunk[k, tap, column]` from `first_k` on. Return how many values of `k` it holds."""
    simd.keep_small()
    count = min(CHUNK, filters.k_size - first_k)
    own = slice(first_k * filters.taps, (first_k + count) * filters.taps)
    offsets, slots = filters.gather_offsets[own], filters.gather_slots[own]
    gather(panel.weight, offsets, filters.column_step, chunk, slots, panel.columns)
    return count


@cache
def filter_transformer(scheme: Scheme) -> Callable[..., None]:
    transform, taps_across = transforms_of(scheme).filters, scheme.width.taps

    @compiled
    def transform_filters(
        geometry: Geometry, panel: Panel, first_k: int, k_stop: int, chunk: Flat, target: Flat
    ) -> None:
        """Fill `target[point, k - first_k, column]`, in whole chunks."""
        simd.keep_small()
        filters, width = geometry.filters, geometry.filters.panels.width
        for first in range(first_k, k_stop, CHUNK):
            for k in range(gather_chunk(filters, panel, first, chunk)):
                for column in range(0, width, simd.lanes_of(chunk)):
                    patch = simd.Patch(
                        chunk, k * filters.taps * width + column, taps_across * width, width
                    )
                    slot = (first - first_k + k) * width + column
                    transform(patch, target, slot, filters.point_step, geometry.model)

    return transform_filters


@cache
def storing_kernel(scheme: Scheme) -> Kernel:
    transform_filters, products = filter_transformer(scheme), scheme.products

    def store_filters(
        part: Part, weight: Flat, stored: Flat, geometry: Geometry, buffers: ChunkBuffer
    ) -> None:
        """Transform all filters beforehand, into `stored[panel, point, k, column]`."""
        filters, panels = geometry.filters, geometry.filters.panels
        chunks = (filters.k_size - 1) // CHUNK + 1
        for item in range(*share_of(part, panels.total * chunks)):
            number, k = item // chunks, item % chunks * CHUNK
            _, column, columns = locate_panel(panels, number)
            panel = Panel(weight[column * filters.column_step :], stored[:0], columns)
            target = stored[number * products * filters.point_step + k * panels.width :]
            transform_filters(geometry, panel, k, k + CHUNK, buffers.chunk, target)

    return parallel(store_filters, f"winograd_filters_{scheme}")
