"""The five transforms of a scheme."""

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
