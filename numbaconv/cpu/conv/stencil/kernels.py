"""Stencil kernels, vectorised along the width: a lane is a pixel, and a tap is a shifted load.

This is the microkernel's register tile with its roles swapped: the weights are broadcast.

    for each block and group, shared out among the threads:
        pack the source, with its padding
        for a few filters at a time, and a few vectors of pixels:
            tile = bias
            for each channel and tap:
                tile[filter, pixels] += weight[filter, tap] * packed[pixels + the tap's offset]
        copy the sums to the target

The weight gradient instead keeps a vector of sums for each tap, and adds up their lanes at the end.
"""

from functools import cache
from typing import NamedTuple

from numbaconv.cpu import simd
from numbaconv.cpu.common.microkernel import FULL_MR
from numbaconv.cpu.conv.stencil.lines import (
    Buffers,
    Geometry,
    gather_lines,
    list_target_lines,
    pack_source,
    scatter_lines,
)
from numbaconv.cpu.runtime.kernel import (
    Flat,
    Kernel,
    Part,
    Table,
    compiled,
    parallel,
    share_of,
    take_jobs,
)

LONGEST_SUM = 2**12  # a longer one is added up in parts, to keep its error down


class FilterGeometry(NamedTuple):
    lines: Geometry
    weight_rows: Table  # [filter]: where its weights start
    target_rows: Table  # [filter]: where its plane starts in `Buffers.target`
    ones: Flat  # what the bias is multiplied by


def tile_width(filters: int) -> int:
    """In vectors. Each needs a register for each filter's sum, and one for the input."""
    return min(8, (simd.TARGET.registers - 2) // (filters + 1))


@cache
def correlating(filters: int) -> Kernel:
    """The forward pass and the input gradient, for so many filters at a time."""
    vectors = tile_width(filters)

    @compiled
    def filter_block(
        geometry: FilterGeometry, buffers: Buffers, weights: Flat, pixels: int
    ) -> None:
        """The block is one long line here. What this computes over the halo is never used."""
        simd.keep_small()
        source, taps, rows = buffers.source, geometry.lines.taps, geometry.weight_rows
        _, width = simd.shape_of(simd.zeros(source, vectors, filters))
        for first in range(0, len(rows), filters):
            for pixel in range(0, pixels, width):
                target = buffers.target[pixel:]
                for first_tap in range(0, len(taps), LONGEST_SUM):
                    tile = simd.zeros(source, vectors, filters)
                    for tap in range(first_tap, min(first_tap + LONGEST_SUM, len(taps))):
                        start = pixel + simd.read(taps, tap)
                        tile = simd.add_outer(tile, weights, rows, first, tap, source, start)
                    if first_tap:
                        tile = simd.add_rows(tile, target, geometry.target_rows, first)
                    else:
                        tile = simd.add_outer(
                            tile, weights, rows, first, len(taps), geometry.ones, 0
                        )
                    simd.store_rows(tile, target, geometry.target_rows, first)

    def correlate(
        part: Part,
        source: Flat,
        weights: Flat,
        target: Flat,
        geometry: FilterGeometry,
        buffers: Buffers,
    ) -> None:
        """`weights` has a row for each filter: its taps, and then its bias."""
        simd.keep_small()
        lines, step = geometry.lines, geometry.lines.axes[3].target_step
        for item in take_jobs(part, lines.items):
            pack_source(source, lines, buffers, item)
            height, width = list_target_lines(lines, buffers, item)
            own = weights[item % lines.groups * lines.filters * (len(lines.taps) + 1) :]
            filter_block(geometry, buffers, own, (height - 1) * lines.pitch + width)
            offsets = buffers.offsets[: height * lines.filters]
            scatter_lines(target, offsets, step, buffers.target, buffers.slots, width)

    return parallel(correlate, f"stencil_{filters}")


@compiled
def add_tap_sums(
    geometry: Geometry, source: Flat, gradients: Flat, height: int, width: int, totals: Flat
) -> None:
    """Add to each tap's vector of totals its products with a block of gradients."""
    simd.keep_small()
    lanes, taps, pitch = simd.lanes_of(source), geometry.taps, geometry.pitch
    whole, rest = width // lanes * lanes, width % lanes
    for first in range(0, len(taps), simd.shape_of(simd.zeros(source, 1, FULL_MR))[0]):
        tile = simd.zeros(source, 1, FULL_MR)
        for start in range(0, height * pitch, pitch):
            for pixel in range(start, start + whole, lanes):
                gradient = simd.load(source, gradients, pixel, lanes)
                tile = simd.add_products(tile, source, taps, first, pixel, gradient, lanes)
            if rest:  # zeros in the gradient alone would not keep out a NaN in the halo
                gradient = simd.load(source, gradients, start + whole, rest)
                tile = simd.add_products(tile, source, taps, first, start + whole, gradient, rest)
        simd.add_rows_to(tile, totals, first * lanes, lanes)


@parallel
def stencil_weights(part: Part, x: Flat, dy: Flat, geometry: Geometry, buffers: Buffers) -> None:
    """Each part has a fixed share of the items, so its totals are the same in every run."""
    simd.keep_small()
    filters, step = geometry.filters, geometry.axes[3].target_step
    per_filter = len(buffers.totals) // (geometry.groups * filters)
    for item in range(*share_of(part, geometry.items)):
        pack_source(x, geometry, buffers, item)
        height, width = list_target_lines(geometry, buffers, item)
        gather_lines(
            dy, buffers.offsets[: height * filters], step, buffers.target, buffers.slots, width
        )
        for number in range(filters):
            gradients = buffers.target[number * geometry.target_plane :]
            totals = buffers.totals[(item % geometry.groups * filters + number) * per_filter :]
            add_tap_sums(geometry, buffers.source, gradients, height, width, totals)
