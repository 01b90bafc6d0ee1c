"""The five transforms of a scheme."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from numbaconv.cpu import simd
from numbaconv.cpu.winograd.matrices import Form, Matrix, transposed
from numbaconv.cpu.winograd.tiling import Scheme


class Transforms(NamedTuple):
    """Each is `transform(source, target)`, and returns a vector for the guard.

    That is the energy of an operand that goes into the products, or the peak of the products.
    """

    inputs: Any
    filters: Any
    outputs: Any
    output_gradients: Any
    filter_gradients: Any


@cache
def transforms_of(scheme: Scheme) -> Transforms:
    def both_axes(matrix_of: Callable[[Form], Matrix], measure: simd.Measure) -> Any:
        return simd.sandwich(matrix_of(scheme.height), matrix_of(scheme.width), measure)

    return Transforms(
        both_axes(Form.basis, simd.ENERGY),
        both_axes(Form.weighted, simd.ENERGY),
        both_axes(lambda form: transposed(form.at_points(form.outputs)), simd.PEAK),
        both_axes(lambda form: form.at_points(form.outputs), simd.ENERGY),
        both_axes(lambda form: transposed(form.weighted()), simd.PEAK),
    )
