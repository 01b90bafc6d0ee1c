"""Replace the nodes of a graph one by one. Each new node keeps the old one's fake value."""

from collections.abc import Callable, Collection
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from numbaconv.torch.operators import OPERATORS, hashable
from numbaconv.torch.translation import translate, value_of


def use_kernels(graph: Graph) -> None:
    """Make every convolution and pool one of numbaconv's, with a channels-last result."""
    for node in graph.nodes:
        if found := translate(node.target, node.args, node.kwargs):
            node.target, node.args, node.kwargs = found.operator.registered, found.arguments, {}
        if operator := OPERATORS.get(node.target):  # an accelerated model has some already
            count = operator.tensor_count + len(operator.option_names) - 1
            node.target, node.kwargs = operator.bare, {}
            node.args = *hashable(node.args[:count]), True
    graph.eliminate_dead_code()  # no gradient reads a max pool's indices any more
    for node in graph.nodes:
        if (operator := OPERATORS.get(node.target)) and "return_indices" in operator.option_names:
            reads_indices = any(user.args[1:] != (0,) for user in node.users)
            node.update_arg(len(node.args) - 2, reads_indices)


def decompose(graph: Graph, targets: Collection[Any], table: dict[Any, Callable]) -> None:
    """Replace these operators by what Inductor would have made of them."""
    for node in [each for each in graph.nodes if each.target in targets]:
        inputs = node.all_input_nodes

        def run(*values: Any, node: Node = node, inputs: list[Node] = inputs) -> Any:
            args, kwargs = map_arg(
                (node.args, node.kwargs), dict(zip(inputs, values, strict=True)).get
            )
            return node.target(*args, **kwargs)

        with torch.no_grad():
            parts = make_fx(run, table)(*map(value_of, inputs)).graph
        copies = dict(zip(parts.find_nodes(op="placeholder"), inputs, strict=True))
        with graph.inserting_before(node):
            results = graph.graph_copy(parts, copies)
        for copy in set(copies.values()) - set(inputs):
            copy.meta = {**_tags_of(node), "val": copy.meta.get("val")}
        for user in [*node.users] if isinstance(results, tuple | list) else ():
            assert user.target is getitem
            user.replace_all_uses_with(results[user.args[1]])
            graph.erase_node(user)
        if isinstance(results, Node):
            node.replace_all_uses_with(results)
        graph.erase_node(node)


def add_call(before: Node, target: Callable, *args: Any, **kwargs: Any) -> Node:
    """A new node, with its fake value, that belongs to the same pass as `before`."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args, kwargs)
    node.meta = _tags_of(before)
    evaluate(node)
    return node


def evaluate(node: Node) -> None:
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    node.meta["val"] = node.target(*args, **kwargs)
    node.meta.pop("tensor_meta", None)
    if getattr(node.target, "namespace", None) == "numbaconv":  # Inductor then keeps these strides
        node.meta["eager_input_vals"] = args, kwargs


def _tags_of(node: Node) -> dict[str, Any]:
    """What tells the partitioner a node's pass, and whether it is to be computed again."""
    names = "partitioner_tag", "recompute", "ac_graph_id", "seq_nr", "stack_trace"
    return {name: node.meta[name] for name in names if name in node.meta}
