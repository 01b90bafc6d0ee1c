"""The five transforms of a scheme, and the guard's measures of the patches that they read."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from numbaconv.cpu import simd
from numbaconv.cpu.winograd.matrices import Form, Matrix, transposed
from numbaconv.cpu.winograd.tiling import Scheme


class Transforms(NamedTuple):
    """Each is `transform(array, start, steps)`, and returns a patch."""

    inputs: Any
    filters: Any
    outputs: Any
    output_gradients: Any
    filter_gradients: Any


class Measures(NamedTuple):
    """Each returns a vector: see `simd.energy_of` and `simd.peak_of`."""

    input_energy: Any
    filter_energy: Any
    gradient_energy: Any
    product_peak: Any


@cache
def measures_of(scheme: Scheme) -> Measures:
    height, width = scheme
    return Measures(
        simd.energy_of(height.cells, width.cells),
        simd.energy_of(height.taps, width.taps),
        simd.energy_of(height.outputs, width.outputs),
        simd.peak_of(height.cells, width.cells),
    )


@cache
def transforms_of(scheme: Scheme) -> Transforms:
    def both_axes(matrix_of: Callable[[Form], Matrix]) -> Any:
        return simd.sandwich(matrix_of(scheme.height), matrix_of(scheme.width))

    return Transforms(
        both_axes(Form.basis),
        both_axes(Form.weighted),
        both_axes(lambda form: transposed(form.at_points(form.outputs))),
        both_axes(lambda form: form.at_points(form.outputs)),
        both_axes(lambda form: transposed(form.weighted())),
    )
