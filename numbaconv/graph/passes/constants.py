"""Compute once what does not depend on a graph's inputs."""

from dataclasses import replace

import numpy as np

from numbaconv.core import arrays
from numbaconv.functional.formulas import Formulas
from numbaconv.graph.nodes import Graph, Node
from numbaconv.graph.operators import OPERATORS, Context
from numbaconv.graph.operators.windows import CONVOLUTIONS
from numbaconv.graph.passes.rewriting import Rewrite, rule, without_unused


def fold_constants(graph: Graph) -> Graph:
    """A node whose inputs are all constants becomes one. It runs wherever those are."""
    constants, nodes = {**graph.constants}, []
    for node in graph.nodes:
        if constants.keys() >= {*node.inputs.values()}:
            given = {role: constants[name] for role, name in node.inputs.items()}
            result = OPERATORS[node.operator](Context(Formulas()), **given, **node.options)
            constants[node.name] = arrays.as_dense(result, arrays.format_of(result))
        else:
            nodes.append(node)
    return without_unused(replace(graph, nodes=nodes, constants=constants))


@rule
def norm_into_weights(node: Node, rewrite: Rewrite) -> Node | None:
    """`conv(x, w, b) * scale + shift` is `conv(x, w * scale, b * scale + shift)`."""
    graph, roles = rewrite.graph, {"weight", "bias", "scale", "shift"} & node.inputs.keys()
    if node.operator not in CONVOLUTIONS or "scale" not in roles:
        return None
    if not all(node.inputs[role] in graph.constants for role in roles):
        return None
    if not node.options.get("needs_batch", True):
        return None  # `BatchNorm1d` would take an unbatched signal's samples for its channels
    like = graph.constants[node.inputs["weight"]]
    if like.itemsize < 4:  # a folded weight could overflow
        return None
    stored = {role: graph.constants[node.inputs[role]] for role in roles}
    given = {role: arrays.to_host(each).astype(np.float64) for role, each in stored.items()}
    weight, scale, groups = given["weight"], given["scale"], node.options.get("groups", 1)
    by_group = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    by_filter = (groups, -1, 1, 1) if node.operator == "conv" else (groups, 1, -1, 1)
    folded = {
        "weight": (by_group * scale.reshape(by_filter)).reshape(weight.shape),
        "bias": given.get("bias", 0) * scale + given["shift"],
    }
    names = {
        role: graph.add_constant(f"{node.name}.{role}", arrays.beside(like, new.astype(like.dtype)))
        for role, new in folded.items()
    }
    return node.with_inputs(**names, scale=None, shift=None)
