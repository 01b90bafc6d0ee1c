"""Batch normalisation: its statistics, its result and its gradient."""

from numbaconv.core.formulas.primitives import Value, positive_part


def squared_deviation(x: Value, mean: Value) -> tuple:
    return ((x - mean) * (x - mean),)


def normalise(x: Value, mean: Value, scale: Value, shift: Value) -> tuple:
    return ((x - mean) * scale + shift,)


def scale_and_shift(x: Value, scale: Value, shift: Value) -> tuple:
    return (x * scale + shift,)


def normalise_relu(x: Value, mean: Value, scale: Value, shift: Value) -> tuple:
    return (positive_part((x - mean) * scale + shift),)


def normalise_add_relu(x: Value, addend: Value, mean: Value, scale: Value, shift: Value) -> tuple:
    return (positive_part((x - mean) * scale + shift + addend),)


def normalise_sums(dy: Value, x: Value, mean: Value) -> tuple:
    return dy, dy * (x - mean)


def normalise_gradient(
    dy: Value, x: Value, mean: Value, scale: Value, mean_dy: Value, slope: Value
) -> tuple:
    return ((dy - mean_dy - (x - mean) * slope) * scale,)
