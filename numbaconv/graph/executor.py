"""Run a graph: on real arrays, or on placeholders so that its launches are recorded.

for each node:
    values[node] = operator(its inputs' values, its options)
    if the node has a place, and did not write there, copy its value there
    drop the values that no later node reads
"""

from collections.abc import Sequence
from functools import partial
from itertools import zip_longest

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Array, Format
from numbaconv.core.problem import Shape
from numbaconv.functional.formulas import Formulas
from numbaconv.graph.nodes import Graph, Name, Node
from numbaconv.graph.operators import OPERATORS, Context
from numbaconv.graph.operators.movement import VIEWS


class Executor:
    """Threads may share one. All that it keeps between runs is its packed weights."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.formulas = graph, Formulas(graph.device)
        fixed = (node for node in graph.nodes if _has_fixed_weights(node, graph))
        self._packed: dict[Name, dict] = {node.name: {} for node in fixed}
        last_readers = {name: node.name for node in graph.nodes for name in node.inputs.values()}
        self._last_readers = {**last_readers, **dict.fromkeys(graph.outputs, "")}
        self._are_shared = _are_outputs_shared(graph)

    def __reduce__(self) -> tuple[type, tuple[Graph]]:
        """Packed weights suit only this process. A copy makes its own."""
        return Executor, (self.graph,)

    def run(self, inputs: Sequence[Array], out: Sequence[Array] = ()) -> list[Array]:
        """The graph's outputs. If `out` is given, it has an array for each."""
        graph = self.graph
        values = graph.constants | dict(zip(graph.inputs, inputs, strict=True))
        places = Places(graph, inputs[0], dict(zip(graph.outputs, out, strict=False)))
        with arrays.device_of(inputs[0]):
            for node in graph.nodes:
                try:
                    values[node.name] = self._run_node(node, values, places)
                except ValueError as error:
                    error.add_note(f"in the node {node}")
                    raise
                places.release(node)
                for name in {*node.inputs.values()}:
                    if self._last_readers[name] == node.name:
                        del values[name]
            outputs = (values[name] for name in graph.outputs)
            return [_deliver(*each) for each in zip_longest(outputs, self._are_shared, out)]

    def _run_node(self, node: Node, values: dict[Name, Array], places: "Places") -> Array:
        given = {role: values[name] for role, name in node.inputs.items()}
        if node.operator == "concat" and places.holds_parts_of(node):
            return places.joined(node)
        context = Context(self.formulas, self._packed.get(node.name), partial(places.target, node))
        result = OPERATORS[node.operator](context, **given, **node.options)
        return places.fill(node, result)


class Places:
    """For one run: the arrays that nodes should write into.

    A buffer takes its shape and dtype from the first result that is placed in it. A later one that
    does not fit stays where it is, and the concatenation then copies its parts, or says why not.
    """

    def __init__(self, graph: Graph, neighbour: Array, out: dict[Name, Array]) -> None:
        self._neighbour, self._out = neighbour, out
        self._last_users = {node.place.buffer: node for node in graph.nodes if node.place}
        self._buffers: dict[str, Array] = {}
        self._slices: dict[Name, Array] = {}  # of the buffers
        self._filled: set[Name] = set()

    def target(self, node: Node, shape: Shape, dtype: np.dtype) -> Array | None:
        """Where the node's result belongs, if it has this shape and dtype."""
        if node.place and node.operator != "concat" and len(shape) > 2:
            buffer, start, stop, channels = node.place
            if buffer not in self._buffers:
                whole, form = (shape[0], channels, *shape[2:]), Format(dtype, channels_last=True)
                self._buffers[buffer] = arrays.empty_beside(self._neighbour, whole, form)
            target = self._slices.setdefault(node.name, self._buffers[buffer][:, start:stop])
        else:
            target = self._out.get(node.name)
        fits = target is not None and (target.shape, target.dtype) == (shape, dtype)
        return target if fits else None

    def fill(self, node: Node, result: Array) -> Array:
        if node.place and (target := self.target(node, result.shape, result.dtype)) is not None:
            if result is not target:
                target[...] = result
            self._filled.add(node.name)
        return result

    def holds_parts_of(self, concat: Node) -> bool:
        return bool(concat.place) and self._filled.issuperset(concat.inputs.values())

    def joined(self, concat: Node) -> Array:
        assert concat.place
        return self._buffers[concat.place.buffer][:, concat.place.start : concat.place.stop]

    def release(self, node: Node) -> None:
        """From here on, a buffer lives only as long as the values that lie in it."""
        self._slices.pop(node.name, None)
        if node.place and self._last_users[node.place.buffer] is node:
            self._buffers.pop(node.place.buffer, None)


def _has_fixed_weights(node: Node, graph: Graph) -> bool:
    weights = [name for role, name in node.inputs.items() if role in ("weight", "bias")]
    return bool(weights) and all(name in graph.constants for name in weights)


def _are_outputs_shared(graph: Graph) -> list[bool]:
    """For each output, whether it may lie in an input, a constant or an earlier output."""
    memory = {name: {name} for name in (*graph.inputs, *graph.constants)}
    taken, are_shared = set(memory), []
    for node in graph.nodes:
        own = memory[node.inputs["x"]] if node.operator in VIEWS else {node.name}
        memory[node.name] = own | {node.place.buffer} if node.place else own
    for name in graph.outputs:
        are_shared.append(not taken.isdisjoint(memory[name]))
        taken |= memory[name]
    return are_shared


def _deliver(value: Array, is_shared: bool, target: Array | None) -> Array:
    """An output, which the caller may overwrite."""
    if target is None:
        return arrays.copy_of(value) if is_shared else value
    if value is not target:
        target[...] = value
    return target
