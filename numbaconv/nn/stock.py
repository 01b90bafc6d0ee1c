"""The base of the library's own layers, which can take over some of their neighbours' work.

Each takes an `Epilogue`, `then`, and applies it to its result: in the same kernel if it can.
"""

from abc import abstractmethod
from typing import Any, NamedTuple, TypeGuard, TypeVar

from numbaconv import arrays
from numbaconv.algorithm import NOTHING, Epilogue
from numbaconv.nn.layer import Layer, inferring

Kind = TypeVar("Kind")


class Saved(NamedTuple):
    output_shape: tuple[int, ...]
    kept: Any


class StockLayer(Layer):
    kind: str  # its name in a profile
    _geometry_names: tuple[str, ...] = ()

    @abstractmethod
    def _forward(self, x: Any, then: Epilogue) -> tuple[Any, Any]: ...

    @abstractmethod
    def _backward(self, kept: Any, dy: Any, needs_input: bool, then: Epilogue) -> Any: ...

    def _keep(self, **geometry: Any) -> None:
        """Make a kernel's options attributes, which each call reads afresh."""
        vars(self).update(geometry, _geometry_names=tuple(geometry))

    @property
    def geometry(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._geometry_names}

    def forward(self, x: Any, then: Epilogue = NOTHING) -> tuple[Any, Any]:
        x = self.kernels.read("x", x)
        with arrays.device_of(x):
            y, kept = self._forward(x, then)
        return y, None if inferring.get() else Saved(y.shape, kept)

    def backward(
        self, saved: Any, dy: Any, needs_input: bool = True, then: Epilogue = NOTHING
    ) -> Any:
        """`dy` is the gradient of the result before the forward epilogue."""
        if not isinstance(saved, Saved):
            raise TypeError(f"saved must be what forward returned, got {type(saved).__name__}")
        dy = self.kernels.read("dy", dy)
        if dy.shape != saved.output_shape:
            raise ValueError(
                f"dy must have the shape of the forward result, {saved.output_shape}, "
                f"got {dy.shape}"
            )
        if not needs_input and not any(self.named_parameters()):
            return None
        with arrays.device_of(dy):
            return self._backward(saved.kept, dy, needs_input, then)


def is_stock(layer: Layer, kind: type[Kind]) -> TypeGuard[Kind]:
    """Whether `layer` is of this kind, and neither of its passes has been replaced."""
    return (
        getattr(layer.forward, "__func__", None) is StockLayer.forward
        and getattr(layer.backward, "__func__", None) is StockLayer.backward
        and isinstance(layer, kind)
    )


def forward_then(layer: Layer, x: Any, then: Epilogue) -> tuple[Any, Any]:
    if is_stock(layer, StockLayer):
        return layer.forward(x, then)
    y, saved = layer.forward(x)
    return layer.kernels.finish(layer.kernels.read("a layer's result", y), then), saved


def backward_then(layer: Layer, saved: Any, dy: Any, needs_input: bool, then: Epilogue) -> Any:
    if is_stock(layer, StockLayer):
        return layer.backward(saved, dy, needs_input, then)
    dx = layer.backward(saved, dy, needs_input)
    if not needs_input:
        return None
    return layer.kernels.finish(layer.kernels.read("a layer's gradient", dx), then)
