"""What most passes share: a walk over the nodes, which replaces those that a rule matches."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import wraps

from numbaconv.graph.nodes import Graph, Name, Node

Pass = Callable[[Graph], Graph]


class Rewrite:
    """The new graph so far. A rule may add nodes and constants to it."""

    def __init__(self, old: Graph) -> None:
        self.graph, self._readers = replace(old, constants={**old.constants}), old.count_readers()
        self.graph.nodes = []  # only now, so that the old nodes' names stay taken
        self.producers: dict[Name, Node] = {}

    def source(self, node: Node, role: str, operators: Collection[str]) -> Node | None:
        """The node that makes this input, if it has one of these operators and no other reader.

        Such a node can be merged into `node`, since nobody else needs its result.
        """
        producer = self.producers.get(node.inputs.get(role, ""))
        is_private = producer and self._readers[producer.name] == 1
        return producer if producer and is_private and producer.operator in operators else None


def rule(replacement: Callable[[Node, Rewrite], Node | None]) -> Pass:
    """Make a pass that asks for each node's replacement, in order. `None` keeps the node.

    A replacement takes over its node's name. Nodes that are then unused are dropped.
    """

    @wraps(replacement)
    def apply(graph: Graph) -> Graph:
        rewrite = Rewrite(graph)
        for old in graph.nodes:
            node = (replacement(old, rewrite) or old)._replace(name=old.name)
            rewrite.graph.nodes.append(node)
            rewrite.producers[node.name] = node
        return without_unused(rewrite.graph)

    return apply


def without_unused(graph: Graph) -> Graph:
    """Drop the nodes and the constants on which no output depends."""
    needed, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if node.name in needed:
            nodes.append(node)
            needed.update(node.inputs.values())
    constants = {name: array for name, array in graph.constants.items() if name in needed}
    return replace(graph, nodes=nodes[::-1], constants=constants)
