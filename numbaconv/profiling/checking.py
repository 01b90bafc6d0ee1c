"""Compare each layer with a float64 clone that runs on `numbaconv.reference`.

A clone of a user's layer would repeat its mistakes, so that one's gradients are also compared with
finite differences.
"""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from numbaconv import reference
from numbaconv.core import arrays
from numbaconv.core.arrays import Array
from numbaconv.core.formulas import Formula
from numbaconv.core.sampling import Sampling
from numbaconv.core.task import Epilogue
from numbaconv.functional.elementwise import Arrays
from numbaconv.nn import Layer
from numbaconv.nn.fusible import is_fusible
from numbaconv.nn.gradient_check import TOLERANCE, gradient_errors
from numbaconv.nn.kernels import Kernels, only_result
from numbaconv.nn.layer import Kept, inferring
from numbaconv.profiling.hooks import PASSES, LayerHooks, Visit, clone_model, own_parameters


def relative_error(result: Array, expected: np.ndarray) -> float:
    """`norm(result - expected) / norm(expected)`. A NaN anywhere makes it infinite."""
    difference = np.sqrt(np.square(np.subtract(_precise(result), expected)).sum())
    if not np.isfinite(difference):
        return float("inf")
    return float(difference / (np.sqrt(np.square(expected, dtype=np.float64).sum()) or 1))


def _precise(array: Array) -> Array:
    array = arrays.to_host(array)
    return array.astype(np.float64 if arrays.is_float(array.dtype) else array.dtype)


class ReferenceKernels(Kernels):
    def call(self, name: str, *args: Any, **options: Any) -> Any:
        options.pop("precision", None)
        return getattr(reference, name)(*args, **options)

    def call_then(self, then: Epilogue, name: str, *args: Any, **options: Any) -> Array:
        return self.finish(only_result(self.call(name, *args, **options)), then)

    def apply(
        self, formula: Formula, operands: Arrays, coefficients: Arrays = (), out: Arrays = ()
    ) -> Array:
        (result,) = self._evaluate(formula, operands, coefficients)
        for target in out:
            target[...] = result
        return result

    @np.errstate(invalid="ignore", over="ignore")
    def apply_with(self, formula: Formula, operands: Arrays, settings: Sequence[float]) -> Array:
        return formula(*map(np.float64, operands), *settings)[0]

    def resize(self, x: Array, samplings: Sequence[Sampling], is_backward: bool = False) -> Array:
        for axis, sampling in enumerate(samplings, 2):
            outputs, pixels, weights = sampling.terms()
            sources, targets = (outputs, pixels) if is_backward else (pixels, outputs)
            terms = (np.moveaxis(x, axis, -1)[..., sources] * weights).T
            length = sampling.length if is_backward else sampling.outputs
            sums = np.zeros((length, *terms.shape[1:]))
            np.add.at(sums, targets, terms)
            x = np.moveaxis(sums.T, -1, axis)
        return x

    def channel_sums(
        self, formula: Formula, count: int, operands: Arrays, coefficients: Arrays = ()
    ) -> list[Array]:
        results = self._evaluate(formula, operands, coefficients)
        return [terms.sum(axis=(0, *range(2, terms.ndim))) for terms in results]

    @np.errstate(invalid="ignore", over="ignore")
    def _evaluate(self, formula: Formula, operands: Arrays, coefficients: Arrays) -> tuple:
        by_channel = [each.reshape(-1, *[1] * (operands[0].ndim - 2)) for each in coefficients]
        return formula(*(array.astype(np.float64) for array in operands), *by_channel)


class Replay(Layer):
    """Takes the place of a layer inside a clone, and returns what the real one returned."""

    kernels = ReferenceKernels()

    def __init__(self, results: deque) -> None:
        self.results = results

    def forward(self, x: Array) -> tuple[Array, Kept]:
        return self.results.popleft(), None

    def backward(self, saved: Kept, dy: Array, needs_input: bool = True) -> Array:
        return self.results.popleft()


