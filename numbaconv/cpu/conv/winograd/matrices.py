"""Winograd's matrices, derived exactly by the Toom-Cook method.

The product of two polynomials is found by evaluating both at some points, multiplying the values,
and interpolating. A correlation is that computation transposed. Along one axis:

    outputs = A.T @ ((G @ filter) * (B.T @ inputs))

The last point is infinity, where a polynomial's value is its leading coefficient.
"""

from fractions import Fraction
from math import prod
from typing import NamedTuple

Matrix = list[list[Fraction]]
ZERO = Fraction(0)

# The finite points, by `points`. The textbook's 1 and 2 give over twice the rounding error.
POINTS = {
    1: (),
    4: (ZERO, Fraction(1), Fraction(-1)),
    6: (ZERO, Fraction(2, 3), Fraction(-2, 3), Fraction(3, 2), Fraction(-3, 2)),
}


class MinimalFilter(NamedTuple):
    """F(outputs, taps), along one axis. F(1, 1) leaves an axis as it is."""

    outputs: int = 1
    taps: int = 1

    @property
    def points(self) -> int:
        """The products that a tile needs, and also the inputs that it reads."""
        return self.outputs + self.taps - 1

    def input_transform(self) -> Matrix:
        """B.T: for each point, the polynomial that is zero at all the others."""
        points = POINTS[self.points]
        finite = [[*_with_roots(set(points) - {point}), ZERO] for point in points]
        return [*finite, _with_roots(set(points))]

    def filter_transform(self) -> Matrix:
        """G: evaluates a filter, and divides by each of those polynomials at its own point."""
        points = POINTS[self.points]
        scales = [prod(point - other for other in points if other != point) for point in points]
        rows = zip(self._evaluation(self.taps), [*scales, 1], strict=True)
        return [[entry / scale for entry in row] for row, scale in rows]

    def output_transform(self) -> Matrix:
        """A.T"""
        return transposed(self._evaluation(self.outputs))

    def _evaluation(self, terms: int) -> Matrix:
        """Evaluates a polynomial of so many terms at each point."""
        finite = [[point**power for power in range(terms)] for point in POINTS[self.points]]
        return [*finite, [Fraction(power == terms - 1) for power in range(terms)]]


def transposed(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


def _with_roots(roots: set[Fraction]) -> list[Fraction]:
    """The coefficients of the product of `x - root`, lowest power first."""
    coefficients = [Fraction(1)]
    for root in roots:
        pairs = zip([ZERO, *coefficients], [*coefficients, ZERO], strict=True)
        coefficients = [lower - root * same for lower, same in pairs]
    return coefficients
