"""Compute a block's share of some doubted sums from just the terms that are not zero.

Where both `x` and `dy` are sparse, as they are deep in a network, many sums have no such term or
only a few, and the guard doubts them all. So each operand's *support* is noted on demand: a bit
for each of the block's output pixels. The terms that count are the bits that both operands have.

`Buffers.supports` has the words of each column of `dy`, then those of each row of the sums.
`Buffers.is_noted` has a flag for all of `dy`, then one for each row.
"""

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.conv.winograd.guard import WEAK_BELOW
from numbaconv.cpu.conv.winograd.weight_gradient.records import Buffers, Geometry, PanelSums
from numbaconv.cpu.runtime.kernel import Flat, Table, compiled, inlined
from numbaconv.cpu.simd import read

DY, FIRST_ROW = range(2)  # in `Buffers.is_noted`


@compiled
def note_supports(values: Flat, offsets: Table, supports: Flat, count: int, words: int) -> None:
    """Set bit `i` of `supports[lane]` where `values[offsets[i] + lane]` is not zero."""
    simd.keep_small()
    length, none = 8 * supports.itemsize, simd.splat(supports, 0)
    for word in range(words):
        bits, bit = none, simd.splat(supports, 1)
        for term in range(word * length, min((word + 1) * length, len(offsets))):
            vector = simd.load(values, values, read(offsets, term), simd.lanes_of(values))
            bits, bit = bits | simd.where(vector != 0, bit, none), bit << 1
        for lane in range(count):
            simd.write(supports, lane * words + word, simd.lane_of(bits, lane))


@compiled
def note_row(geometry: Geometry, buffers: Buffers, pixels: int, row: int) -> None:
    """Note the supports of `dy`, and of the whole vector of channels that a row is in."""
    simd.keep_small()
    words, width, lanes = geometry.support_words, geometry.panels.width, simd.lanes_of(buffers.dy)
    for column in range(0, 0 if buffers.is_noted[DY] else width, lanes):
        supports = buffers.supports[column * words :]
        note_supports(buffers.dy[column:], buffers.outputs[:pixels], supports, lanes, words)
    buffers.is_noted[DY] = True
    if not buffers.is_noted[FIRST_ROW + row]:
        first = row - row % geometry.channels % lanes
        count = min(lanes, geometry.channels - first % geometry.channels)
        inputs = buffers.source[geometry.in_source[first] :]
        supports = buffers.supports[(width + first) * words :]
        note_supports(inputs, buffers.windows[:pixels], supports, count, words)
        buffers.is_noted[FIRST_ROW + first :][:count] = True


@inlined
def shared_words(supports: Flat, first: int, second: int, words: int) -> int:
    """The set of the words in which the supports that start at two places have a bit in common."""
    lanes, shared = simd.lanes_of(supports), 0
    for word in range(0, words, lanes):
        both = simd.load(supports, supports, first + word, lanes)
        both = both & simd.load(supports, supports, second + word, lanes)
        shared |= simd.lane_bits(both != 0) << word
    return shared


@inlined
def store_row(
    geometry: Geometry, buffers: Buffers, sums: PanelSums, row: int, tap: int, doubts: int
) -> int:
    """Store a tap's results in a row of the sums, but add terms where doubted; count the terms.

    As in `guard.examine`, a result is trusted after all once its terms are large enough.
    """
    supports, words, noise = buffers.supports, geometry.support_words, buffers.noise
    width, lanes, length = len(noise), simd.lanes_of(noise), 8 * supports.itemsize
    values, results = sums.values[row * width :], buffers.results[tap * width :]
    for column in range(0, width, lanes):
        old = simd.splat(noise, 0) if sums.is_empty else simd.load(noise, values, column, lanes)
        new = simd.load(old, results, column, lanes)
        is_doubted = simd.bit_lanes(old, doubts >> column)
        simd.store(simd.where(is_doubted, old, new), values, column, lanes)

    if simd.unlikely(not read(buffers.is_noted, DY) & read(buffers.is_noted, FIRST_ROW + row)):
        note_row(geometry, buffers, sums.pixels, row)
    x, x_support = buffers.source[geometry.in_source[row] :], (width + row) * words
    with_terms, count = 0, 0
    simd.prefetch(supports, x_support + words)  # the next channel's
    while doubts:  # first with no branch on the bits, which would often be mispredicted
        column, doubts = simd.lowest_bit(doubts), doubts & (doubts - 1)
        with_terms |= (shared_words(supports, x_support, column * words, words) != 0) << column
    while with_terms:
        column, with_terms = simd.lowest_bit(with_terms), with_terms & (with_terms - 1)
        total, squares, scale = 0.0, 0.0, 1 / (WEAK_BELOW * np.float64(noise[column]))
        shared = shared_words(supports, x_support, column * words, words)
        while shared and squares < 1:
            word, shared = simd.lowest_bit(shared), shared & (shared - 1)
            x_bits = read(supports, x_support + word)
            dy_bits = read(supports, column * words + word)
            both = np.int64(x_bits & dy_bits)
            while both:
                pixel, both = word * length + simd.lowest_bit(both), both & (both - 1)
                gradient = read(buffers.dy, read(buffers.outputs, pixel) + column)
                term = read(x, read(buffers.windows, pixel)) * gradient
                total, squares = total + term, squares + (term * scale) * (term * scale)
                count += 1
        values[column] = results[column] if shared else values[column] + total
    return count
