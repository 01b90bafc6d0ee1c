"""Winograd's matrices, derived exactly from their interpolation points.

The product of two polynomials is found by evaluating both at some points, multiplying the values,
and interpolating. A correlation is that computation transposed:

    outputs = at_points(outputs).T @ ((weighted(taps) @ filter) * (basis() @ inputs))

The last point is infinity, where a polynomial's value is its leading coefficient.
"""

from fractions import Fraction
from math import prod
from typing import NamedTuple

Matrix = list[list[Fraction]]
ZERO = Fraction(0)

# By the number of cells in a tile. The textbook's 1 and 2 give over twice the rounding error.
POINTS = {
    1: (),
    4: (ZERO, Fraction(1), Fraction(-1)),
    6: (ZERO, Fraction(2, 3), Fraction(-2, 3), Fraction(3, 2), Fraction(-3, 2)),
}


class Form(NamedTuple):
    """F(outputs, taps) along one axis. F(1, 1) leaves an axis as it is."""

    outputs: int = 1
    taps: int = 1

    @property
    def cells(self) -> int:
        """The inputs that a tile reads, and the products that it needs."""
        return self.outputs + self.taps - 1

    def at_points(self, terms: int) -> Matrix:
        """Evaluates a polynomial of so many terms at each point."""
        finite = [[point**power for power in range(terms)] for point in POINTS[self.cells]]
        return [*finite, [Fraction(power == terms - 1) for power in range(terms)]]

    def basis(self) -> Matrix:
        """For each point, the polynomial that is zero at all the others."""
        points = POINTS[self.cells]
        finite = [[*_with_roots(set(points) - {point}), ZERO] for point in points]
        return [*finite, _with_roots(set(points))]

    def weighted(self) -> Matrix:
        """Evaluates a filter, and divides by each basis polynomial's value at its own point."""
        points = POINTS[self.cells]
        scales = [prod(point - other for other in points if other != point) for point in points]
        rows = zip(self.at_points(self.taps), [*scales, 1], strict=True)
        return [[entry / scale for entry in row] for row, scale in rows]


def transposed(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


def _with_roots(roots: set[Fraction]) -> list[Fraction]:
    """The coefficients of the product of `x - root`, lowest power first."""
    coefficients = [Fraction(1)]
    for root in roots:
        pairs = zip([ZERO, *coefficients], [*coefficients, ZERO], strict=True)
        coefficients = [lower - root * same for lower, same in pairs]
    return coefficients
