"""Find the results that Winograd's rounding errors could have spoiled.

The transforms mix all of a tile's inputs, and only cancellation keeps a result free of those
outside its window. So its error follows the size of the whole tile, not of its own terms. That
error is estimated for each tile and column, as the *noise*:

    noise ~ sqrt(sum over the depth of energy(a) * energy(b)) + the largest of the tile's products

An energy is a patch's sum of squares, so the first term is one more matrix product beside those of
the points. It sees terms that cancel. The second sees terms so alike that their errors add up.

A *row* is one pixel's results in a panel or, in a weight gradient, one tap's. A result is doubted

- if it is below its noise: its sign is then unknown, or whether it is zero;
- if it is not `CLEAR` of its noise, unless half of its row is clear both of that and of their own,
  which shows that it is small by chance and not beside an outlier;
- if its noise is not finite.

Doubted results are computed again by the definition. A set of columns is an integer's bits.
"""

from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.jit import compiled
from numbaconv.formulas import square_root

# The noise over the formula above, in epsilons for each root of a term. It is about four times the
# largest error measured on random data and on outliers, and twice that on identical channels.
NOISE, WEIGHT_NOISE = 6, 3
TRANSFORM_TERMS = 16  # the transforms round about as much as a sum of this many terms
SHORT_SUM = 64  # in a longer one, errors that are alike grow in proportion to the terms
LONGEST_SUM = 256  # a longer one is added up in parts, or its errors would outgrow the noise
CLEAR = 800  # measured: an outlier of any size then leaves errors under 2e-4 of the signal
MOST_DOTS = 8  # for an item's lone doubts. With more, it pays to prepare for whole rows.

Factors = tuple[np.ndarray, np.ndarray]  # an array, and the offset in it of each term's factor


def constants(noise: float, dtype: np.dtype, terms: int) -> dict[str, float]:
    """The fields of a kernel's sizes that the guard reads, for sums of so many terms."""
    limits = np.finfo(dtype)
    terms = min(terms, LONGEST_SUM) + TRANSFORM_TERMS
    noise *= float(limits.eps) * sqrt(terms)
    # Squares use up twice the exponents. With the gain, float32 serves terms from 1e-28 to 1e9.
    # Beyond those the noise comes out too large or infinite, which costs only time.
    gain, underflow = 2.0 ** (limits.maxexp // 4), 64 * float(limits.tiny)
    return {
        "gain": gain,
        "least_energy": underflow * gain,
        "least_product": underflow,
        "energy_noise": noise / gain,
        "peak_noise": noise * max(sqrt(terms / SHORT_SUM), 1),
    }


@compiled(forceinline=True)
def scaled(energy: Any, sizes: np.record) -> Any:
    """A vector of energies as the product takes it, raised by whatever may have underflowed."""
    return energy * sizes.gain + sizes.least_energy


@compiled(forceinline=True)
def estimate_noise(energy: Any, peak: Any, sizes: np.record) -> Any:
    """A vector of noise, from the energies' product and the peak of the others."""
    root = square_root(energy + sizes.least_product)
    return simd.where(peak == 0, peak, root * sizes.energy_noise + peak * sizes.peak_noise)


class Noise(NamedTuple):
    """That of one tile or, in a weight gradient, of one channel."""

    columns: int  # those of the panel that exist
    quorum: int  # half of those that have any noise
    non_finite: int  # a set of columns
    clear: Any  # a vector: `CLEAR` times the loudest finite noise


@compiled(forceinline=True)
def summarise(estimates: np.ndarray, columns: int) -> Noise:
    lanes, loudest = simd.lanes_of(estimates), simd.splat(estimates, 0)
    finite = noisy = 0
    for column in range(0, columns, lanes):
        noise = simd.load(estimates, estimates, column, min(lanes, columns - column))
        is_finite = noise < np.inf
        loudest = simd.larger(loudest, simd.where(is_finite, noise, loudest))
        finite |= simd.lane_bits(is_finite) << column
        noisy += simd.count_bits(simd.lane_bits(noise > 0))
    clear = simd.splat(estimates, simd.largest(loudest)) * CLEAR
    return Noise(columns, (noisy + 1) // 2, ~finite & first_columns(columns), clear)


@compiled(forceinline=True)
def first_columns(count: int) -> int:
    return (2 << (count - 1)) - 1  # a shift by all 64 bits would be undefined


@compiled(forceinline=True)
def doubts(
    results: np.ndarray, start: int, estimates: np.ndarray, noise: Noise
) -> tuple[int, bool]:
    """The set of doubted results in the row from `start` on, and whether just their signs are."""
    lanes, existing = simd.lanes_of(results), first_columns(noise.columns)
    unsure = weak = clear = 0
    for column in range(0, noise.columns, lanes):
        size = abs(simd.load(results, results, start + column, lanes))
        unsure |= simd.lane_bits(size < simd.load(size, estimates, column, lanes)) << column
        clear |= simd.lane_bits(size > noise.clear) << column
    if not simd.unlikely(simd.count_bits(clear & existing) < noise.quorum or noise.non_finite != 0):
        return unsure & existing, True  # half is clear of even the loudest noise

    for column in range(0, noise.columns, lanes):
        size = abs(simd.load(results, results, start + column, lanes))
        weak |= simd.lane_bits(size < simd.load(size, estimates, column, lanes) * CLEAR) << column
    strong = existing & ~(weak | noise.non_finite)
    candidates = weak & ~unsure & existing if simd.count_bits(strong) >= noise.quorum else 0
    while candidates:
        lane, candidates = simd.lowest_bit(candidates), candidates & (candidates - 1)
        level, clear = simd.read(estimates, lane) * CLEAR, 0
        for column in range(0, noise.columns, lanes):
            size = abs(simd.load(results, results, start + column, lanes))
            clear |= simd.lane_bits(size > level) << column
        weak &= ~((simd.count_bits(clear & strong) >= noise.quorum) << lane)
    return (weak | noise.non_finite) & existing, False


@compiled
def dot(a: Factors, b: Factors, just_sign: bool) -> float:
    """One result by the definition.

    If just its sign is in doubt, stop with NaN at terms of both signs: either is then as good.
    """
    simd.keep_small()
    total = lowest = highest = 0.0
    for number in range(len(a[1])):
        term = simd.read(a[0], simd.read(a[1], number)) * simd.read(b[0], simd.read(b[1], number))
        total, lowest, highest = total + term, min(lowest, term), max(highest, term)
        if just_sign & (lowest < 0) & (highest > 0):
            return np.nan
    return total
