"""What every layer has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from math import prod
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

from numbaconv import arrays, functional
from numbaconv.problem import Shape
from numbaconv.window import ReceptiveField, Window


class Parameter:
    """A trainable array, and the gradient that `backward` adds to."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data
        self.grad = np.zeros(data.shape, data.dtype)


class Activation(NamedTuple):
    """What is known about a batch without its data."""

    shape: Shape
    dtype: np.dtype
    field: tuple[ReceptiveField, ...] | None  # per axis; None once a unit sees the whole input

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def through(self, windows: Sequence[Window], shape: Shape, dtype: np.dtype) -> "Activation":
        field = self.field and tuple(map(Window.widen, windows, self.field))
        return Activation(shape, dtype, field)

    def as_images(self) -> np.ndarray:
        """`stand_in`, for a layer that takes 2-D images."""
        if len(self.shape) != 4:
            raise ValueError("it is profiled on batches, (batch, channels, height, width)")
        return self.stand_in()

    def stand_in(self) -> np.ndarray:
        """A channels-last array with no memory behind it. It is for `explain`, and never read."""
        strides = arrays.dense_steps(self.shape, True, self.dtype.itemsize)
        return np.lib.stride_tricks.as_strided(np.empty(1, self.dtype), self.shape, strides)


@dataclass(frozen=True)
class Description:
    """What a layer would do to a batch. Counts cover the whole batch."""

    kind: str
    output: Activation
    flops: int
    backward_flops: int
    saved_bytes: int
    macs: int = 0
    workspace_bytes: int = 0
    backward_workspace_bytes: int = 0
    algorithm: str | None = None


class Layer(ABC):
    """A layer keeps nothing between calls, so it may be used twice in one model."""

    @abstractmethod
    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        """The result, and what `backward` will need."""

    @abstractmethod
    def backward(self, saved: Any, dy: np.ndarray, needs_input: bool = True) -> Any:
        """Add to each parameter's `grad`. Return the input's gradient, if that is needed."""

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.forward(x)[0]

    def parameters(self) -> list[Parameter]:
        return [value for value in vars(self).values() if isinstance(value, Parameter)]

    @abstractmethod
    def leaves(self, name: str = "") -> Iterator[tuple[str, "Leaf"]]:
        """The layers that compute, with their dotted names, in the order that they run."""


class Leaf(Layer):
    """A layer that holds no other."""

    kernels: Any = functional
    placement: Mapping[str, str] = MappingProxyType({})  # the `device` keyword, if any

    @abstractmethod
    def describe(self, x: Activation) -> Description:
        """Count, without computing or compiling anything."""

    def leaves(self, name: str = "") -> Iterator[tuple[str, "Leaf"]]:
        yield name, self

    def twin(
        self, kernels: ModuleType = functional, dtype: type | None = None, **placement: str
    ) -> Self:
        """A layer with the same weights that runs on `kernels` and has gradients of its own."""
        twin = copy(self)
        twin.kernels, twin.placement = kernels, placement
        for name, value in vars(self).items():
            if isinstance(value, Parameter):
                setattr(twin, name, Parameter(np.asarray(value.data, dtype)))
        return twin
