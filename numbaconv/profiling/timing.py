"""Time each layer in its place in the model."""

import sys
from collections import defaultdict
from collections.abc import Callable
from time import perf_counter
from typing import Any

from numbaconv.core import arrays
from numbaconv.core.arrays import Array
from numbaconv.nn import Layer
from numbaconv.nn.layer import Kept, inferring
from numbaconv.profiling.hooks import LayerHooks, Visit

LEAST_RUNS, LEAST_SECONDS = 3, 0.2


def now(array: Array) -> float:
    """The time, once all work that is queued for the array's device is done."""
    if arrays.on_gpu(array):
        with array.device:
            sys.modules["cupy"].cuda.get_current_stream().synchronize()
    return perf_counter()


def repeat(run: Callable[[], object], least_seconds: float = LEAST_SECONDS) -> None:
    """Run once to compile, then several times more."""
    run()
    runs, deadline = 0, perf_counter() + least_seconds
    while runs < LEAST_RUNS or perf_counter() < deadline:
        run()
        runs += 1


class Timer(LayerHooks):
    """Finds each layer's best times, less those of the layers inside it."""

    def __init__(self, model: Layer, x: Array) -> None:
        super().__init__(model)
        self.forward_seconds: dict[Visit, float] = defaultdict(lambda: float("inf"))
        self.backward_seconds: dict[Visit, float] = defaultdict(lambda: float("inf"))
        self._inside = 0.0
        repeat(lambda: self.infer(x))
        repeat(lambda: self.train(x))

    def forward(self, visit: Visit, layer: Layer, run: Callable, x: Array) -> tuple[Array, Kept]:
        return self._time(self.forward_seconds, visit, run, x) if inferring.get() else run(x)

    def backward(self, visit: Visit, layer: Layer, run: Callable, dy: Array) -> Array:
        return self._time(self.backward_seconds, visit, run, dy)

    def _time(self, best: dict[Visit, float], visit: Visit, run: Callable, array: Array) -> Any:
        siblings, self._inside = self._inside, 0.0
        start = now(array)
        result = run(array)
        seconds = now(array) - start
        best[visit] = min(best[visit], seconds - self._inside)
        self._inside = siblings + seconds
        return result
