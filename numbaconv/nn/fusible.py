"""The base of the library's own layers, and the boundary between them and a user's code.

A fusible layer's passes take an `Epilogue`, `then`, and apply it to their result: in the same
kernel, if that can do so.

Fusible layers never write to their inputs, so they pass arrays among themselves with no copy.
A user's code may write to any array that it sees, so copies are made where the two meet: in
`FusibleLayer.forward`, and around a user's layer in `forward_then` and `backward_then`.
`backward` reads only what `forward` kept, never the layer's attributes, which may have changed.
"""

from abc import abstractmethod
from types import UnionType
from typing import Any, ClassVar, TypeGuard, TypeVar

from numbaconv.core import arrays
from numbaconv.core.arrays import Array
from numbaconv.core.task import NO_EPILOGUE, Epilogue
from numbaconv.graph.nodes import Graph, Name
from numbaconv.nn.layer import Kept, Layer, check_member, inferring
from numbaconv.nn.parameter import Parameter
from numbaconv.nn.saved import Opaque, Saved, detached

Kind = TypeVar("Kind")


class FusibleLayer(Layer):
    kind: str  # its name in a profile
    _geometry_names: tuple[str, ...] = ()
    _members: ClassVar[dict[str, type | UnionType]] = {}  # the parameters or layers that it runs

    @abstractmethod
    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]: ...

    @abstractmethod
    def _backward(self, kept: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array: ...

    @abstractmethod
    def _add_to(self, graph: Graph, x: Name) -> Name:
        """Add the nodes that do what `_forward` does in inference."""

    def _constants_in(self, graph: Graph, *roles: str) -> dict[str, Name]:
        """Add these parameters or buffers to the graph, unless they are `None`."""
        stored = {role: getattr(self, role) for role in roles}
        return {
            role: graph.add_constant(role, each.data if isinstance(each, Parameter) else each)
            for role, each in stored.items()
            if each is not None
        }

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._members:
            check_member(f"{type(self).__name__}.{name}", value, self._members[name])
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in self._members:
            raise TypeError(f"{type(self).__name__}.{name} can be replaced, but not deleted")
        super().__delattr__(name)

    def _set_geometry(self, **geometry: Any) -> None:
        """Store a kernel's options as attributes, which a user may change between calls."""
        vars(self).update(geometry, _geometry_names=tuple(geometry))

    @property
    def geometry(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._geometry_names}

    @property
    def _can_learn(self) -> bool:
        return bool(self._members)

    def forward(self, x: Array) -> tuple[Array, Kept]:
        x = self.kernels.read("x", x)
        y, saved = self.fused_forward(x, NO_EPILOGUE)
        return y, saved and detached(saved, x, y)

    def backward(self, saved: Kept, dy: Array, needs_input: bool = True) -> Array:
        return self.fused_backward(saved, dy, needs_input, NO_EPILOGUE)

    def add_to(self, graph: Graph, x: Name) -> Name:
        methods = type(self)._forward, type(self).fused_forward
        are_ours = all(each.__module__.startswith("numbaconv.") for each in methods)
        if are_ours and is_plain(self, FusibleLayer) and self.kernels.device == graph.device:
            return self._add_to(graph, x)
        return super().add_to(graph, x)

    def fused_forward(self, x: Array, then: Epilogue) -> tuple[Array, Saved | None]:
        """`forward` for another fusible layer: what is saved may share memory with `x` and `y`."""
        x = self.kernels.read("x", x)
        with arrays.device_of(x):
            y, kept = self._forward(x, then)
        return y, None if inferring.get() else Saved(self, y.shape, kept)

    def fused_backward(self, saved: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        """`dy` is the gradient of the result before the forward epilogue."""
        if not isinstance(saved, Saved):
            raise TypeError(f"saved must be what forward returned, got {type(saved).__name__}")
        if saved.layer is not self and (self._can_learn or type(saved.layer) is not type(self)):
            raise ValueError(
                f"saved comes from the forward of another {type(saved.layer).__name__}; "
                "pass it to the backward of that layer"
            )
        dy = self.kernels.read("dy", dy)
        if dy.shape != saved.output_shape:
            raise ValueError(
                f"dy must have the shape of the forward result, {saved.output_shape}, "
                f"got {dy.shape}"
            )
        if not needs_input and not self._can_learn:
            return None
        with arrays.device_of(dy):
            dx = self._backward(saved.kept, dy, needs_input, then)
        return dx if needs_input else None


def is_fusible(layer: Layer) -> TypeGuard[FusibleLayer]:
    """Whether `forward` and `backward` are both the library's, not a user's."""
    return (
        getattr(layer.forward, "__func__", None) is FusibleLayer.forward
        and getattr(layer.backward, "__func__", None) is FusibleLayer.backward
    )


def is_plain(layer: Layer, kind: type[Kind]) -> TypeGuard[Kind]:
    """Whether `layer` is of this kind, and nobody has replaced or wrapped its passes."""
    is_wrapped = "fused_forward" in vars(layer)
    return is_fusible(layer) and not is_wrapped and isinstance(layer, kind)


def forward_then(layer: Layer, x: Array, then: Epilogue) -> tuple[Array, Kept]:
    if is_fusible(layer):
        return layer.fused_forward(x, then)
    y, saved = layer.forward(arrays.copy_of(x))
    return _own_copy(layer, "a layer's result", y, then), Opaque(saved)


def backward_then(layer: Layer, saved: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
    if not isinstance(saved, Opaque):
        return layer.fused_backward(saved, dy, needs_input, then)  # type: ignore[attr-defined]
    dx = layer.backward(saved.content, arrays.copy_of(dy), needs_input)
    return _own_copy(layer, "a layer's gradient", dx, then) if needs_input else None


def _own_copy(layer: Layer, name: str, value: Any, then: Epilogue) -> Array:
    """A new array, since a user's layer may write to the one that it returned."""
    array = layer.kernels.read(name, value)
    return layer.kernels.finish(array, then) if then else arrays.copy_of(array)
