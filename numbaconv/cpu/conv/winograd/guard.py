"""Find the results that Winograd's rounding errors could have spoiled.

The transforms mix all of a tile's inputs, and only cancellation keeps a result free of those
outside its window. So its error follows the size of the whole tile, not of its own terms. For each
tile and column, this estimates a *noise* that lies above any error:

    root  = sqrt(sum over k of energy(one operand's patch) * energy(the other's))
    peak  = peak_weight * the largest of the tile's products
    noise = calibration * epsilon * sqrt(terms + 16) * (root + max(peak, peak**2 / root))

An energy is a patch's sum of squares before the transform, so `root` takes one more matrix product
beside those of the points. It sees terms that cancel. `peak` sees errors that add up.

    a result below    is called    and happens by chance
    its noise         unsure       hardly ever. Its sign is unknown, or whether it is zero.
    200 times that    faint        about once in a hundred
    600 times that    weak         a few times in a hundred

Beside an outlier, weak results come together, along a row or down a column. A result is *doubted*

- if it is unsure, or its noise is not finite;
- if it is weak, and so is half of its row;
- if it is weak in a *suspect* column: one with several faint results in the tile, or one in which
  such a result has already had to be mended. Each `mending.py` has its exact rule.

A doubted result is trusted after all if the root of the squares of its own terms reaches 600 times
the noise, which a few of them usually do. Otherwise it is computed again by the definition.

A *row* is one pixel's results in a panel or, in a weight gradient, one tap's. A set of its columns
is an integer's bits.
"""

from math import sqrt
from typing import NamedTuple

import numpy as np

from numbaconv.core.formulas.primitives import square_root
from numbaconv.cpu import simd
from numbaconv.cpu.runtime.kernel import Flat, Table, compiled, inlined
from numbaconv.cpu.simd import Vector


class Calibration(NamedTuple):
    """Measured, so that an outlier of any size leaves errors under 2e-4 of the other results."""

    noise: float  # `calibration` in the formula
    peak_weight: float  # makes an ordinary tile's `peak` about as large as its `root`


OUTPUTS, WEIGHT_GRADIENTS = Calibration(5.0, 1.0), Calibration(19.0, 0.15)
FAINT_BELOW, WEAK_BELOW = 200, 600  # times the noise
TRANSFORM_TERMS = 16  # the transforms round about as much as a sum of this many terms
LONGEST_SUM = 256  # a longer one is added up in parts, to keep its error down

FEW_TERMS = 64  # a look at so many costs little
TRUSTED, COMPUTED, UNDECIDED = range(3)


class Factors(NamedTuple):
    """One factor of each term of a sum: `values[offsets[term]]`."""

    values: Flat
    offsets: Table


class NoiseModel(NamedTuple):
    """The formula's constants, for one dtype and one length of sum."""

    gain: float  # of each energy, to keep it clear of underflow
    loss: float  # the reciprocal
    least_energy: float  # what may have underflowed, after the gain
    least_product: float
    scale: float  # from the formula to the noise
    peak_weight: float


