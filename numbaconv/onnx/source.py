"""A node of an ONNX file, as a rule reads it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from numbaconv.core import arrays
from numbaconv.graph.nodes import Graph, Name

# The parameters of the graph's operators that take sizes, not values.
SIZE_ROLES = {"axes", "ends", "pads", "scales", "shape", "sizes", "starts", "steps"}


class Unsupported(Exception):
    """Its message follows the operator's name."""


@dataclass
class Scope:
    """What has been translated so far."""

    graph: Graph
    opset: int
    ndims: dict[str, int]  # by the file's names, where they are known
    names: dict[str, Name]  # the graph's, by the file's
    sizes: set[Name]  # the values that depend only on constants and shapes


class Source:
    def __init__(self, node: onnx.NodeProto, scope: Scope) -> None:
        self._inputs, self._scope = node.input, scope
        self.graph, self.opset, self.input_count = scope.graph, scope.opset, len(node.input)
        self._attributes = {
            each.name: onnx.helper.get_attribute_value(each) for each in node.attribute
        }
        self._unread = set(self._attributes)

    def get(self, attribute: str, default: Any = None) -> Any:
        self._unread.discard(attribute)
        value = self._attributes.get(attribute, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def choice(self, attribute: str, default: Any, *others: Any) -> Any:
        value = self.get(attribute, default)
        if value != default and value not in others:
            raise Unsupported(f"with {attribute}={value!r}")
        return value

    def check_that_all_was_read(self) -> None:
        if self._unread:
            raise Unsupported(f"with {', '.join(sorted(self._unread))}")

    def has(self, number: int) -> bool:
        return number < self.input_count and bool(self._inputs[number])

    def constant(self, number: int) -> np.ndarray | None:
        return self.graph.constants.get(self._name(number)) if self.has(number) else None

    def ndim(self, number: int) -> int:
        constant = self.constant(number)
        ndim = self._scope.ndims.get(self._inputs[number]) if constant is None else constant.ndim
        if ndim is None:
            raise Unsupported("on an array whose number of axes is unknown")
        return ndim

    def fixed(self, number: int, role: str, default: Any = None) -> Any:
        """An input that must be a constant, as a number or a list."""
        if not self.has(number):
            return default
        if (constant := self.constant(number)) is None:
            raise Unsupported(f"whose {role} is not a constant")
        return constant.tolist()

    def value(self, number: int) -> Name:
        """An input that kernels compute with. One that is left out has an empty name."""
        if not self.has(number):
            return ""
        constant = self.constant(number)
        if constant is None and self._name(number) in self._scope.sizes:
            raise Unsupported("on values that are computed from a shape")
        if constant is not None and not arrays.is_float(constant.dtype):
            raise Unsupported(f"on {constant.dtype}")
        return self._name(number)

    def add(self, operator: str, *roles: str | None, **options: Any) -> Name:
        """Add a node, whose `roles` take this one's inputs in order. `None` skips one."""
        inputs = {}
        for number, role in enumerate(roles):
            if role is None or not self.has(number):
                continue
            if role not in SIZE_ROLES:
                inputs[role] = self.value(number)
            elif self.constant(number) is not None:
                options[role] = self.fixed(number, role)
            elif self._name(number) in self._scope.sizes:
                inputs[role] = self._name(number)
            else:
                raise Unsupported(f"whose {role} depend on an input's values")
        return self.graph.add(operator, inputs, **options)

    def _name(self, number: int) -> Name:
        return self._scope.names[self._inputs[number]]
