"""Run a copy of a model, and step in around each of its layers."""

from collections import Counter, defaultdict
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from numbaconv.core import arrays
from numbaconv.core.task import NO_EPILOGUE, Epilogue
from numbaconv.nn import Layer, Parameter
from numbaconv.nn.normalization import BatchNorm
from numbaconv.nn.stock import has_stock_passes

PASSES = "forward", "backward", "fused_forward", "fused_backward"  # what a watcher may wrap


class Visit(NamedTuple):
    """One use of a layer in a pass."""

    name: str
    number: int  # tells apart the layers, and the uses, that share a name


class Ticket(NamedTuple):
    """What a watched layer saves."""

    visit: Visit
    saved: Any


def twin_of(
    model: Layer, convert: Callable[[Any], Any], stubs: dict[int, Any] | None = None
) -> Any:
    """A copy with `convert` of each array, and its own gradients and random numbers.

    `stubs` replaces objects, by their `id`.
    """
    memo = dict(stubs or {})
    for parameter in model.parameters():
        memo[id(parameter._grad)] = None
    for array in model.stored_arrays().values():
        memo.setdefault(id(array), array)
    twin = deepcopy(model, memo)
    twin.convert(convert)
    for _, layer in twin.walk():
        if isinstance(layer, BatchNorm):
            layer.fewest_values = 1  # a profile at batch 1 trains nothing
    return twin


def running_twin(model: Layer, device: str | None) -> Any:
    """A twin with arrays of its own: a pass may write to statistics, and even to weights."""

    def copy(array: Any) -> Any:
        with arrays.device_of(array):
            return array.copy(order="K")

    twin = twin_of(model, copy)
    return twin if device is None else twin.to(device)


class Watcher:
    """Subclasses override `forward` and `backward`, which call `run` to let the layer work.

    A watched layer fuses with no neighbour, so each one's work stays apart.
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
            if has_stock_passes(layer):  # inside the copies that only a user's code needs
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

    def infer(self, x: Any) -> Any:
        self._start()
        return self.model(x)

    def train(self, x: Any) -> None:
        self._start()
        y, saved = self.model.forward(x)
        self.model.backward(saved, self.gradient_for(y))

    def gradient_for(self, y: Any) -> Any:
        return y

    def forward(self, visit: Visit, layer: Layer, run: Callable, x: Any) -> tuple[Any, Any]:
        return run(x)

    def backward(self, visit: Visit, layer: Layer, run: Callable, dy: Any) -> Any:
        return run(dy)

    def _start(self) -> None:
        self._calls.clear()
        self._visits.clear()

    def _forward(self, layer: Layer, names: list[str], run: Callable, x: Any) -> tuple[Any, Any]:
        name = names[self._calls[id(layer)] % len(names)]
        visit = Visit(name, self._visits[name])
        self._calls[id(layer)] += 1
        self._visits[name] += 1
        y, saved = self.forward(visit, layer, run, x)
        return y, Ticket(visit, saved)

    def _backward(
        self, layer: Layer, run: Callable, ticket: Ticket, dy: Any, needs_input: bool = True
    ) -> Any:
        return self.backward(ticket.visit, layer, lambda dy: run(ticket.saved, dy, needs_input), dy)

    def _unfused_forward(
        self, layer: Layer, names: list[str], run: Callable, x: Any, then: Epilogue
    ) -> tuple[Any, Any]:
        y, ticket = self._forward(layer, names, run, x)
        return layer.kernels.finish(y, then), ticket

    def _unfused_backward(
        self,
        layer: Layer,
        run: Callable,
        ticket: Ticket,
        dy: Any,
        needs_input: bool,
        then: Epilogue,
    ) -> Any:
        dx = self._backward(layer, run, ticket, dy, needs_input)
        return layer.kernels.finish(dx, then) if needs_input else None


def own_parameters(layer: Layer) -> list[Parameter]:
    return [parameter for _, parameter in layer.own_parameters()]
