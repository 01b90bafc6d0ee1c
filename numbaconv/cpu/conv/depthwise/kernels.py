"""The loops of all three passes.

    for each item, shared out among the threads, and each patch of its results:
        list the addresses of the patch's pixels
        for each vector of channels:
            sums = bias
            for each row of taps that meets the source, and each source channel of a group:
                load the pixels under the patch, each once
                sums[result] += pixels[result * stride + tap * dilation] * weight[row, channel, tap]

The weight gradient has the same terms, summed by tap. Each kernel is compiled for the width's
taps, stride and dilation, which fix the terms of a patch.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.common.channelwise.runs import PixelRun, look_ahead, run_functions
from numbaconv.cpu.common.epilogue import (
    FlatEpilogue,
    ceiling_of,
    finish_in_place,
    fits_registers,
    no_epilogue,
)
from numbaconv.cpu.conv.depthwise.patches import (
    Buffers,
    Geometry,
    Pattern,
    list_lines,
    patch_lister,
)
from numbaconv.cpu.runtime.kernel import Flat, Kernel, Part, compiled, inlined, parallel, take_jobs
from numbaconv.cpu.simd import Lanes


@inlined
def _no_picks(picks: Flat, start: int, channel: int) -> None:
    return None


@inlined
def _all_results(buffers: Buffers) -> None:
    return None


@inlined
def _existing_results(buffers: Buffers) -> int:
    """A bit for each result of the patch."""
    bits = 0
    for number, address in enumerate(buffers.results):
        bits |= (address != simd.address_of(buffers.zeros)) << number
    return bits


def _over_patches(
    pattern: Pattern, is_weight: bool, is_literal: bool = False
) -> Callable[..., None]:
    """Make the function that does one item. `weights` are those of its block, or their sums."""
    results, phases, is_backward, is_grouped = (
        pattern.results,
        pattern.phases,
        pattern.is_backward,
        pattern.is_grouped,
    )
    taps, row_size, is_planar = pattern.width.size, 2 * len(pattern.columns), pattern.is_planar
    repeat, load_patch, store_patch, add_filtered, add_tap_sums = simd.sliding(
        pattern.terms, results, 2
    )
    fill_tables, load_picks = patch_lister(pattern), simd.load_picks if is_grouped else _no_picks
    existing_results = _existing_results if is_literal else _all_results

    @inlined
    def do_patch(
        geometry: Geometry,
        buffers: Buffers,
        source: PixelRun,
        target: PixelRun,
        weights: Flat,
        block: int,
        tap_rows: int,
        visited: int,
        ceiling: float,
    ) -> None:
        lanes, channels = simd.lanes_of(weights), geometry.channels if is_grouped else 1
        first = block * geometry.block_vectors
        for number in range(first, min(first + geometry.block_vectors, len(geometry.vectors))):
            vector, start = geometry.vectors[number], number * geometry.weight_pitch
            if not is_planar and target.box.prefetch_rate:
                look_ahead(
                    source,
                    visited * source.pitch + 2 * results * vector.source,
                    2 * results * vector.source_size,
                )
                look_ahead(
                    target,
                    visited * target.pitch + 2 * results * vector.target,
                    2 * results * vector.target_size,
                )
            own = Lanes(target.values, buffers.results, 0, vector.target, vector.target_size)
            if is_weight:
                patch, existing = load_patch(weights, own), existing_results(buffers)
            else:
                patch = repeat(
                    simd.load(weights, weights, start + geometry.weight_pitch - lanes, lanes)
                )
            for row in range(tap_rows):
                pixels = Lanes(
                    source.values, buffers.pixels, row * row_size, vector.source, vector.source_size
                )
                for channel in range(channels):
                    at = (
                        start
                        + (simd.read(buffers.tap_rows, row) * channels + channel) * taps * lanes
                    )
                    picks = load_picks(geometry.picks, number * lanes, channel)
                    if is_weight:
                        add_tap_sums(patch, existing, pixels, picks, weights, at)
                    else:
                        patch = add_filtered(patch, pixels, picks, weights, at)
            if not is_weight:
                store_patch(simd.rectified(patch, ceiling) if ceiling else patch, own)

    @compiled
    def do_item(
        geometry: Geometry,
        buffers: Buffers,
        source: PixelRun,
        target: PixelRun,
        weights: Flat,
        item: int,
        ceiling: float,
    ) -> None:
        """`ceiling` is that of a ReLU for the results, or zero."""
        simd.keep_small()
        items, own, (_, height, width) = geometry.items, target.box, geometry.items.axes
        block, visited = item // len(items.own.boxes) % items.blocks, 0
        rows, columns = (
            (height.length, width.length) if is_backward else (height.outputs, width.outputs)
        )
        # Going backward, the two runs need the same rows of taps, and so the same stride phase.
        gap, nowhere = (
            height.stride if is_backward else 1,
            buffers.zeros if is_weight else buffers.scratch,
        )
        for layer in range(own.layer, own.layer_stop):
            for row in range(own.row, own.row_stop):
                if (row - own.row) // gap % 2:
                    continue
                down, across = (gap, 0) if row + gap < own.row_stop else (0, results)
                tap_rows = list_lines(
                    geometry, buffers, layer, row, row + down, is_backward, is_literal
                )
                column = own.column - (own.column + width.before) % phases
                while column < own.column_stop:
                    for run in range(2):
                        origin = (layer * rows + row + run * down) * columns
                        fill_tables(
                            geometry,
                            buffers,
                            source,
                            target,
                            nowhere,
                            tap_rows,
                            run,
                            origin,
                            column + run * across,
                        )
                    do_patch(
                        geometry,
                        buffers,
                        source,
                        target,
                        weights,
                        block,
                        tap_rows,
                        visited,
                        ceiling,
                    )
                    column, visited = column + results + across, visited + 2 * results

    return do_item


@cache
def correlating(pattern: Pattern) -> Kernel:
    """The forward pass or the input gradient."""
    (open_run, pack, unpack), is_backward = run_functions(pattern.is_planar), pattern.is_backward
    do_item = _over_patches(pattern, is_weight=False)

    def correlate(
        part: Part,
        source: Flat,
        weights: Flat,
        target: Flat,
        epilogue: FlatEpilogue,
        geometry: Geometry,
        buffers: Buffers,
    ) -> None:
        simd.keep_small()
        items, ceiling = geometry.items, 0.0
        if fits_registers(epilogue) and not len(epilogue.addend):
            ceiling, epilogue = ceiling_of(epilogue), no_epilogue(epilogue)
        for item in take_jobs(part, items.total):
            needed = open_run(
                source, buffers.source, items, items.outputs if is_backward else items.inputs, item
            )
            results = open_run(target, buffers.target, items, items.own, item)
            pack(needed)
            do_item(geometry, buffers, needed, results, weights, item, ceiling)
            finish_in_place(
                results.values, epilogue, results.block_start + results.box.first * results.pitch
            )
            unpack(results)

    return parallel(correlate, f"depthwise_{pattern}")


@cache
def summing(pattern: Pattern, is_literal: bool) -> Kernel:
    """The weight gradient, by split-K.

    Usually it skips rows of padding, and has zeros for outputs that do not exist. If a value is not
    finite that makes a difference, and a kernel that `is_literal` has just the definition's terms.
    """
    (open_run, pack, _), do_item = (
        run_functions(pattern.is_planar),
        _over_patches(pattern, True, is_literal),
    )

    def sum_taps(
        part: Part, x: Flat, dy: Flat, sums: Flat, geometry: Geometry, buffers: Buffers
    ) -> None:
        simd.keep_small()
        items, size = geometry.items, len(geometry.vectors) * geometry.weight_pitch
        splits = len(sums) // size
        for split in take_jobs(part, splits):
            own = sums[split * size :][:size]
            own[:] = 0
            for item in range(items.total * split // splits, items.total * (split + 1) // splits):
                inputs = open_run(x, buffers.source, items, items.inputs, item)
                gradients = open_run(dy, buffers.target, items, items.outputs, item)
                pack(inputs)
                pack(gradients)
                do_item(geometry, buffers, inputs, gradients, own, item, np.float64(0))

    return parallel(sum_taps, f"depthwise_weights_{pattern}{'_literal' * is_literal}")
