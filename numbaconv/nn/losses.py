"""Losses. Each returns its mean, and the gradient of that."""

from typing import Any, TypeAlias

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Array
from numbaconv.functional import losses

Loss: TypeAlias = Any  # a float or, so that nothing waits for a GPU, a CuPy array with no axes


def cross_entropy(logits: Array, labels: Array) -> tuple[Loss, Array]:
    """The mean of `-log(softmax(logits)[label])`.

    `logits` is `(batch, classes, *spatial)`, and `labels` has an integer for each image or pixel.
    """
    logits, labels = _read("logits", logits), arrays.as_array("labels", labels)
    expected = logits.shape[:1] + logits.shape[2:]
    if logits.ndim < 2 or labels.shape != expected:
        raise ValueError(
            f"logits must be (batch, classes, *spatial) and labels (batch, *spatial), "
            f"got {logits.shape} and {labels.shape}"
        )
    if arrays.is_float(labels.dtype):
        raise TypeError(f"labels must be integers, got {labels.dtype}")
    classes = logits.shape[1]
    if not arrays.on_gpu(labels) and not 0 <= labels.min() <= labels.max() < classes:
        raise ValueError(
            f"labels must be between 0 and {classes - 1}, "
            f"got values from {labels.min()} to {labels.max()}"
        )
    with arrays.device_of(logits):
        dlogits, each = losses.cross_entropy(logits, arrays.beside(logits, labels))
        return _mean(each), dlogits


@np.errstate(invalid="ignore", over="ignore")
def mse_loss(prediction: Array, target: Array) -> tuple[Loss, Array]:
    """The mean of `(prediction - target) ** 2`. The two must have one shape."""
    prediction, target = _read("prediction", prediction), arrays.as_array("target", target)
    if target.shape != prediction.shape:
        raise ValueError(f"target must have shape {prediction.shape}, got {target.shape}")
    with arrays.device_of(prediction):
        error = _widened(prediction) - arrays.beside(prediction, target)
        return _mean(error * error), _like(prediction, error * (2 / target.size))


def _read(name: str, value: Any) -> Array:
    array = arrays.as_array(name, value)
    if array.size == 0:
        raise ValueError(f"{name} has shape {array.shape}, and an empty array has no mean loss")
    return array


def _widened(array: Array) -> Array:
    return array.astype(arrays.sum_dtype(arrays.result_dtype(array.dtype)), copy=False)


def _mean(terms: Array) -> Loss:
    mean = terms.mean(dtype=np.float64)
    return mean if arrays.on_gpu(mean) else float(mean)


def _like(output: Array, values: Array) -> Array:
    gradient = arrays.empty_like(output, arrays.result_dtype(output.dtype))
    gradient[...] = values
    return gradient
