"""ATen's operators as the inference graph's. Passes then fuse them, as for any other front end."""

from collections.abc import Callable
from functools import partial
from math import prod
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from numbaconv.core.nested import members_of
from numbaconv.cpu.pooling.vector import LARGEST_WINDOW
from numbaconv.graph import Graph
from numbaconv.graph.nodes import Name, numbered
from numbaconv.graph.operators.elementwise import add_batch_norm
from numbaconv.torch.operators import OPERATORS, for_kernel
from numbaconv.torch.tensors import unsupported
from numbaconv.torch.translation import value_of

aten = torch.ops.aten
BATCH_NORM = aten._native_batch_norm_legit_no_training.default
Names = Callable[[Node | None], Any]  # gives a node's name in the graph
# It adds a node to a graph, and names its result. `None` if it cannot, with nothing added.
Rule = Callable[[Node, Graph, Names], Name | None]


def rule_for(node: Node, is_in_segment: Callable[[Node], bool]) -> Rule | None:
    """A convolution or a pool starts a segment. The rest only join one: Inductor does them too."""
    if node.target is getitem:
        return _alias if is_in_segment(node.args[0]) else None
    has_pair = isinstance(value_of(node), tuple | list)
    if has_pair and any(user.args[1:] != (0,) for user in node.users):
        return None
    tensors = [*map(value_of, node.all_input_nodes)]
    result = value_of(node)[0] if has_pair and value_of(node) else value_of(node)
    if not all(map(_is_plain, [result, *tensors])) or result.dim() not in (2, 3, 4, 5):
        return None
    if node.target in OPERATORS and result.dim() > 2:
        return _window
    if node.target is aten.mean.dim and result.dim() > 2:
        return _global_average
    return JOINERS.get(node.target) if any(map(is_in_segment, node.all_input_nodes)) else None


def _is_plain(value: Any) -> bool:
    is_float = isinstance(value, Tensor) and not unsupported(value) and value.is_cpu
    return is_float and value.dim() > 0 and 0 not in value.shape


def _window(node: Node, graph: Graph, name_of: Names) -> Name | None:
    operator = OPERATORS[node.target]
    tensors, others = node.args[: operator.tensor_count], node.args[operator.tensor_count :]
    if operator.images != 1 or any(members_of(Node, others)):
        return None
    named = dict(zip(operator.option_names, others, strict=True))
    options = for_kernel(named, value_of(tensors[0]).dim() - 2)
    inputs = dict(zip(("x", "weight", "bias"), map(name_of, tensors), strict=False))
    return graph.add(operator.name, inputs, **options)


def _global_average(node: Node, graph: Graph, name_of: Names) -> Name | None:
    """PyTorch has made this pool into a mean."""
    x, axes = value_of(node.args[0]), node.args[1] or ()
    is_spatial = sorted(axis % x.dim() for axis in axes) == [*range(2, x.dim())]
    if node.kwargs or node.args[2:] != (True,) or x.dim() == 3 or not is_spatial:
        return None
    if not statically_known_true(prod(x.shape[2:]) <= LARGEST_WINDOW):  # no vectors for the kernel
        return None
    return graph.add("adaptive_avg_pool", {"x": name_of(node.args[0])}, output_size=[1])


def _alias(node: Node, graph: Graph, name_of: Names) -> Name:
    return name_of(node.args[0])


def _same_view(node: Node, graph: Graph, name_of: Names) -> Name | None:
    """PyTorch may rewrite the strides of a global average, which has one pixel."""
    view, base = value_of(node), value_of(node.args[0])
    is_unmoved = node.args[3:] in ((), (0,), (None,)) and not node.kwargs
    if not is_unmoved or node.args[0].target is not aten.mean.dim or view.dim() != base.dim():
        return None
    layouts = ((*each.shape, *each.stride()[:2]) for each in (view, base))
    return name_of(node.args[0]) if statically_known_true(sym_eq(*layouts)) else None


