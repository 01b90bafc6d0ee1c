"""What every layer has in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from copy import deepcopy
from typing import Any, Self

import numpy as np

from numbaconv import arrays, dispatch, options
from numbaconv.nn import state
from numbaconv.nn.kernels import Kernels

# True inside `model(x)`, so that one `forward` serves both training and inference.
inferring = ContextVar("inferring", default=False)
DTYPES = "bfloat16", "float16", "float32", "float64"


class Parameter:
    """A trainable array, and the gradient that `backward` adds to."""

    kernels = Kernels()

    def __init__(self, data: Any) -> None:
        self.data: Any = arrays.as_array("data", data)
        self._grad: Any = None  # made on first use: inference needs none

    @property
    def grad(self) -> Any:
        if self._grad is None:
            self._grad = arrays.zeros_like(self.data, arrays.result_dtype(self.data.dtype))
        return self._grad

    @grad.setter
    def grad(self, value: Any) -> None:
        self._grad = None if value is None else arrays.as_array("grad", value)

    def convert(self, function: Callable[[Any], Any]) -> None:
        self.data = function(self.data)
        self._grad = None if self._grad is None else function(self._grad)


class Layer(ABC):
    """A layer keeps no activation between calls, so it may be used twice in one model."""

    kernels = Kernels()
    training = True
    precision = "full"
    buffers: tuple[str, ...] = ()  # the names of arrays that are saved but not trained

    @abstractmethod
    def forward(self, x: Any) -> tuple[Any, Any]:
        """The result, and what `backward` will need."""

    @abstractmethod
    def backward(self, saved: Any, dy: Any, needs_input: bool = True) -> Any:
        """Add to each parameter's `grad`. Return the input's gradient, if that is needed."""

    def __call__(self, x: Any) -> Any:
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
        return _find(Layer, vars(self))

    def walk(self, prefix: str = "") -> Iterator[tuple[str, "Layer"]]:
        """This layer and all inside it, with their dotted names."""
        yield prefix, self
        for name, child in self.children():
            yield from child.walk(_join(prefix, name))

    def own_parameters(self) -> Iterator[tuple[str, Parameter]]:
        return _find(Parameter, vars(self))

    def named_parameters(self) -> Iterator[tuple[str, Parameter]]:
        for prefix, layer in self.walk():
            for name, parameter in layer.own_parameters():
                yield _join(prefix, name), parameter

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

        def cast(array: Any) -> Any:
            with arrays.device_of(array):
                return array.astype(target, copy=False) if arrays.is_float(array.dtype) else array

        self.convert(cast)
        return self

    def convert(self, function: Callable[[Any], Any]) -> None:
        """Replace every array that the model holds by `function` of it."""
        for parameter in self.parameters():
            parameter.convert(function)
        for layer in {id(layer): layer for _, layer in self.walk()}.values():
            for name in layer.buffers:
                setattr(layer, name, function(getattr(layer, name)))

    def stored_arrays(self) -> dict[str, Any]:
        """The model's own parameters and buffers, not copies, by their keys."""
        return {
            _join(prefix, name): array
            for prefix, layer in self.walk()
            for name, array in (
                *((name, parameter.data) for name, parameter in layer.own_parameters()),
                *((name, getattr(layer, name)) for name in layer.buffers),
            )
        }

    def state_dict(self) -> dict[str, np.ndarray]:
        """NumPy copies of the parameters and buffers."""
        stored = self.stored_arrays().items()
        return {key: np.array(arrays.to_host(array), order="C") for key, array in stored}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy the values in. If any does not fit, raise and change nothing."""
        state.load(self.stored_arrays(), state_dict)

    def freeze(self) -> Callable[[Any], Any]:
        """A snapshot for fast inference. Later changes to the model do not reach it."""
        gradients = {id(parameter._grad): None for parameter in self.parameters()}
        snapshot = deepcopy(self, gradients)  # the memo leaves the gradients out
        snapshot.prepare_frozen()
        return lambda x: snapshot(x)

    def prepare_frozen(self) -> None:
        """Make use of the fact that the weights and the layers will never change."""
        for _, child in self.children():
            child.prepare_frozen()


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def _find(kind: type, value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The objects of one kind, also inside lists, tuples and dictionaries."""
    if isinstance(value, kind):
        yield name, value
    elif isinstance(value, dict | list | tuple):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _find(kind, member, _join(name, str(key)))
