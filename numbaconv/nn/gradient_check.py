"""Compare a layer's `backward` with finite differences of its `forward`, in float64.

For the loss `sum(y * dy)`, with a random `dy`, and for the input and each parameter:

    for a few random directions:
        claimed  = sum(gradient * direction)
        measured = (loss(array + step * direction) - loss(array - step * direction)) / (2 * step)

No one step suits every layer: a long one crosses kinks, and a short one is lost in rounding errors.
So a gradient is right if any step agrees with it, and wrong only if two steps agree against it.
"""

from copy import deepcopy
from itertools import pairwise
from typing import Any

import numpy as np

from numbaconv.core import arrays
from numbaconv.nn.layer import Layer

INPUT = "the input"
TOLERANCE = 1e-5
DIRECTIONS = 3
STEPS = 1e-5, 1e-7, 1e-9, 1e-3  # relative to an array's typical size; the likeliest to suit first
NUDGE = 1e-3  # likewise: it moves every value off kinks, such as a ReLU's zero or a maximum's tie
NEGLIGIBLE = 1e-4  # of the loss's size. A gradient that cancels to less has no relative error.


def check_gradients(layer: Layer, x: Any) -> None:
    """Raise `AssertionError` if `layer.backward` does not give the gradients of `layer.forward`.

    It checks a float64 copy, near `x`. If finite differences cannot tell, it raises `ValueError`.
    """
    if not isinstance(layer, Layer):
        raise TypeError(f"layer must be a numbaconv.nn layer, got {type(layer).__name__}")
    errors, kind = gradient_errors(layer, x), type(layer).__name__
    wrong = [
        f"{name} (error {error:.1e})" for name, error in errors.items() if (error or 0) > TOLERANCE
    ]
    if wrong:
        raise AssertionError(f"{kind}.backward gives a wrong gradient of {', '.join(wrong)}")
    if unknown := [name for name, error in errors.items() if error is None]:
        raise ValueError(
            f"finite differences cannot check the gradient of {', '.join(unknown)}: "
            f"{kind}.forward must be finite and smooth near x, compute in float64, and draw "
            "random numbers only from a generator that the layer holds"
        )


def gradient_errors(layer: Layer, x: Any) -> dict[str, float | None]:
    """The relative error of each gradient, by its array's name. `None` where it cannot be told."""
    loss = Loss(layer, x)
    return {name: loss.error_of(name, gradient) for name, gradient in loss.gradients().items()}


class Loss:
    """Each run has its own copy of the layer, and so the same statistics and random numbers."""

    def __init__(self, layer: Layer, x: Any) -> None:
        x = arrays.to_host(arrays.as_array("x", x))
        if not x.size:
            raise ValueError(f"x has shape {x.shape}, so there is nothing to check")
        self._random = np.random.default_rng(0)
        self._layer = deepcopy(layer).to("cpu").to(np.float64)
        self._x = self._nudged(x)
        for parameter in self._layer.parameters():
            parameter.data, parameter.grad = self._nudged(parameter.data), None
        self._y = self._forward(INPUT, 0.0)
        self._dy = self._random.standard_normal(self._y.shape)

    def gradients(self) -> dict[str, np.ndarray]:
        layer = deepcopy(self._layer)
        _, saved = layer.forward(self._x.copy())
        dx = layer.backward(saved, self._dy.copy(), True)
        names = {parameter: name for name, parameter in layer.named_parameters()}
        gradients = {name: parameter.grad for parameter, name in names.items()}
        return {INPUT: np.zeros_like(self._x) if dx is None else np.asarray(dx)} | gradients

    def error_of(self, name: str, gradient: np.ndarray) -> float | None:
        array = self._array(self._layer, self._x, name)
        if not np.isfinite(self._y).all():
            return None
        if gradient.shape != array.shape or not np.isfinite(gradient).all():
            return float("inf")
        size = _typical_size(array)
        directions = size * self._random.standard_normal((DIRECTIONS, *array.shape))
        claimed = np.array([np.sum(gradient * direction) for direction in directions])
        least_slope = NEGLIGIBLE * _norm(self._y) or np.finfo(float).tiny

        def distance(slopes: np.ndarray, others: np.ndarray) -> float:
            relative = _norm(slopes - others) / max(_norm(slopes), _norm(others), least_slope)
            return relative if np.isfinite(relative) else float("inf")

        measured = {}
        for step in STEPS:
            measured[step] = np.array([self._slope(name, each, step) for each in directions])
            if (error := distance(claimed, measured[step])) <= TOLERANCE:
                return error
        error = min(distance(claimed, slopes) for slopes in measured.values())
        neighbours = pairwise(measured[step] for step in sorted(STEPS)[1:])
        uncertainty = min(distance(*pair) for pair in neighbours)
        return error if error > 10 * uncertainty else None

    @np.errstate(all="ignore")  # a long step may leave the domain of a root or a logarithm
    def _slope(self, name: str, direction: np.ndarray, step: float) -> float:
        ahead, behind = (self._forward(name, sign * step * direction) for sign in (1, -1))
        return np.sum((ahead - behind) * self._dy) / (2 * step)

    def _forward(self, name: str, change: np.ndarray | float) -> np.ndarray:
        layer, x = deepcopy(self._layer), self._x.copy()
        self._array(layer, x, name)[...] += change
        return np.asarray(layer.forward(x)[0], np.float64)

    @staticmethod
    def _array(layer: Layer, x: np.ndarray, name: str) -> np.ndarray:
        return x if name == INPUT else dict(layer.named_parameters())[name].data

    def _nudged(self, array: np.ndarray) -> np.ndarray:
        """Upward, since a layer may need values that are not negative."""
        precise = array.astype(np.float64)
        precise += NUDGE * _typical_size(precise) * self._random.uniform(0.5, 1.5, array.shape)
        return precise


def _typical_size(array: np.ndarray) -> float:
    return float(np.abs(array).mean()) or 1.0


def _norm(array: np.ndarray) -> float:
    return float(np.sqrt(np.square(array).sum()))
