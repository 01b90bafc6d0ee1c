"""Compute a weight gradient's doubted sums again, from just the terms that are not zero.

Where both `x` and `dy` are sparse, as they are deep in a network, many sums have no such term or
only a few, and the guard doubts them all. So each operand's support is noted on demand, with a bit
for each of a block's outputs: the terms that count are the bits that both have.

A *group* is one vector of `x`'s channels under one tap, or one vector of `dy`'s. Its support is
`bits[group, word, lane]`, and `is_noted[group]` says whether that is up to date.
"""

from typing import NamedTuple

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.jit import compiled


class Terms(NamedTuple):
    """A block's sums. Term `i` of one is `x[windows[i] + tap] * dy[outputs[i] + column]`."""

    x: np.ndarray
    windows: np.ndarray
    dy: np.ndarray
    outputs: np.ndarray
    bits: np.ndarray
    is_noted: np.ndarray


@compiled
def note_support(values: np.ndarray, offsets: np.ndarray, words: np.ndarray) -> None:
    """Set bit `i` of `words[:, lane]` where `values[offsets[i] + lane]` is not zero."""
    simd.keep_small()
    lanes, length, none = simd.lanes_of(words), 8 * words.itemsize, simd.splat(words, 0)
    for first in range(0, len(offsets), length):
        word = none
        for bit in range(min(length, len(offsets) - first)):
            vector = simd.load(values, values, simd.read(offsets, first + bit), lanes)
            word = word | simd.where(vector != 0, simd.splat(words, 1 << bit), none)
        simd.store(word, words, first // length * lanes, lanes)


@compiled
def add_doubted(
    terms: Terms, group: int, tap: int, lane: int, doubts: int, old: np.ndarray, new: np.ndarray
) -> int:
    """Make `new` the `old` sums plus the block's terms, in the columns that are bits of `doubts`.

    The row of sums is that of the group which starts at the offset `tap`, and of one lane in it.
    Return how many terms that took.
    """
    simd.keep_small()
    x, windows, dy, outputs, bits, is_noted = terms
    lanes, length, taken = simd.lanes_of(x), 8 * bits.itemsize, 0
    words = (len(windows) - 1) // length + 1
    if not is_noted[group]:
        is_noted[group] = True
        note_support(x[tap:], windows, bits[group])
    x_words = bits[group][lane:]
    for column in range(0, len(new), lanes):
        if not doubts >> column & (1 << lanes) - 1:
            continue
        dy_words = bits[column // lanes]
        if not is_noted[column // lanes]:
            is_noted[column // lanes] = True
            note_support(dy[column:], outputs, dy_words)
        shared = simd.splat(x_words, 0)
        for index in range(0, words * lanes, lanes):
            shared = shared | simd.load(dy_words, dy_words, index, lanes) & simd.read(
                x_words, index
            )
        has_terms = shared != 0
        before, after = simd.load(old, old, column, lanes), simd.load(new, new, column, lanes)
        simd.store(simd.where(has_terms, after, before), new, column, lanes)

        remaining = doubts >> column & simd.lane_bits(has_terms)
        while remaining:
            own, remaining = simd.lowest_bit(remaining), remaining & (remaining - 1)
            total = np.float64(old[column + own])
            for word in range(words):
                both = np.int64(
                    simd.read(x_words, word * lanes) & simd.read(dy_words, word * lanes + own)
                )
                while both:
                    term, both = word * length + simd.lowest_bit(both), both & (both - 1)
                    factor = simd.read(dy, simd.read(outputs, term) + column + own)
                    total += simd.read(x, simd.read(windows, term) + tap + lane) * factor
                    taken += 1
            new[column + own] = total
    return taken
