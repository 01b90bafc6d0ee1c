"""Find the results that Winograd's rounding errors could have spoiled.

The transforms mix all of a tile's inputs, and only cancellation keeps a result free of those
outside its window. So its error follows the size of the whole tile, not of its own terms:

    error ~ sqrt(sum over the depth of energy(a) * energy(b)) + the peak of the tile's products

An energy is a patch's sum of squares, so the first part is one more matrix product beside those of
the points. It sees terms that cancel. The second sees terms so alike that their errors add up.

That gives each tile and column a *noise*, above any error, and a *level*, `CLEAR` times as high.
A result below its level is *weak*, as a few in a hundred are by chance. Beside an outlier, weak
results come together, along a row or down a column. So a result is *doubted*

- if it is below its noise: its sign is then unknown, or whether it is zero;
- if it is weak, and so is half of its row;
- if it is weak in a *suspect* column: one with three *faint* results in the tile, for example;
- if its noise is not finite.

A doubted result is trusted after all if its own terms reach the level, which a few of them usually
do. Otherwise it is computed again by the definition.

A *row* is one pixel's results in a panel or, in a weight gradient, one tap's. A set of its columns
is an integer's bits.
"""

from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from numbaconv.core.formulas.primitives import square_root
from numbaconv.cpu import simd
from numbaconv.cpu.jit import compiled


class Calibration(NamedTuple):
    """Measured, so that an outlier of any size leaves errors under 2e-4 of the signal."""

    noise: float  # over the formula above, in epsilons for each root of a term
    peak_weight: float  # brings an ordinary peak to the root. Past that, errors grow as its square.


OUTPUTS, WEIGHT_GRADIENTS = Calibration(5, 1.0), Calibration(19, 0.15)
CLEAR = 600
FAINT = CLEAR // 3  # few results are below this by chance, so several make a column a suspect
TRANSFORM_TERMS = 16  # the transforms round about as much as a sum of this many terms
LONGEST_SUM = 256  # a longer one is added up in parts, to keep its error down

FEW_TERMS = 64  # a look at so many costs little
TRUSTED, COMPUTED, UNDECIDED = range(3)

Factors = tuple[np.ndarray, np.ndarray]  # an array, and the offset in it of each term's factor


def constants(calibration: Calibration, dtype: np.dtype, terms: int) -> dict[str, float]:
    """The fields of a kernel's sizes that the guard reads, for sums of so many terms."""
    limits = np.finfo(dtype)
    rounding = float(limits.eps) * sqrt(min(terms, LONGEST_SUM) + TRANSFORM_TERMS)
    # Squares use up twice the exponents. With the gain, float32 serves terms from 1e-28 to 1e9.
    # Beyond those the noise comes out too high or infinite, which costs only time.
    gain, underflow = 2.0 ** (limits.maxexp // 4), 64 * float(limits.tiny)
    return {
        "gain": gain,
        "least_energy": underflow * gain,
        "least_product": underflow,
        "loss": 1 / gain,
        "noise": calibration.noise * rounding,
        "peak_weight": calibration.peak_weight,
    }


@compiled(forceinline=True)
def scaled(energy: Any, sizes: np.record) -> Any:
    """A vector of energies as the product takes it, raised by whatever may have underflowed."""
    return energy * sizes.gain + sizes.least_energy


@compiled(forceinline=True)
def estimate_noise(energy: Any, peak: Any, sizes: np.record) -> Any:
    """A vector of noise, from the energies' product and the peak of the others."""
    root = square_root(energy + sizes.least_product) * sizes.loss
    share = peak * sizes.peak_weight
    alike = simd.where(share > root, share * (share / root), share)
    return simd.where(peak == 0, peak, (root + alike) * sizes.noise)  # no product, no error


class Noise(NamedTuple):
    """That of one tile or, in a weight gradient, of one channel."""

    columns: int  # those of the panel that exist
    quorum: int  # half of those that have any noise
    non_finite: int  # a set of columns


@compiled(forceinline=True)
def summarise(estimates: np.ndarray, columns: int) -> Noise:
    lanes, finite, noisy = simd.lanes_of(estimates), 0, 0
    for column in range(0, columns, lanes):
        noise = simd.load(estimates, estimates, column, lanes)
        finite |= simd.lane_bits(noise < np.inf) << column
        noisy |= simd.lane_bits(noise > 0) << column
    existing = first_columns(columns)
    return Noise(columns, (simd.count_bits(noisy & existing) + 1) // 2, ~finite & existing)


@compiled(forceinline=True)
def first_columns(count: int) -> int:
    return (2 << (count - 1)) - 1  # a shift by all 64 bits would be undefined


@compiled(forceinline=True)
def find_weak(results: np.ndarray, start: int, estimates: np.ndarray, columns: int) -> int:
    """The set of the weak results in the row from `start` on."""
    lanes, weak = simd.lanes_of(results), 0
    for column in range(0, columns, lanes):
        size = abs(simd.load(results, results, start + column, lanes))
        weak |= simd.lane_bits(size < simd.load(size, estimates, column, lanes) * CLEAR) << column
    return weak & first_columns(columns)


@compiled(forceinline=True)
def judge(results: np.ndarray, start: int, estimates: np.ndarray, noise: Noise) -> tuple[int, int]:
    """For the row from `start` on: the set that it alone casts doubt on, and the faint."""
    lanes, existing = simd.lanes_of(results), first_columns(noise.columns)
    unsure = faint = weak = 0
    for column in range(0, noise.columns, lanes):
        size = abs(simd.load(results, results, start + column, lanes))
        own = simd.load(size, estimates, column, lanes)
        unsure |= simd.lane_bits(size < own) << column
        faint |= simd.lane_bits(size < own * FAINT) << column
        weak |= simd.lane_bits(size < own * CLEAR) << column
    is_beside_outlier = simd.count_bits(weak & existing) >= noise.quorum
    return ((weak if is_beside_outlier else unsure) | noise.non_finite) & existing, faint & existing


@compiled(forceinline=True)
def tally(counts: tuple[int, int, int], faint: int) -> tuple[int, int, int]:
    """Add a row to the sets of the columns that have been faint at least once, twice and thrice."""
    once, twice, thrice = counts
    return once | faint, twice | once & faint, thrice | twice & faint


@compiled
def examine(a: Factors, b: Factors, noise: float, spare_terms: int) -> tuple[int, float, int]:
    """Add up a doubted result's terms, until the root of their squares reaches its level.

    Give up after `FEW_TERMS` and the spare ones. Return the verdict, the sum, and what is to spare.
    """
    simd.keep_small()
    if not noise < np.inf:
        return UNDECIDED, 0.0, spare_terms
    count, scale, total, squares = len(a[1]), 1 / (CLEAR * np.float64(noise)), 0.0, 0.0
    # Neighbouring terms tend to be zero together, so take them in a scattered order.
    step, index = 37 if count > 37 and count % 37 else 1, 0
    for taken in range(1, min(count, FEW_TERMS + spare_terms) + 1):
        term = simd.read(a[0], simd.read(a[1], index)) * simd.read(b[0], simd.read(b[1], index))
        total, squares = total + term, squares + (term * scale) * (term * scale)
        if taken % 4 == 0 and squares >= 1:
            return TRUSTED, total, spare_terms - max(taken - FEW_TERMS, 0)
        index += step - count if index + step >= count else step
    if count <= FEW_TERMS + spare_terms:
        return COMPUTED, total, spare_terms - count  # all count, or short sums would never run out
    return UNDECIDED, total, min(spare_terms, 0)
