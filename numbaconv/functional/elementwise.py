"""Formulas over whole arrays. The layers are built on these; they are not public."""

from collections.abc import Sequence

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Array, Format
from numbaconv.core.formulas import Formula
from numbaconv.core.problem import ElementwiseProblem
from numbaconv.core.task import Pass
from numbaconv.dispatch import find_device
from numbaconv.functional.call import Step
from numbaconv.functional.repeats import recorded

Arrays = Sequence[Array]
SETTING_LENGTH = 256  # kernels read a setting as a row of equal values


@recorded
def apply(
    formula: Formula,
    operands: Arrays,
    coefficients: Arrays = (),
    device: str | None = None,
    out: Arrays = (),
) -> Array:
    """The formula on each element of the operands. A coefficient has a value for each channel."""
    first = operands[0]
    problem = _problem(formula, operands, coefficients, first.shape[1] if coefficients else 0)
    order = bool(coefficients) or arrays.format_of(first).channels_last
    result = Format(_result_dtype(operands, coefficients), order)
    inputs = [*operands, *coefficients]
    place = find_device(device, *inputs)
    return Step(place, "auto", Pass.APPLY, problem, inputs, first.shape, (result,), out).run()[0]


def apply_with(
    formula: Formula, operands: Arrays, settings: Sequence[float], device: str | None = None
) -> Array:
    """The formula on each element of the operands, and then on some numbers, such as a slope."""
    first, dtype = operands[0], _result_dtype(operands, ())
    out = [arrays.empty_like(first, dtype)]
    rows = [
        arrays.full_beside(first, SETTING_LENGTH, each, arrays.sum_dtype(dtype))
        for each in settings
    ]
    update(formula, operands, rows, out, device)
    return out[0]


@recorded
def update(
    formula: Formula, operands: Arrays, settings: Arrays, out: Arrays, device: str | None = None
) -> None:
    """Write the formula's results to `out`, which may be some of its operands."""
    problem = _problem(formula, operands, settings, len(settings[0]))
    order = arrays.format_of(out[0]).channels_last
    results = tuple(Format(arrays.result_dtype(array.dtype), order) for array in out)
    inputs = [*operands, *settings]
    place = find_device(device, *inputs)
    Step(place, "auto", Pass.APPLY, problem, inputs, out[0].shape, results, out).run()


@recorded
def channel_sums(
    formula: Formula,
    count: int,
    operands: Arrays,
    coefficients: Arrays = (),
    device: str | None = None,
) -> list[Array]:
    """The formula's `count` results, at most two, each summed over all axes but the second."""
    channels = operands[0].shape[1]
    problem = _problem(formula, operands, coefficients, channels)
    dtype = arrays.sum_dtype(_result_dtype(operands, coefficients))
    results = (Format(dtype, channels_last=True),) * count
    inputs = [*operands, *coefficients]
    place = find_device(device, *inputs)
    return Step(place, "auto", Pass.FORMULA_SUM, problem, inputs, (channels,), results).run()


def _result_dtype(operands: Arrays, coefficients: Arrays) -> np.dtype:
    """Coefficients are kept in float32 or more, so they set the type only of integer operands."""
    dtypes = [array.dtype for array in operands if arrays.is_float(array.dtype)]
    return arrays.result_dtype(*(dtypes or [array.dtype for array in coefficients]))


def _problem(
    formula: Formula, operands: Arrays, coefficients: Arrays, period: int
) -> ElementwiseProblem:
    shape = operands[0].shape
    for array in operands:
        if array.shape != shape:
            raise ValueError(f"arrays must have one shape, got {shape} and {array.shape}")
    for array in coefficients:
        if array.shape != (period,):
            raise ValueError(f"expected one value for each of {period} channels, got {array.shape}")
    return ElementwiseProblem(formula, shape, len(operands), period)
