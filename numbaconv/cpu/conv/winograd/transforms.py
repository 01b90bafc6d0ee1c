"""Apply a scheme's matrices along both axes, to a vector of channels at a time.

A buffer of transformed values has one matrix for each point, `step` apart, and then one more for
the guard: the energy of each patch. The products have the same layout.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from numbaconv.cpu import simd
from numbaconv.cpu.conv.winograd import guard
from numbaconv.cpu.conv.winograd.guard import NoiseModel
from numbaconv.cpu.conv.winograd.matrices import Matrix, MinimalFilter, transposed
from numbaconv.cpu.conv.winograd.tiling import Scheme
from numbaconv.cpu.runtime.kernel import Flat, inlined
from numbaconv.cpu.simd import Patch

ToPoints = Callable[[Patch, Flat, int, int, NoiseModel], None]
FromPoints = Callable[[Flat, int, int, Flat, Flat, NoiseModel], None]


class Transforms(NamedTuple):
    inputs: ToPoints  # B.T @ d @ B
    filters: ToPoints  # G @ g @ G.T
    outputs: FromPoints  # A.T @ products @ A
    output_gradients: ToPoints  # A @ dy @ A.T
    filter_gradients: FromPoints  # G.T @ products @ G


@cache
def transforms_of(scheme: Scheme) -> Transforms:
    points, across = scheme.points, scheme.width.points

    def to_points(matrix_of: Callable[[MinimalFilter], Matrix]) -> ToPoints:
        transform = simd.patch_transform(
            matrix_of(scheme.height), matrix_of(scheme.width), simd.ENERGY
        )

        @inlined
        def apply(patch: Patch, target: Flat, start: int, step: int, model: NoiseModel) -> None:
            """Store the vector of each point at `target[start + point * step]`."""
            energy = guard.scaled(
                transform(patch, Patch(target, start, across * step, step)), model
            )
            simd.store(energy, target, start + points * step, simd.lanes_of(target))

        return apply

    def from_points(matrix_of: Callable[[MinimalFilter], Matrix]) -> FromPoints:
        transform = simd.patch_transform(
            matrix_of(scheme.height), matrix_of(scheme.width), simd.PEAK
        )
        results_across = len(matrix_of(scheme.width))

        @inlined
        def apply(
            products: Flat, start: int, step: int, results: Flat, noise: Flat, model: NoiseModel
        ) -> None:
            """Fill `results[i, j, column]` and `noise[column]`, from one row of each product."""
            width, lanes = len(noise), simd.lanes_of(noise)
            for column in range(0, width, lanes):
                patch = Patch(products, start + column, across * step, step)
                peak = transform(patch, Patch(results, column, results_across * width, width))
                energy = simd.load(noise, products, patch.start + points * step, lanes)
                simd.store(guard.estimate_noise(energy, peak, model), noise, column, lanes)

        return apply

    return Transforms(
        inputs=to_points(MinimalFilter.input_transform),
        filters=to_points(MinimalFilter.filter_transform),
        outputs=from_points(MinimalFilter.output_transform),
        output_gradients=to_points(lambda axis: transposed(axis.output_transform())),
        filter_gradients=from_points(lambda axis: transposed(axis.filter_transform())),
    )
