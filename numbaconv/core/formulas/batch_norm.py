"""Batch and group normalisation: their statistics, their results and their gradients."""

from numbaconv.core.formulas.primitives import Value, positive_part, square_root


def squared_deviation(x: Value, mean: Value) -> tuple:
    return ((x - mean) * (x - mean),)


def scale_for(variance: Value, weight: Value, eps: Value) -> tuple:
    return (weight / square_root(variance + eps),)


def shift_for(mean: Value, scale: Value, shift: Value) -> tuple:
    """What `scale_and_shift` needs, to stand in for `normalise`."""
    return (shift - mean * scale,)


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


def group_gradient(
    dy: Value, x: Value, mean: Value, scale: Value, offset: Value, slope: Value
) -> tuple:
    return (dy * scale - offset - (x - mean) * slope,)
