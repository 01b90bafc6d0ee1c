"""For inference: cut segments out of PyTorch's graph, and make each an inference graph.

A segment takes in nodes until another operator needs one of its results, or has side effects.
"""

from operator import getitem

from torch import fx

from numbaconv.graph import Graph
from numbaconv.graph.nodes import Name
from numbaconv.torch.compiler import segments
from numbaconv.torch.compiler.replacement import add_call
from numbaconv.torch.compiler.rules import rule_for
from numbaconv.torch.translation import value_of


def make_segments(graph: fx.Graph) -> None:
    segment = OpenSegment()
    for node in [*graph.nodes]:
        if segment.take(node):
            continue
        if segment.members and (node.is_impure() or any(map(segment.has, node.all_input_nodes))):
            segment.close(before=node)
            segment = OpenSegment()
    graph.eliminate_dead_code()


class OpenSegment:
    def __init__(self) -> None:
        self.graph = Graph()
        self.members: dict[fx.Node, Name] = {}
        self._inputs: dict[fx.Node, Name] = {}

    def has(self, node: fx.Node) -> bool:
        return node in self.members

    def take(self, node: fx.Node) -> bool:
        rule = rule_for(node, self.has) if node.op == "call_function" else None
        name = rule(node, self.graph, self._name_of) if rule else None
        if name:
            self.members[node] = name
        return bool(name)

    def close(self, before: fx.Node) -> None:
        """Put one call in the place of the members."""
        outputs = [node for node in self.members if not all(map(self.has, node.users))]
        self.graph.inputs = [*self._inputs.values()]
        self.graph.outputs = [self.members[node] for node in outputs]
        call = add_call(before, segments.SEGMENT, segments.encode(self.graph), [*self._inputs])
        for number, node in enumerate(outputs):
            result = add_call(before, getitem, call, number)
            result.meta["val"] = value_of(node)  # as traced, for `layout.py`
            node.replace_all_uses_with(result, lambda user: not self.has(user))

    def _name_of(self, node: fx.Node | None) -> Name | None:
        if node is None or self.has(node):
            return node and self.members[node]
        if node not in self._inputs:
            self._inputs[node] = self.graph.new_name(node.name)
        return self._inputs[node]