def noise_model(calibration: Calibration, dtype: np.dtype, terms: int) -> NoiseModel:
    limits = np.finfo(dtype)
    scale = calibration.noise * float(limits.eps) * sqrt(min(terms, LONGEST_SUM) + TRANSFORM_TERMS)
    # Squares use up twice the exponents. With the gain, float32 serves terms from 1e-28 to 1e9.
    # Beyond those the noise comes out too high or infinite, which costs only time.
    gain, underflow = 2.0 ** (limits.maxexp // 4), 64 * float(limits.tiny)
    return NoiseModel(gain, 1 / gain, underflow * gain, underflow, scale, calibration.peak_weight)


@inlined
def scaled(energy: Vector, model: NoiseModel) -> Vector:
    """A vector of energies as the microkernel takes it, raised by whatever may have underflowed."""
    return energy * model.gain + model.least_energy


@inlined
def estimate_noise(energy: Vector, peak: Vector, model: NoiseModel) -> Vector:
    """A vector of noise, from the energies' product and the peak of the others."""
    root = square_root(energy + model.least_product) * model.loss
    share = peak * model.peak_weight
    alike = simd.where(share > root, share * (share / root), share)
    return simd.where(peak == 0, peak, (root + alike) * model.scale)  # no product, no error


class NoiseSummary(NamedTuple):
    """Of the noise of one tile or, in a weight gradient, of one channel."""

    columns: int  # those of the panel that exist
    quorum: int  # half of those that have any noise
    non_finite: int  # a set of columns


@inlined
def summarise(noise: Flat, columns: int) -> NoiseSummary:
    lanes, finite, noisy = simd.lanes_of(noise), 0, 0
    for column in range(0, columns, lanes):
        own = simd.load(noise, noise, column, lanes)
        finite |= simd.lane_bits(own < np.inf) << column
        noisy |= simd.lane_bits(own > 0) << column
    existing = first_columns(columns)
    return NoiseSummary(columns, (simd.count_bits(noisy & existing) + 1) // 2, ~finite & existing)


@inlined
def first_columns(count: int) -> int:
    return (2 << (count - 1)) - 1  # a shift by all 64 bits would be undefined


@inlined
def find_weak(results: Flat, start: int, noise: Flat, columns: int) -> int:
    """The set of the weak results in the row from `start` on."""
    lanes, weak = simd.lanes_of(results), 0
    for column in range(0, columns, lanes):
        size = abs(simd.load(results, results, start + column, lanes))
        weak |= simd.lane_bits(size < simd.load(size, noise, column, lanes) * WEAK_BELOW) << column
    return weak & first_columns(columns)


@inlined
def judge(results: Flat, start: int, noise: Flat, summary: NoiseSummary) -> tuple[int, int]:
    """For the row from `start` on: the set that it alone casts doubt on, and the faint."""
    lanes, existing = simd.lanes_of(results), first_columns(summary.columns)
    unsure = faint = weak = 0
    for column in range(0, summary.columns, lanes):
        size = abs(simd.load(results, results, start + column, lanes))
        own = simd.load(size, noise, column, lanes)
        unsure |= simd.lane_bits(size < own) << column
        faint |= simd.lane_bits(size < own * FAINT_BELOW) << column
        weak |= simd.lane_bits(size < own * WEAK_BELOW) << column
    is_beside_outlier = simd.count_bits(weak & existing) >= summary.quorum
    return (
        (weak if is_beside_outlier else unsure) | summary.non_finite
    ) & existing, faint & existing


class FaintColumns(NamedTuple):
    """The sets of the columns that have been faint in at least so many rows."""

    one: int
    two: int
    three: int


@inlined
def tally(before: FaintColumns, faint: int) -> FaintColumns:
    """Count one more row."""
    one, two, three = before
    return FaintColumns(one | faint, two | one & faint, three | two & faint)


@compiled
def examine(a: Factors, b: Factors, noise: float, spare_terms: int) -> tuple[int, float, int]:
    """Add up a doubted result's terms, until they show that it can be trusted.

    Beyond `FEW_TERMS`, they come out of a budget. Return the verdict, the sum, and the budget left.
    """
    simd.keep_small()
    if not noise < np.inf:
        return UNDECIDED, 0.0, spare_terms
    count, scale, total, squares = len(a.offsets), 1 / (WEAK_BELOW * np.float64(noise)), 0.0, 0.0
    # Neighbouring terms tend to be zero together. A prime step scatters them, and reaches all.
    step, index = 37 if count > 37 and count % 37 else 1, 0
    for taken in range(1, min(count, FEW_TERMS + spare_terms) + 1):
        factor = simd.read(a.values, simd.read(a.offsets, index))
        term = factor * simd.read(b.values, simd.read(b.offsets, index))
        total, squares = total + term, squares + (term * scale) * (term * scale)
        if taken % 4 == 0 and squares >= 1:
            return TRUSTED, total, spare_terms - max(taken - FEW_TERMS, 0)
        index += step - count if index + step >= count else step
    if count <= FEW_TERMS + spare_terms:
        return COMPUTED, total, spare_terms - count  # all of them, or short sums would be free
    return UNDECIDED, total, min(spare_terms, 0)
