"""Compute a weight gradient's doubted sums again, from just the terms that are not zero.

Where both `x` and `dy` are sparse, as they are deep in a network, many sums have no such term or
only a few, and the guard doubts them all. So a channel's *support* is noted on demand, with a bit
for each of a block's outputs. The terms that count are the bits that both operands have.
"""

from typing import NamedTuple

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.winograd.guard import CLEAR


class Terms(NamedTuple):
    """A block's sums. Term `i` of one is `x[windows[i] + offset] * dy[outputs[i] + column]`."""

    x: np.ndarray
    windows: np.ndarray
    dy: np.ndarray
    outputs: np.ndarray
    # [number, word]: for each of dy's columns, then for each tap and channel of x, in whole vectors
    supports: np.ndarray
    is_noted: np.ndarray  # for all of dy's, then for each vector of x's


class Row(NamedTuple):
    """One row of sums, with an entry for each column."""

    sums: np.ndarray  # without this block's share
    results: np.ndarray  # with it, by Winograd
    noise: np.ndarray


@compiled(forceinline=True)
def store_trusted(row: Row, doubts: int, is_empty: bool) -> None:
    """Replace the sums by the results, except where those are doubted."""
    sums, lanes = row.sums, simd.lanes_of(row.sums)
    for column in range(0, len(sums), lanes):
        old = simd.splat(sums, 0) if is_empty else simd.load(sums, sums, column, lanes)
        new, is_doubted = (
            simd.load(old, row.results, column, lanes),
            simd.bit_lanes(old, doubts >> column),
        )
        simd.store(simd.where(is_doubted, old, new), sums, column, lanes)


@compiled
def note_supports(values: np.ndarray, offsets: np.ndarray, supports: np.ndarray) -> None:
    """Set bit `i` of `supports[lane]` where `values[offsets[i] + lane]` is not zero."""
    simd.keep_small()
    length, none = 8 * supports.itemsize, simd.splat(supports, 0)
    for word in range(supports.shape[1]):
        bits, bit = none, simd.splat(supports, 1)
        for term in range(word * length, min((word + 1) * length, len(offsets))):
            vector = simd.load(values, values, simd.read(offsets, term), simd.lanes_of(values))
            bits, bit = bits | simd.where(vector != 0, bit, none), bit << 1
        for lane in range(simd.lanes_of(values)):
            supports[lane, word] = simd.lane_of(bits, lane)


@compiled(forceinline=True)
def ensure_noted(terms: Terms, width: int, number: int, offset: int) -> None:
    """Note the supports of `dy`, and that of `x` at `offset`, which has this number."""
    lanes, is_noted = simd.lanes_of(terms.x), terms.is_noted
    if simd.unlikely(not is_noted[0]):
        is_noted[0] = True
        for column in range(0, width, lanes):
            note_supports(terms.dy[column:], terms.outputs, terms.supports[column:])
    vector, lane = divmod(number, lanes)
    if simd.unlikely(not simd.read(is_noted, vector)):
        is_noted[vector] = True
        note_supports(terms.x[offset - lane :], terms.windows, terms.supports[number - lane :])


@compiled(forceinline=True)
def shared_words(x_words: np.ndarray, dy_words: np.ndarray) -> int:
    """The set of the words in which two supports have a bit in common."""
    lanes, words = simd.lanes_of(x_words), 0
    for first in range(0, len(x_words), lanes):
        both = simd.load(x_words, x_words, first, lanes) & simd.load(
            dy_words, dy_words, first, lanes
        )
        words |= simd.lane_bits(both != 0) << first
    return words


@compiled(forceinline=True)
def add_terms(terms: Terms, number: int, offset: int, doubts: int, row: Row) -> int:
    """Add their terms to the doubted sums of one row, which has this support. Count the terms.

    As in `guard.examine`, a result is trusted after all once its terms reach its level.
    """
    ensure_noted(terms, len(row.sums), number, offset)
    x_words, length = terms.supports[np.uintp(number)], 8 * terms.supports.itemsize
    simd.prefetch(x_words, len(x_words))  # the next channel's
    with_terms = count = 0
    while doubts:  # first with no branch on the bits, which would often be mispredicted
        column, doubts = simd.lowest_bit(doubts), doubts & (doubts - 1)
        with_terms |= (shared_words(x_words, terms.supports[np.uintp(column)]) != 0) << column
    while with_terms:
        column, with_terms = simd.lowest_bit(with_terms), with_terms & (with_terms - 1)
        dy_words, total, squares = terms.supports[column], 0.0, 0.0
        scale = 1 / (CLEAR * np.float64(row.noise[column]))
        words = shared_words(x_words, dy_words)
        while words and squares < 1:
            word, words = simd.lowest_bit(words), words & (words - 1)
            both = np.int64(x_words[word] & dy_words[word])
            while both:
                term, both = word * length + simd.lowest_bit(both), both & (both - 1)
                factor = simd.read(terms.dy, simd.read(terms.outputs, term) + column)
                product = simd.read(terms.x, simd.read(terms.windows, term) + offset) * factor
                total, squares = total + product, squares + (product * scale) * (product * scale)
                count += 1
        row.sums[column] = row.results[column] if words else row.sums[column] + total
    return count
