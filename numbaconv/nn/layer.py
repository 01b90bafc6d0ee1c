"""What every layer has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from copy import deepcopy
from functools import wraps
from types import FunctionType, UnionType
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from numbaconv import dispatch
from numbaconv.core import arrays, options
from numbaconv.core.arrays import Array
from numbaconv.graph import FrozenModel, Graph, optimise
from numbaconv.graph.nodes import Name
from numbaconv.nn import members, state
from numbaconv.nn.kernels import Kernels
from numbaconv.nn.parameter import Parameter, in_backward

# True inside `model(x)`, so that one `forward` serves both training and inference.
inferring = ContextVar("inferring", default=False)
DTYPES = "bfloat16", "float16", "float32", "float64"
Kept: TypeAlias = Any  # what a layer's `forward` keeps for its `backward`, in any form


class Layer(ABC):
    """A layer keeps no activation between calls, so it may be used twice in one model."""

    kernels = Kernels()
    training = True
    precision = "full"
    buffers: tuple[str, ...] = ()  # the names of arrays that are saved but not trained

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(vars(cls).get("backward"), FunctionType):
            cls.backward = _marked_as_backward(cls.backward)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(vars(self).get(name), Parameter):
            check_member(f"{type(self).__name__}.{name}", value, Parameter | None)
        super().__setattr__(name, value)

    @abstractmethod
    def forward(self, x: Array) -> tuple[Array, Kept]:
        """The result, and what `backward` will need."""

    @abstractmethod
    def backward(self, saved: Kept, dy: Array, needs_input: bool = True) -> Array:
        """Add to each parameter's `grad`. Return the input's gradient, if that is needed."""

    def __call__(self, x: Array) -> Array:
        """Inference: batch norm uses its running statistics, and dropout does nothing."""
        previous = inferring.set(True)
        try:
            return self.forward(x)[0]
        finally:
            inferring.reset(previous)

    @property
    def is_training(self) -> bool:
        """False inside `model(x)`, and after `eval()`."""
        return self.training and not inferring.get()

    def children(self) -> Iterator[tuple[str, "Layer"]]:
        """The layers directly inside. One with an empty name adds nothing to its keys."""
        return members.find(Layer, vars(self))

    def walk(self, prefix: str = "") -> Iterator[tuple[str, "Layer"]]:
        """This layer and all inside it, with their dotted names."""
        yield prefix, self
        for name, child in self.children():
            yield from child.walk(members.join(prefix, name))

    def own_parameters(self) -> Iterator[tuple[str, Parameter]]:
        return members.find(Parameter, vars(self))

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        self._check_that_all_have_keys()
        for prefix, layer in self.walk():
            for name, parameter in layer.own_parameters():
                yield members.join(prefix, name), parameter

    def parameters(self) -> list[Parameter]:
        """Each parameter once, however often it is used."""
        return list(dict.fromkeys(parameter for _, parameter in self.named_parameters()))

    def train(self, mode: bool = True) -> Self:
        for _, layer in self.walk():
            layer.training = options.flag("mode", mode)
        return self

    def eval(self) -> Self:
        """Make `forward` compute what inference does, to take gradients of that."""
        return self.train(False)

    def set_precision(self, precision: str) -> Self:
        """`"tf32"` lets a GPU's tensor cores round the float32 factors of every convolution."""
        for _, layer in self.walk():
            layer.precision = options.choice("precision", precision, options.PRECISIONS)
        return self

    def to(self, target: Any) -> Self:
        """Move the model to a device, or give it another floating-point type."""
        if isinstance(target, str) and target not in DTYPES:
            kernels = Kernels(dispatch.find_device(target).name)
            self.convert(kernels.move)
            for holder in (*(layer for _, layer in self.walk()), *self.parameters()):
                vars(holder)["kernels"] = kernels
            return self
        if isinstance(target, str) and target == "bfloat16":
            import ml_dtypes  # noqa: F401  (it teaches NumPy the name)
        if not isinstance(target, str | type | np.dtype) or np.dtype(target).name not in DTYPES:
            raise TypeError(f"to() takes a device's name or one of {DTYPES}, got {target!r}")

        def cast(array: Array) -> Array:
            with arrays.device_of(array):
                return array.astype(target, copy=False) if arrays.is_float(array.dtype) else array

        self.convert(cast)
        return self

    def convert(self, function: Callable[[Array], Array]) -> None:
        """Replace every array that the model holds by `function` of it."""
        for parameter in self.parameters():
            parameter.convert(function)
        for layer in {id(layer): layer for _, layer in self.walk()}.values():
            for name in layer.buffers:
                # Not an assignment, which a batch norm would copy.
                object.__setattr__(layer, name, function(getattr(layer, name)))

    def stored_arrays(self) -> dict[str, Array]:
        """The model's own parameters and buffers, not copies, by their keys."""
        stored: dict[str, Array] = {}
        for prefix, layer in self.walk():
            for name, array in (
                *((name, parameter.data) for name, parameter in layer.own_parameters()),
                *((name, getattr(layer, name)) for name in layer.buffers),
            ):
                key = members.join(prefix, name)
                if stored.setdefault(key, array) is not array:
                    raise ValueError(f"two arrays of this model have the key {key!r}; rename one")
        return stored

    def _check_that_all_have_keys(self) -> None:
        """A parameter with no key would be neither trained nor saved."""
        layers = list(self.walk())
        seen = {id(layer) for _, layer in layers}
        seen |= {id(parameter) for _, layer in layers for _, parameter in layer.own_parameters()}
        for prefix, layer in layers:
            for name, value in members.attributes(layer, Layer).items():
                if members.holds(Parameter, value, seen):
                    raise TypeError(
                        f"{members.join(prefix or type(self).__name__, name)} holds parameters "
                        "that would be neither trained nor saved; keep each layer and Parameter in "
                        "an attribute of a layer's instance, or in a list or dictionary there"
                    )

    def state_dict(self) -> dict[str, np.ndarray]:
        """NumPy copies of the parameters and buffers."""
        self._check_that_all_have_keys()
        stored = self.stored_arrays().items()
        return {key: np.array(arrays.to_host(array), order="C") for key, array in stored}

    def load_state_dict(self, state_dict: Mapping[str, Array]) -> None:
        """Copy the values in. If any does not fit, raise and change nothing."""
        state.load(self.stored_arrays(), state_dict)

    def freeze(self) -> FrozenModel:
        """A snapshot for fast inference. Later changes to the model do not reach it."""
        gradients = {id(parameter._grad): None for parameter in self.parameters()}
        snapshot = deepcopy(self, gradients)  # the memo leaves the gradients out
        graph = Graph(["x"], device=self.kernels.device)
        if type(self).__call__ is Layer.__call__:
            graph.outputs = [snapshot.add_to(graph, "x")]
        else:
            graph.outputs = [graph.add("call", {"x": "x"}, function=snapshot)]
        return FrozenModel(optimise(graph))

    def add_to(self, graph: Graph, x: Name) -> Name:
        """For `freeze`: add what inference does to a graph. A user's layer is one opaque node."""
        return graph.add("call", {"x": x}, function=Apart(self))


class Apart(NamedTuple):
    """A layer's inference on copies, since a user's code may write to any array that it sees."""

    layer: Layer

    def __call__(self, x: Array) -> Array:
        y = Layer.__call__(self.layer, arrays.copy_of(x))
        return arrays.copy_of(self.layer.kernels.read("a layer's result", y))

    def __repr__(self) -> str:
        return type(self.layer).__name__


def check_member(name: str, value: object, kind: type | UnionType) -> None:
    """Refuse a value that could be assigned, but would never be run, trained or saved."""
    if isinstance(value, kind):
        return
    got = "None" if value is None else type(value).__name__
    if issubclass(Parameter, kind):
        raise TypeError(
            f"{name} must be an nn.Parameter, got {got}; to change its values, assign to its .data"
        )
    raise TypeError(
        f"{name} must be a numbaconv.nn layer, got {got}; nn.Identity() is one that does nothing"
    )


def _marked_as_backward(backward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(backward)
    def marked(*args: Any, **kwargs: Any) -> Any:
        previous = in_backward.set(True)
        try:
            return backward(*args, **kwargs)
        finally:
            in_backward.reset(previous)

    return marked
