"""Move work into convolutions, which do it while their data is in the cache or in registers.

The passes come in the order of an epilogue: a norm, a sum, and then an activation.
"""

from math import isclose

from numbaconv.graph.nodes import Graph, Node
from numbaconv.graph.operators.elementwise import FUSIBLE
from numbaconv.graph.operators.windows import CONVOLUTIONS
from numbaconv.graph.passes.rewriting import Rewrite, rule

BOTH_WAYS = ("x", "y"), ("y", "x")
GATES = "sigmoid", "hardsigmoid"


@rule
def name_activations(node: Node, rewrite: Rewrite) -> Node | None:
    """Find ReLU6, SiLU and Hardswish where a file spells them out."""
    if node.operator == "clip" and [*node.options["settings"]] == [0, 6]:
        return Node(node.name, "relu6", node.inputs)
    for own, other in BOTH_WAYS if node.operator == "multiply" else ():
        gate = rewrite.source(node, other, GATES)
        if gate and gate.inputs["x"] == node.inputs[own]:
            if gate.operator == "sigmoid":
                return Node(node.name, "silu", gate.inputs)
            slope, offset = gate.options["settings"]
            if isclose(slope, 1 / 6, rel_tol=1e-7) and offset == 0.5:
                return Node(node.name, "hardswish", gate.inputs)
    return None


@rule
def norm_into_epilogue(node: Node, rewrite: Rewrite) -> Node | None:
    conv = rewrite.source(node, "x", CONVOLUTIONS) if node.operator == "normalise" else None
    if not conv or "scale" in conv.inputs or not _suits(node, conv, rewrite.graph):
        return None
    filters, scale = count_filters(conv, rewrite.graph), node.inputs["scale"]
    known = rewrite.graph.constants.get(scale)
    if filters and known is not None and len(known) != filters:
        return None  # the norm will say what is wrong
    coefficients = {role: name for role, name in node.inputs.items() if role != "x"}
    shift = rewrite.graph.add("norm_shift", coefficients)
    return _for_batches(conv, node, rewrite.graph).with_inputs(scale=scale, shift=shift)


@rule
def sum_into_epilogue(node: Node, rewrite: Rewrite) -> Node | None:
    for own, other in BOTH_WAYS if node.operator == "add" else ():
        conv = rewrite.source(node, own, CONVOLUTIONS)
        if conv and "addend" not in conv.inputs:
            return conv.with_inputs(addend=node.inputs[other]).with_options(**node.options)
    return None


@rule
def activation_into_producer(node: Node, rewrite: Rewrite) -> Node | None:
    takers = [*CONVOLUTIONS, "linear"] + ["normalise"] * (node.operator == "relu")
    producer = rewrite.source(node, "x", takers) if node.operator in FUSIBLE else None
    if producer and "activation" not in producer.options:
        return producer.with_options(activation=node.operator)
    return None


@rule
def norm_into_prologue(node: Node, rewrite: Rewrite) -> Node | None:
    """As in DenseNet, where a norm and a ReLU come before each convolution."""
    norm = rewrite.source(node, "x", ["normalise"]) if node.operator == "conv" else None
    if not norm or not _suits(norm, node, rewrite.graph):
        return None
    inputs = {role if role == "x" else f"x_{role}": name for role, name in norm.inputs.items()}
    conv = _for_batches(node, norm, rewrite.graph).with_inputs(**inputs)
    return conv.with_options(x_activation="relu") if "activation" in norm.options else conv


@rule
def gate_into_prologue(node: Node, rewrite: Rewrite) -> Node | None:
    """As in squeeze-and-excitation, where a sigmoid scales each channel of each image."""
    product = rewrite.source(node, "x", ["multiply"]) if node.operator == "conv" else None
    if not product or "x_scale" in node.inputs:
        return None
    for own, other in BOTH_WAYS:
        if rewrite.source(product, other, GATES):
            return node.with_inputs(x=product.inputs[own], x_gate=product.inputs[other])
    return None


def count_filters(conv: Node, graph: Graph) -> int | None:
    """The channels of a convolution's result, if its weight is a constant."""
    weight = graph.constants.get(conv.inputs["weight"])
    if weight is None:
        return None
    return (
        len(weight) if conv.operator == "conv" else weight.shape[1] * conv.options.get("groups", 1)
    )


def _suits(norm: Node, conv: Node, graph: Graph) -> bool:
    """A layer's batch norm takes only some numbers of axes. Its convolution's weight is known."""
    ndims = norm.options.get("ndims")
    return ndims is None or graph.constants[conv.inputs["weight"]].ndim in ndims


def _for_batches(conv: Node, norm: Node, graph: Graph) -> Node:
    """A convolution may lack its batch axis, where the norm that it takes in would refuse that."""
    if "ndims" not in norm.options:
        return conv
    unbatched = graph.constants[conv.inputs["weight"]].ndim - 1
    return conv.with_options(needs_batch=unbatched not in norm.options["ndims"])
