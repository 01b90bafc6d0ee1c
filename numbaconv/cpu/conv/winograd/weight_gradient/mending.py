"""Apply the rules of `guard.py` to each channel's sums, and mend those that it doubts.

Only the block's own share of a sum is computed again, in the cheapest of three ways: term by term,
if a few sums are doubted; from the terms that are not zero, if many are (`sparse_sums.py`); or
else the whole row is *deferred* to the microkernel, once the panel's channels are done.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from numbaconv.cpu import simd
from numbaconv.cpu.common.microkernel import MatrixA, MatrixC, multiply
from numbaconv.cpu.common.packing import gather
from numbaconv.cpu.conv.winograd import guard
from numbaconv.cpu.conv.winograd.blocks import Tile, locate_output
from numbaconv.cpu.conv.winograd.guard import Factors
from numbaconv.cpu.conv.winograd.tiling import Scheme
from numbaconv.cpu.conv.winograd.weight_gradient import sparse_sums
from numbaconv.cpu.conv.winograd.weight_gradient.records import Buffers, Geometry, PanelSums
from numbaconv.cpu.runtime.kernel import compiled, inlined

SPARE_SUMS = 4  # a block and panel may take so many whole, term by term


class Progress(NamedTuple):
    """How the doubts of one block and panel have been dealt with so far."""

    deferred: int  # rows, listed in `Buffers.deferred_rows`
    spare_terms: int  # for `guard.examine`
    spoiled: int  # the set of the suspect columns in which a sum proved to need mending
    sparse_terms: int  # that may still be added by `sparse_sums`


@compiled
def start_block(geometry: Geometry, buffers: Buffers, tiles: Sequence[Tile]) -> int:
    """List the windows and the gradients of a block's outputs; count them."""
    simd.keep_small()
    windows, outputs, count = buffers.windows, buffers.outputs, 0
    buffers.is_noted[:] = False
    for tile in tiles:
        for row in range(tile.rows):
            for column in range(tile.columns):
                windows[count], outputs[count] = locate_output(geometry.layout, tile, row, column)
                count += 1
    return count


@inlined
def start_panel(geometry: Geometry, buffers: Buffers, pixels: int) -> Progress:
    buffers.is_noted[sparse_sums.DY], buffers.faint[:] = False, 0
    return Progress(0, SPARE_SUMS * pixels, 0, geometry.sparse_terms)


@inlined
def examine_row(
    geometry: Geometry,
    buffers: Buffers,
    sums: PanelSums,
    row: int,
    tap: int,
    doubts: int,
    spare_terms: int,
) -> tuple[int, int, int]:
    """Take a row's doubted sums term by term, until one is undecided.

    Return the set of those still doubted, the set of those not trusted, and the terms to spare.
    """
    width, untrusted = len(buffers.noise), 0
    # Once the operands have proved sparse, `sparse_sums` is the quicker way.
    while doubts and not simd.read(buffers.is_noted, sparse_sums.DY):
        column = simd.lowest_bit(doubts)
        inputs = Factors(buffers.source[geometry.in_source[row] :], buffers.windows[: sums.pixels])
        gradients = Factors(buffers.dy[column:], buffers.outputs)
        verdict, share, spare_terms = guard.examine(
            inputs, gradients, buffers.noise[column], spare_terms
        )
        untrusted |= (verdict != guard.TRUSTED) << column
        if verdict == guard.UNDECIDED:
            break
        if verdict == guard.COMPUTED:
            earlier = 0 if sums.is_empty else sums.values[row * width + column]
            buffers.results[tap * width + column] = earlier + share
        doubts &= doubts - 1
    return doubts, untrusted, spare_terms


def channel_guard(scheme: Scheme) -> Callable[..., Progress]:
    taps, across = scheme.taps, scheme.width.taps
    corners = sum(1 << tap for tap in {0, across - 1, taps - across, taps - 1})

    @inlined
    def store_guarded(
        geometry: Geometry, buffers: Buffers, sums: PanelSums, first_row: int, progress: Progress
    ) -> Progress:
        """Judge `buffers.results`, one channel's, and store them in the sums or mend them."""
        results, noise = buffers.results, buffers.noise
        tap_doubts, last_faint = buffers.doubts, buffers.faint
        width, lanes, rows_per_tap = len(noise), simd.lanes_of(noise), geometry.channels
        summary, faint_in = guard.summarise(noise, sums.columns), guard.FaintColumns(0, 0, 0)
        for tap in range(taps):
            doubts, faint = guard.judge(results, tap * width, noise, summary)
            # An outlier in dy spoils the same tap in one channel after another.
            simd.write(tap_doubts, tap, doubts | faint & simd.read(last_faint, tap))
            simd.write(last_faint, tap, faint)
            faint_in = guard.tally(faint_in, faint)

        deferred, spare_terms, spoiled, sparse_terms = progress
        for tap in range(taps):
            row, doubts = first_row + tap * rows_per_tap, simd.read(tap_doubts, tap)
            # An outlier at the edge of dy meets only padding at some taps, always with a corner
            # among them. So in the first channel, every column (-1) is suspect at the corners.
            is_trial = first_row == 0 and corners >> tap & 1 == 1
            suspects, suspected = -1 if is_trial else spoiled | faint_in.three, 0
            if simd.unlikely(suspects != 0):
                suspected = (
                    guard.find_weak(results, tap * width, noise, sums.columns) & suspects & ~doubts
                )
            doubts, untrusted, spare_terms = examine_row(
                geometry, buffers, sums, row, tap, doubts | suspected, spare_terms
            )
            spoiled |= suspected & untrusted
            if not simd.unlikely(doubts != 0):
                for column in range(0, width, lanes):
                    vector = simd.load(results, results, tap * width + column, lanes)
                    simd.store(vector, sums.values, row * width + column, lanes)
            elif sparse_terms > 0 and not summary.non_finite:
                sparse_terms -= sparse_sums.store_row(geometry, buffers, sums, row, tap, doubts)
            else:
                buffers.deferred_taps[deferred] = geometry.in_source[row]
                buffers.deferred_rows[deferred] = row * width
                deferred += 1
        return Progress(deferred, spare_terms, spoiled, sparse_terms)

    return store_guarded


@compiled
def add_deferred(geometry: Geometry, buffers: Buffers, sums: PanelSums, deferred: int) -> None:
    """Add the block's share to the rows that were deferred, as `gemm` would compute it."""
    simd.keep_small()
    b, zeros = buffers.gradients, buffers.zeros
    gather(buffers.dy, buffers.outputs[: sums.pixels], 1, b, geometry.panel_rows, len(zeros))
    a = MatrixA(buffers.source, buffers.deferred_taps[:deferred], buffers.windows[: sums.pixels])
    c = MatrixC(sums.values, buffers.deferred_rows[:deferred])
    multiply(geometry.panels.vectors, a, b, c, zeros if sums.is_empty else zeros[:0], zeros[:0])
