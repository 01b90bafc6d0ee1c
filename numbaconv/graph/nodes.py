"""A graph is a list of nodes in the order in which they run. Values are known by their names."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from numbaconv.core.arrays import Array

Name: TypeAlias = str  # of an input, a constant, or a node's result


class Place(NamedTuple):
    """Some channels of an array that several nodes fill together."""

    buffer: str
    start: int
    stop: int
    channels: int  # of the whole buffer

    def __str__(self) -> str:
        return f"{self.buffer}[{self.start}:{self.stop}]"


class Node(NamedTuple):
    """`name = operator(**inputs, **options)`. It is never changed: a pass makes a new one."""

    name: Name
    operator: str  # a key of `OPERATORS`
    inputs: Mapping[str, Name]  # by the operator's parameters
    options: Mapping[str, Any] = {}
    place: Place | None = None

    def with_inputs(self, **inputs: Name | None) -> "Node":
        """Those given as `None` are removed."""
        return self._replace(inputs=_present({**self.inputs, **inputs}))

    def with_options(self, **options: Any) -> "Node":
        return self._replace(options={**self.options, **options})

    def __str__(self) -> str:
        inputs = (
            name if role.isdigit() else f"{role}={name}" for role, name in self.inputs.items()
        )
        options = (f"{name}={value!r}" for name, value in self.options.items())
        place = f" -> {self.place}" if self.place else ""
        return f"{self.name} = {self.operator}({', '.join([*inputs, *options])}){place}"


@dataclass
class Graph:
    inputs: list[Name] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Name] = field(default_factory=list)
    constants: dict[Name, Array] = field(default_factory=dict)
    device: str | None = None  # by default, wherever the arrays are
    _taken: set[Name] = field(default_factory=set, repr=False)

    def __post_init__(self) -> None:
        self._taken = {*self.inputs, *self.constants, *(node.name for node in self.nodes)}

    def new_name(self, stem: str) -> Name:
        """One that no other value has."""
        names = (f"{stem}_{number}" if number else stem for number in count())
        name = next(name for name in names if name not in self._taken)
        self._taken.add(name)
        return name

    def add_constant(self, stem: str, array: Array) -> Name:
        name = self.new_name(stem)
        self.constants[name] = array
        return name

    def add(self, operator: str, inputs: Mapping[str, Name | None], /, **options: Any) -> Name:
        """Append a node, and return the name of its result. Inputs that are `None` are left out."""
        name = self.new_name(operator)
        self.nodes.append(Node(name, operator, _present(inputs), options))
        return name

    def count_readers(self) -> Counter[Name]:
        """How often each value is read. Being an output counts as once."""
        reads = [name for node in self.nodes for name in node.inputs.values()]
        return Counter(reads + self.outputs)

    def __str__(self) -> str:
        body = *map(str, self.nodes), f"return {', '.join(self.outputs)}"
        return "\n    ".join([f"graph({', '.join(self.inputs)}):", *body])


def numbered(names: list[Name]) -> dict[str, Name]:
    """As the inputs of an operator that takes any number."""
    return {str(number): name for number, name in enumerate(names)}


def _present(inputs: Mapping[str, Name | None]) -> dict[str, Name]:
    return {role: name for role, name in inputs.items() if name}
