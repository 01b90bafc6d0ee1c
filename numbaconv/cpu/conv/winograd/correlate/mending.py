"""Apply the rules of `guard.py` to each tile's outputs, and mend those that it doubts.

A few doubted results are added up one by one. A pixel with more is *deferred* to the microkernel,
which computes its whole panel by the definition once the block's tiles are done.
"""

from collections.abc import Callable
from typing import NamedTuple

from numbaconv.cpu import simd
from numbaconv.cpu.common.epilogue import FlatEpilogue, scatter_finished
from numbaconv.cpu.common.microkernel import MatrixA, MatrixC, multiply
from numbaconv.cpu.conv.winograd import guard
from numbaconv.cpu.conv.winograd.blocks import Tile, locate_output
from numbaconv.cpu.conv.winograd.correlate.filters import CHUNK, gather_chunk
from numbaconv.cpu.conv.winograd.correlate.records import Buffers, Geometry, Panel
from numbaconv.cpu.conv.winograd.guard import Factors
from numbaconv.cpu.conv.winograd.tiling import Scheme
from numbaconv.cpu.runtime.kernel import Flat, compiled, inlined

MOST_DOUBTS = 8  # in a pixel. With more, it is deferred at once.
SPARE_SUMS = 8  # an item may take so many whole, one by one. With more, gathering its panel pays.


class Progress(NamedTuple):
    """How the doubts of one block and panel have been dealt with so far."""

    deferred: int  # pixels, listed in `Buffers.deferred_windows`
    spare_terms: int  # for `guard.examine`
    spoiled: int  # the set of the suspect columns in which a result proved to need mending


@inlined
def start(geometry: Geometry) -> Progress:
    return Progress(0, SPARE_SUMS * len(geometry.filters.in_source), 0)


def tile_guard(scheme: Scheme) -> Callable[..., Progress]:
    tile_width = scheme.width.outputs
    # In F(2, r), no output's products involve an input from outside its own window.
    mixes_windows = max(axis.outputs for axis in scheme) > 2

    @compiled
    def mend_tile(
        geometry: Geometry,
        buffers: Buffers,
        tile: Tile,
        panel: Panel,
        suspects: int,
        progress: Progress,
    ) -> Progress:
        simd.keep_small()
        results, noise, filters = buffers.results, buffers.noise, geometry.filters
        deferred, spare_terms, spoiled = progress
        for i in range(tile.rows):
            for j in range(tile.columns):
                pixel = i * tile_width + j
                doubts, slot = simd.read(buffers.doubts, pixel), pixel * len(noise)
                weak = guard.find_weak(results, slot, noise, panel.columns) if suspects else 0
                suspected = weak & suspects & ~doubts
                doubts |= suspected
                window, place = locate_output(geometry.layout, tile, i, j)
                while doubts and simd.count_bits(doubts) <= MOST_DOUBTS:
                    column = simd.lowest_bit(doubts)
                    inputs = Factors(buffers.source[window:], filters.in_source)
                    weights = Factors(
                        panel.weight[column * filters.column_step :], filters.in_weights
                    )
                    verdict, total, spare_terms = guard.examine(
                        inputs, weights, noise[column], spare_terms
                    )
                    if verdict == guard.UNDECIDED:
                        break
                    if verdict == guard.COMPUTED:
                        results[slot + column] = total
                        spoiled |= suspected & 1 << column
                    doubts &= doubts - 1
                if doubts:
                    buffers.deferred_windows[deferred], buffers.deferred_places[deferred] = (
                        window,
                        place,
                    )
                    deferred, spoiled = deferred + 1, spoiled | suspected & doubts
        return Progress(deferred, spare_terms, spoiled)

    @inlined
    def guard_tile(
        geometry: Geometry,
        buffers: Buffers,
        tile: Tile,
        panel: Panel,
        suspects: int,
        progress: Progress,
    ) -> Progress:
        """Judge `buffers.results`, and mend them if need be."""
        results, noise, pixel_doubts = buffers.results, buffers.noise, buffers.doubts
        summary, faint_in = guard.summarise(noise, panel.columns), guard.FaintColumns(0, 0, 0)
        any_doubts = 0
        for i in range(tile.rows):
            for pixel in range(i * tile_width, i * tile_width + tile.columns):
                doubts, faint = guard.judge(results, pixel * len(noise), noise, summary)
                simd.write(pixel_doubts, pixel, doubts)
                faint_in, any_doubts = guard.tally(faint_in, faint), any_doubts | doubts
        # A small tile has fewer outputs beyond an outlier's reach, so fewer make a suspect.
        pixels = tile.rows * tile.columns
        own = faint_in.one if pixels <= 6 else faint_in.two if pixels <= 9 else faint_in.three
        suspects = suspects | own if mixes_windows else 0
        if simd.unlikely(any_doubts | suspects != 0):
            return mend_tile(geometry, buffers, tile, panel, suspects, progress)
        return progress

    return guard_tile


@compiled
def compute_deferred(
    geometry: Geometry,
    buffers: Buffers,
    panel: Panel,
    deferred: int,
    outputs: Flat,
    epilogue: FlatEpilogue,
) -> None:
    """Overwrite the pixels that were deferred, as `gemm` would compute them."""
    simd.keep_small()
    filters, places, nothing = geometry.filters, buffers.deferred_places[:deferred], panel.bias[:0]
    for k in range(0, filters.k_size, CHUNK):
        terms = gather_chunk(filters, panel, k, buffers.chunk) * filters.taps
        columns = filters.in_source[k * filters.taps :][:terms]
        a = MatrixA(buffers.source, buffers.deferred_windows[:deferred], columns)
        initial = nothing if k else panel.bias
        multiply(
            filters.panels.vectors, a, buffers.chunk, MatrixC(outputs, places), initial, nothing
        )
    scatter_finished(outputs, places, outputs, places, filters.panels.width, epilogue)
