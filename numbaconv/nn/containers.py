"""Layers made of layers."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from numbaconv.core import arrays
from numbaconv.core.arrays import Array, Format
from numbaconv.core.task import NO_EPILOGUE, RELU, Epilogue
from numbaconv.graph.nodes import Graph, Name, numbered
from numbaconv.graph.operators.movement import centre_of
from numbaconv.nn.activation import Identity, ReLU
from numbaconv.nn.convolution import Convolution
from numbaconv.nn.fusible import FusibleLayer, backward_then, forward_then, is_plain
from numbaconv.nn.layer import Kept, Layer, check_member, inferring
from numbaconv.nn.pooling import Pool


class Stage(NamedTuple):
    """A layer of a `Sequential`, and whether it also applies a ReLU that follows it."""

    layer: Layer
    relu: bool


class InnerPass(NamedTuple):
    """A layer that ran inside a container, and what it saved."""

    layer: Layer
    saved: Kept

    def backward(self, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        return backward_then(self.layer, self.saved, dy, needs_input, then)


class Sequential(FusibleLayer):
    """Layers that run one after another. Give them as arguments, or by name in one dictionary.

    A ReLU has no pass of its own here. The layer before it applies it to its own result, and the
    layer after it masks its own input gradient.
    """

    kind = "sequential"
    _can_learn = True

    def __init__(self, *layers: Layer | Mapping[str, Layer]) -> None:
        is_named = len(layers) == 1 and isinstance(layers[0], Mapping)
        named: Any = layers[0] if is_named else {str(i): each for i, each in enumerate(layers)}
        for name, layer in named.items():
            _check_name(name)
            check_member(f"each argument of {type(self).__name__}", layer, Layer)
        self.layers: dict[str, Layer] = dict(named)

    def __getitem__(self, index: int | str | slice) -> Any:
        if not isinstance(index, slice):
            return self.layers[self._name_at(index)]
        part = Sequential(dict(list(self.layers.items())[index]))
        part.kernels = self.kernels
        return part

    def __setitem__(self, index: int | str, layer: Layer) -> None:
        name = self._name_at(index)
        _check_name(name)
        check_member(f"{type(self).__name__}.{name}", layer, Layer)
        self.layers[name] = layer

    def __delitem__(self, index: int | str) -> None:
        del self.layers[self._name_at(index)]

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("layers", ()):
            return self.layers[name]
        raise AttributeError(f"{type(self).__name__} has no attribute or layer {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        """`model.fc = Linear(...)` replaces or appends a layer. Subclasses may keep some aside."""
        is_known, is_own = name in vars(self).get("layers", ()), hasattr(type(self), name)
        if isinstance(value, Layer):
            is_in_sequence = is_known or self._appends
        else:  # to be refused; under a new name, only if it seems meant to run
            is_in_sequence = not is_own and (is_known or (self._appends and callable(value)))
        if is_in_sequence:
            self[name] = value
            vars(self).pop(name, None)  # an older attribute would hide the layer
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in self.layers:
            del self[name]
        else:
            super().__delattr__(name)

    def __len__(self) -> int:
        return len(self.layers)

    @property
    def _appends(self) -> bool:
        return type(self) is Sequential

    def _name_at(self, index: int | str) -> str:
        return index if isinstance(index, str) else list(self.layers)[index]

    def children(self) -> Iterator[tuple[str, Layer]]:
        yield from self.layers.items()
        for name, child in super().children():  # those that a subclass keeps beside the sequence
            if not name.startswith("layers."):
                yield name, child

    def _unnested(self) -> Iterator[Layer]:
        for layer in self.layers.values():
            if is_plain(layer, Sequential):
                yield from layer._unnested()
            elif not is_plain(layer, Identity):
                yield layer

    def _stages(self) -> list[Stage]:
        stages: list[Stage] = []
        for layer in self._unnested():
            if stages and is_plain(layer, ReLU):
                stages[-1] = Stage(stages[-1].layer, relu=True)
            else:
                stages.append(Stage(layer, relu=False))
        return stages

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        stages = self._stages()
        kept, keeps = [], not inferring.get()
        for number, (layer, relu) in enumerate(stages, 1):
            epilogue = RELU if relu else NO_EPILOGUE
            if number == len(stages) and not relu:
                epilogue, then = then, NO_EPILOGUE
            x, saved = forward_then(layer, x, epilogue)
            if keeps:
                kept.append((InnerPass(layer, saved), Epilogue(gate=x) if relu else NO_EPILOGUE))
            del saved
        return self.kernels.finish(x, then), kept

    def _backward(self, kept: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        epilogues = [then, *(mask for _, mask in kept)]
        dy = self.kernels.finish(dy, epilogues.pop())
        for inner, _ in reversed(kept):
            epilogue = epilogues.pop()
            dy = inner.backward(dy, needs_input or bool(epilogues), epilogue)
        return dy

    def _add_to(self, graph: Graph, x: Name) -> Name:
        for layer in self.layers.values():
            x = layer.add_to(graph, x)
        return x


class Residual(FusibleLayer):
    """`body(x) + shortcut(x)`. By default the shortcut is `x` itself."""

    kind = "add"
    _members: ClassVar = {"body": Layer, "shortcut": Layer | None}

    def __init__(self, body: Layer, shortcut: Layer | None = None) -> None:
        self.body, self.shortcut = body, shortcut

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        outer = Epilogue(then.addend)
        if self.shortcut is None:
            skip, shortcut = self.kernels.finish(x, outer), None
        else:
            skip, saved = forward_then(self.shortcut, x, outer)
            shortcut = InnerPass(self.shortcut, saved)
        y, body_saved = forward_then(self.body, x, then._replace(addend=skip))
        return y, (InnerPass(self.body, body_saved), shortcut)

    def _backward(self, kept: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        (body, shortcut), outer = kept, Epilogue(then.addend)
        if shortcut is None:
            skip = self.kernels.finish(dy, outer)
        else:
            skip = shortcut.backward(dy, needs_input, outer)
        then = then._replace(addend=skip) if needs_input else NO_EPILOGUE
        return body.backward(dy, needs_input, then)

    def _add_to(self, graph: Graph, x: Name) -> Name:
        skip = x if self.shortcut is None else self.shortcut.add_to(graph, x)
        return graph.add("add", {"x": self.body.add_to(graph, x), "y": skip}, broadcasts=False)


class SkipConcat(FusibleLayer):
    """The channels of `x`, then those of `body(x)`. If that is smaller, `x` is cropped about its
    centre, as in U-Net.
    """

    kind = "concat"
    _members: ClassVar = {"body": Layer}

    def __init__(self, body: Layer) -> None:
        self.body = body

    def children(self) -> Iterator[tuple[str, Layer]]:
        return (("" if name == "body" else name, child) for name, child in super().children())

    @property
    def _rank(self) -> int:
        ranks = (layer.rank for _, layer in self.walk() if isinstance(layer, Convolution | Pool))
        return next(ranks, 0)

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        inner, saved = forward_then(self.body, x, NO_EPILOGUE)
        crop = centre_of(x.shape, inner.shape, self._rank)
        channels = x.shape[1]
        shape = (len(x), channels + inner.shape[1], *inner.shape[2:])
        y = arrays.empty_beside(x, shape, Format(arrays.result_dtype(x.dtype, inner.dtype), True))
        y[:, :channels], y[:, channels:] = x[crop], inner
        kept = InnerPass(self.body, saved), x.shape, crop
        return self.kernels.finish(y, then, in_place=True), kept

    def _backward(self, kept: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        body, shape, crop = kept
        inner = body.backward(dy[:, shape[1] :], needs_input, NO_EPILOGUE)
        if not needs_input:
            return None
        dtype = arrays.result_dtype(dy.dtype, inner.dtype)
        dx = arrays.empty_beside(dy, shape, Format(dtype, channels_last=True))
        dx[...] = inner
        dx[crop] += dy[:, : shape[1]]
        return self.kernels.finish(dx, then, in_place=True)

    def _add_to(self, graph: Graph, x: Name) -> Name:
        inner = self.body.add_to(graph, x)
        skip = graph.add("crop", {"x": x, "like": inner}, rank=self._rank)
        return graph.add("concat", numbered([skip, inner]), axis=1)


def _check_name(name: object) -> None:
    if not isinstance(name, str) or not name or "." in name:
        raise ValueError(f"a layer's name must be text with no dot, got {name!r}")
