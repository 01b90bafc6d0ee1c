"""Fold the batch norm of inference into the convolution before it."""

from collections.abc import Iterable

import numpy as np

from numbaconv.core.arrays import Array


def scale_and_shift(stored: Iterable[Array], eps: float) -> tuple[np.ndarray, np.ndarray]:
    """What a batch norm does to each channel, in float64. It may have no weight and no bias."""
    weight, bias, mean, variance = stored
    scale = (1 if weight is None else np.float64(weight)) / np.sqrt(np.float64(variance) + eps)
    return scale, (0 if bias is None else np.float64(bias)) - np.float64(mean) * scale


def fold(
    weight: np.ndarray,
    bias: np.ndarray | None,
    scale: np.ndarray,
    shift: np.ndarray,
    groups: int,
    is_transposed: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The weight and the bias of a convolution that also scales and shifts each output channel."""
    by_group = weight.astype(np.float64).reshape(groups, len(weight) // groups, weight.shape[1], -1)
    by_group *= scale.reshape((groups, 1, -1, 1) if is_transposed else (groups, -1, 1, 1))
    bias = shift if bias is None else bias * scale + shift
    return by_group.reshape(weight.shape).astype(weight.dtype), bias.astype(weight.dtype)