class Checker(LayerHooks):
    """Finds the worst error of each layer's own work, on the input that it really gets."""

    def __init__(self, model: Layer, x: Array, visits: Collection[Visit]) -> None:
        twins = zip(model.walk(), clone_model(model, _precise).walk(), strict=True)
        self._users_layers = {id(own): twin for (_, own), (_, twin) in twins if not is_fusible(own)}
        super().__init__(model)
        self.errors: dict[Visit, float] = {}
        self._unchecked: set[Visit] = set()
        self._checked, self._random = visits, np.random.default_rng(1)
        self._clones: dict[Visit, tuple[Layer, Kept, deque]] = {}
        self._inner_results: deque = deque(maxlen=0)
        self.infer(x)
        self.train(x)
        for visit in self._unchecked:
            del self.errors[visit]

    def forward(self, visit: Visit, layer: Layer, run: Callable, x: Array) -> tuple[Array, Kept]:
        if visit not in self._checked:
            return self._run(lambda: run(x), deque(maxlen=0))
        inner: deque = deque()
        stubs: dict[int, Layer | None] = {id(child): Replay(inner) for _, child in layer.children()}
        wrappers = {name: vars(layer)[name] for name in PASSES if name in vars(layer)}
        clone = clone_model(layer, _precise, stubs | dict.fromkeys(map(id, wrappers.values())))
        for name in wrappers:
            del vars(clone)[name]
        clone.kernels = ReferenceKernels()
        precise_x = _precise(x)  # now, since a user's layer may write to `x`
        if id(layer) in self._users_layers and not inferring.get():
            self._check_gradients(visit, self._users_layers[id(layer)], precise_x)
        y, saved = self._run(lambda: run(x), inner)
        expected, clone_saved = clone.forward(precise_x)
        self._note(visit, y, expected)
        if not inferring.get():
            self._clones[visit] = clone, clone_saved, inner
        return y, saved

    def backward(self, visit: Visit, layer: Layer, run: Callable, dy: Array) -> Array:
        if visit not in self._checked:
            return self._run(lambda: (run(dy),), deque(maxlen=0))[0]
        clone, clone_saved, inner = self._clones.pop(visit)
        # A real gradient can cancel to nothing, and then has no relative error to speak of.
        noise = self._random.standard_normal(dy.shape).astype(arrays.result_dtype(dy.dtype))
        dy = arrays.as_dense(noise, arrays.format_of(dy)._replace(dtype=noise.dtype))
        for parameter in own_parameters(layer):
            parameter.grad = None
        precise_dy = _precise(dy)
        (dx,) = self._run(lambda: (run(layer.kernels.read("dy", dy)),), inner)
        expected = clone.backward(clone_saved, precise_dy, True)
        if dx is not None:
            self._note(visit, dx, expected)
        for real, precise in zip(own_parameters(layer), own_parameters(clone), strict=True):
            self._note(visit, real.grad, precise.grad)
        return dx

    def _check_gradients(self, visit: Visit, layer: Layer, x: np.ndarray) -> None:
        try:
            errors = [*gradient_errors(layer, x).values()]
        except Exception:  # a user's layer may need integers, or a GPU's arrays
            errors = [None]
        worst = max(filter(None, errors), default=0.0)
        self.errors[visit] = max(self.errors.get(visit, 0.0), worst)
        if None in errors and worst <= TOLERANCE:
            self._unchecked.add(visit)

    def _run(self, run: Callable[[], tuple], inner_results: deque) -> Any:
        """Collect the results of the layers inside, and hand this one's to the layer outside."""
        outer, self._inner_results = self._inner_results, inner_results
        results = run()
        outer.append(None if results[0] is None else _precise(results[0]))
        self._inner_results = outer
        return results

    def _note(self, visit: Visit, result: Array, expected: np.ndarray) -> None:
        self.errors[visit] = max(self.errors.get(visit, 0.0), relative_error(result, expected))
