"""Run a clone of a model, with hooks around each of its layers."""

from collections import Counter, defaultdict
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import NamedTuple

from numbaconv.core import arrays
from numbaconv.core.arrays import Array
from numbaconv.core.task import NO_EPILOGUE, Epilogue
from numbaconv.nn import Layer, Parameter
from numbaconv.nn.fusible import is_fusible
from numbaconv.nn.layer import Kept
from numbaconv.nn.normalization import BatchNorm

PASSES = "forward", "backward", "fused_forward", "fused_backward"  # the methods that get hooks


class Visit(NamedTuple):
    """One use of a layer in a pass."""

    name: str
    number: int  # tells apart the layers, and the uses, that share a name


class SavedVisit(NamedTuple):
    """What a layer with hooks saves: its own `saved`, and which visit made it."""

    visit: Visit
    saved: Kept


def clone_model(
    model: Layer, convert: Callable[[Array], Array], stubs: dict[int, Layer | None] | None = None
) -> Layer:
    """A copy with `convert` of each array, and its own gradients and random numbers.

    `stubs` replaces objects, by their `id`.
    """
    memo: dict[int, object] = dict(stubs or {})
    for parameter in model.parameters():
        memo[id(parameter._grad)] = None
    for array in model.stored_arrays().values():
        memo.setdefault(id(array), array)
    clone = deepcopy(model, memo)
    clone.convert(convert)
    for _, layer in clone.walk():
        if isinstance(layer, BatchNorm):
            layer.fewest_values = 1  # a profile at batch 1 trains nothing
    return clone


def runnable_clone(model: Layer, device: str) -> Layer:
    """A clone with arrays of its own: a pass may write to statistics, and even to weights."""

    def copy(array: Array) -> Array:
        with arrays.device_of(array):
            return array.copy(order="K")

    return clone_model(model, copy).to(device)


class LayerHooks:
    """Subclasses write the hooks `forward` and `backward`, which call `run` to run the layer.

    A layer with hooks fuses with no neighbour, so each one's work stays apart.
    """

    def __init__(self, model: Layer) -> None:
        self.model = model
        self._calls: Counter[int] = Counter()
        self._visits: Counter[str] = Counter()
        layers, names = {}, defaultdict(list)
        for name, layer in model.walk():
            layers[id(layer)] = layer
            names[id(layer)].append(name)
        for key, layer in layers.items():
            if is_fusible(layer):  # so that its copies for a user's code are not counted
                forward = partial(layer.fused_forward, then=NO_EPILOGUE)
                backward = partial(layer.fused_backward, then=NO_EPILOGUE)
                vars(layer).update(
                    fused_forward=partial(self._unfused_forward, layer, names[key], forward),
                    fused_backward=partial(self._unfused_backward, layer, backward),
                )
            else:
                vars(layer).update(
                    forward=partial(self._forward, layer, names[key], layer.forward),
                    backward=partial(self._backward, layer, layer.backward),
                )

    def infer(self, x: Array) -> Array:
        self._start()
        return self.model(x)

    def train(self, x: Array) -> None:
        self._start()
        y, saved = self.model.forward(x)
        self.model.backward(saved, y)  # any array of that shape will do as `dy`

    def forward(self, visit: Visit, layer: Layer, run: Callable, x: Array) -> tuple[Array, Kept]:
        return run(x)

    def backward(self, visit: Visit, layer: Layer, run: Callable, dy: Array) -> Array:
        return run(dy)

    def _start(self) -> None:
        self._calls.clear()
        self._visits.clear()

    def _forward(
        self, layer: Layer, names: list[str], run: Callable, x: Array
    ) -> tuple[Array, Kept]:
        name = names[self._calls[id(layer)] % len(names)]
        visit = Visit(name, self._visits[name])
        self._calls[id(layer)] += 1
        self._visits[name] += 1
        y, saved = self.forward(visit, layer, run, x)
        return y, SavedVisit(visit, saved)

    def _backward(
        self, layer: Layer, run: Callable, saved: SavedVisit, dy: Array, needs_input: bool = True
    ) -> Array:
        return self.backward(saved.visit, layer, lambda dy: run(saved.saved, dy, needs_input), dy)

    def _unfused_forward(
        self, layer: Layer, names: list[str], run: Callable, x: Array, then: Epilogue
    ) -> tuple[Array, Kept]:
        y, saved = self._forward(layer, names, run, x)
        return layer.kernels.finish(y, then), saved

    def _unfused_backward(
        self,
        layer: Layer,
        run: Callable,
        saved: SavedVisit,
        dy: Array,
        needs_input: bool,
        then: Epilogue,
    ) -> Array:
        dx = self._backward(layer, run, saved, dy, needs_input)
        return layer.kernels.finish(dx, then) if needs_input else None


def own_parameters(layer: Layer) -> list[Parameter]:
    return [parameter for _, parameter in layer.own_parameters()]
