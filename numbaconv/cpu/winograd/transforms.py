"""The five transforms of a scheme, and the list of outputs that go without them."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.winograd.matrices import Form, Matrix, transposed
from numbaconv.cpu.winograd.tiling import Scheme


class Transforms(NamedTuple):
    """Each is `transform(source, start, steps, target, target_start, target_steps, channels)`."""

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


@compiled
def list_outputs(
    tile: Any, sizes: Any, in_source: np.ndarray, in_target: np.ndarray, count: int
) -> int:
    """Add a tile's outputs to the `count` that are left to the plain product."""
    simd.keep_small()
    for row in range(tile.rows):
        for column in range(tile.columns):
            in_source[count] = tile.source + row * sizes.source_row + column * sizes.source_column
            in_target[count] = tile.target + row * sizes.target_row + column * sizes.target_column
            count += 1
    return count
