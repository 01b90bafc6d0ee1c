"""Run one layer: for its time, and against the reference."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from numbaconv import reference
from numbaconv.nn.layer import Leaf

LEAST_RUNS, LEAST_SECONDS = 3, 0.02


def relative_error(result: np.ndarray, expected: np.ndarray) -> float:
    """`norm(result - expected) / norm(expected)`. A NaN anywhere makes it infinite."""
    difference = np.sqrt(np.square(np.subtract(result, expected, dtype=np.float64)).sum())
    if not np.isfinite(difference):
        return float("inf")
    return float(difference / (np.sqrt(np.square(expected, dtype=np.float64).sum()) or 1))


def time_layer(layer: Leaf, x: np.ndarray, dy: np.ndarray) -> tuple[float, float]:
    """The best forward and backward times, after a run that compiles."""
    _, saved = layer.forward(x)
    layer.backward(saved, dy)
    return _best_time(lambda: layer.forward(x)), _best_time(lambda: layer.backward(saved, dy))


def check_layer(layer: Leaf, x: np.ndarray, dy: np.ndarray) -> float:
    """The worst error among the result and all gradients."""
    results = _all_results(layer.twin(layer.kernels, None, **layer.placement), x, dy)
    expected = _all_results(layer.twin(reference, np.float64), x, dy)
    return max(map(relative_error, results, expected))


def _all_results(layer: Leaf, x: np.ndarray, dy: np.ndarray) -> list[np.ndarray]:
    y, saved = layer.forward(x)
    return [y, layer.backward(saved, dy), *(parameter.grad for parameter in layer.parameters())]


def _best_time(run: Callable[[], Any]) -> float:
    times: list[float] = []
    deadline = perf_counter() + LEAST_SECONDS
    while len(times) < LEAST_RUNS or perf_counter() < deadline:
        start = perf_counter()
        run()
        times.append(perf_counter() - start)
    return min(times)