def _flatten(node: Node, graph: Graph, name_of: Names) -> Name | None:
    """Only before a linear layer or dropout. Others might tell that it is no longer a view."""
    x, y = value_of(node.args[0]), value_of(node)
    if y.dim() != 2 or not statically_known_true(x.shape[0] == y.shape[0]):
        return None
    if any(user.target not in (aten.addmm.default, aten.clone.default) for user in node.users):
        return None
    return graph.add("flatten", {"x": name_of(node.args[0])}, start_dim=1, end_dim=-1)


def _linear(node: Node, graph: Graph, name_of: Names) -> Name | None:
    """PyTorch has made it `addmm(bias, x, weight.T)`."""
    bias, x, transposed = node.args
    is_swap = transposed.target is aten.permute.default and transposed.args[1] == [1, 0]
    if node.kwargs or not (is_swap or transposed.target is aten.t.default):
        return None
    if not statically_known_true(sym_eq(value_of(bias).shape, value_of(node).shape[1:])):
        return None
    inputs = {"x": x, "weight": transposed.args[0], "bias": bias}
    return graph.add("linear", {role: name_of(each) for role, each in inputs.items()})


def _batch_norm(node: Node, graph: Graph, name_of: Names) -> Name:
    x, *stored = map(name_of, node.args[:5])
    return add_batch_norm(graph, x, stored, eps=node.args[6])


def _activation(operator: str, *defaults: float) -> Rule:
    def add(node: Node, graph: Graph, name_of: Names) -> Name | None:
        x, *settings = node.args
        if node.kwargs or not all(isinstance(each, int | float) for each in settings):
            return None
        settings += defaults[len(settings) :]
        return graph.add(operator, {"x": name_of(x)}, settings=settings)

    return add


def _gelu(node: Node, graph: Graph, name_of: Names) -> Name:
    is_exact = "tanh" not in (*node.args[1:], *node.kwargs.values())
    return graph.add("gelu" if is_exact else "tanh_gelu", {"x": name_of(node.args[0])})


def _arithmetic(operator: str, node: Node, graph: Graph, name_of: Names) -> Name | None:
    if node.kwargs or not _have_dtype_of(node, node.args):
        return None
    return graph.add(operator, dict(zip("xy", map(name_of, node.args), strict=True)))


def _concat(node: Node, graph: Graph, name_of: Names) -> Name | None:
    parts, axis = node.args[0], node.args[1] if len(node.args) > 1 else 0
    if node.kwargs or not _have_dtype_of(node, parts):
        return None
    return graph.add("concat", numbered([*map(name_of, parts)]), axis=axis % value_of(node).dim())


def _have_dtype_of(node: Node, operands: Any) -> bool:
    dtype = value_of(node).dtype
    return all(isinstance(each, Node) and value_of(each).dtype == dtype for each in operands)


# Inductor would take these apart, so they are kept whole until the segments have been made.
COMPOSITES: dict[Any, Rule] = {
    BATCH_NORM: _batch_norm,
    aten.relu.default: _activation("relu"),
    aten.hardtanh.default: _activation("clip", -1, 1),
    aten.leaky_relu.default: _activation("leaky_relu", 0.01),
    aten.hardsigmoid.default: _activation("hardsigmoid", 1 / 6, 0.5),
    aten.hardswish.default: _activation("hardswish"),
    aten.silu.default: _activation("silu"),
    aten.gelu.default: _gelu,
}
JOINERS: dict[Any, Rule] = COMPOSITES | {
    aten.sigmoid.default: _activation("sigmoid"),
    aten.tanh.default: _activation("tanh"),
    aten.add.Tensor: partial(_arithmetic, "add"),
    aten.mul.Tensor: partial(_arithmetic, "multiply"),
    aten.cat.default: _concat,
    aten.clone.default: _alias,
    aten.as_strided.default: _same_view,
    aten.view.default: _flatten,
    aten._unsafe_view.default: _flatten,
    aten.addmm.default: _linear,
}
