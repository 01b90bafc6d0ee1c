"""Keep activations channels-last, in a graph that was traced in another order.

The kernels' results are channels-last, and most operators pass that order on. The graph's outputs,
and any operator that may depend on strides, get a copy in the order that was traced. Inductor fuses
nearly all such copies into their neighbours.
"""

from collections.abc import Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from numbaconv.torch import internals
from numbaconv.torch.compiler.replacement import add_call, evaluate
from numbaconv.torch.compiler.segments import SEGMENT, are_images, decode
from numbaconv.torch.operators import OPERATORS
from numbaconv.torch.tensors import axis_order
from numbaconv.torch.translation import value_of

aten, prims = torch.ops.aten, torch.ops.prims
VIEWS = {
    *(aten.alias, aten.detach, aten.expand, aten.permute, aten.select, aten.slice, aten.split),
    *(aten.split_with_sizes, aten.squeeze, aten.t, aten.transpose, aten.unsqueeze, aten.view),
}
MEMORY_FORMATS = {  # by their orders of axes
    **{tuple(range(ndim)): torch.contiguous_format for ndim in (3, 4, 5)},
    (0, 2, 3, 1): torch.channels_last,
    (0, 2, 3, 4, 1): torch.channels_last_3d,
}
# Beside the views and the pointwise operators, these give the same values for any strides.
TAKE_ANY_ORDER = {
    *(aten.amax, aten.amin, aten.mean, aten.sum, aten.var, aten.var_mean),
    *(aten._to_copy, prims.convert_element_type, aten.cat, aten.clone, aten.constant_pad_nd),
    *(aten.hardswish, aten.hardswish_backward, aten.hardsigmoid, aten.hardtanh_backward),
    *(aten._native_batch_norm_legit_functional, aten._native_batch_norm_legit_no_training),
    *(aten.native_batch_norm_backward, aten._unsafe_index),
    *(aten.upsample_nearest2d, aten.upsample_bilinear2d),
}


def keep_channels_last(graph: Graph) -> list[Node]:
    """Return PyTorch's nodes that now take their inputs in another order."""
    orders, followers = Orders(graph), []
    for node in [*graph.nodes]:
        if node.target is SEGMENT:
            text, given = node.args
            pairs = zip(given, are_images(decode(text), [*map(value_of, given)]), strict=True)
            inputs = [orders.channels_last(x, node) if is_image else x for x, is_image in pairs]
            node.update_arg(1, inputs)
            evaluate(node)
        elif operator := OPERATORS.get(node.target):
            for number in range(operator.images):
                node.update_arg(number, orders.channels_last(node.args[number], node))
            evaluate(node)
        elif node.target is getitem and node.args[0].target in (SEGMENT, *OPERATORS):
            evaluate(node)
        elif any(map(orders.has_changed, node.all_input_nodes)):
            if _follows(node):
                followers.append(node)
            else:
                orders.restore_inputs(node)
    return followers


def enforce_orders(followers: list[Node]) -> None:
    """An eager kernel may give other strides than were traced, which the next could misread."""
    for follower in (each for each in followers if not _is_view(each)):
        has_several = isinstance(value_of(follower), tuple | list)
        for node in [*follower.users] if has_several else [follower]:
            if isinstance(x := value_of(node), Tensor) and x.dim() > 2:
                with node.graph.inserting_after(node):
                    ordered = node.graph.call_function(
                        _in_order, (node, [*internals.axes_by_stride(x)])
                    )
                ordered.meta = dict(node.meta)
                node.replace_all_uses_with(ordered, lambda user: user.target is not _in_order)


def _in_order(x: Tensor, order: Sequence[int]) -> Tensor:
    if x.permute(order).is_contiguous():
        return x
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def _follows(node: Node) -> bool:
    """Let a node take its inputs' new strides, if it can."""
    kind = getattr(node.target, "overloadpacket", None)
    is_pointwise = kind and torch.Tag.pointwise in node.target.tags
    is_free = is_pointwise or kind in TAKE_ANY_ORDER or _is_view(node)
    if not is_free or node.is_impure():
        return False
    if kind is aten.clone:
        node.kwargs = {}
    try:
        evaluate(node)
    except (RuntimeError, ValueError):  # a view that these strides do not allow
        return False
    return True


def _is_view(node: Node) -> bool:
    if node.target is getitem:
        return True
    changes_dtype = node.target is aten.view.dtype
    return getattr(node.target, "overloadpacket", None) in VIEWS and not changes_dtype


class Orders:
    """Makes the copies, each at most once."""

    def __init__(self, graph: Graph) -> None:
        self._traced = {node: value_of(node) for node in graph.nodes}
        self._restored: dict[Node, Node] = {}
        self._channels_last: dict[Node, Node] = {}

    def has_changed(self, node: Node) -> bool:
        new = value_of(node)
        return not _have_same_strides(self._traced.get(node, new), new)

    def channels_last(self, node: Node, user: Node) -> Node:
        x = value_of(node)
        order = axis_order(x.dim(), channels_last=True)
        if _have_same_strides(x, torch.empty_permuted(x.shape, order, device=x.device)):
            return node
        if node not in self._channels_last:
            self._channels_last[node] = _copy(node, order, user)
        return self._channels_last[node]

    def restore_inputs(self, node: Node) -> None:
        node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda x: self._restore(x, node))

    def _restore(self, node: Node, user: Node) -> Node:
        """A view is taken again, of its restored base, so that it still shares that memory."""
        if not self.has_changed(node):
            return node
        if node not in self._restored:
            is_result = node.target is getitem and not _is_view(node.args[0])
            if _is_view(node) and not is_result:
                base, *rest = node.args
                restored = add_call(user, node.target, self._restore(base, user), *rest)
            else:
                restored = _copy(node, internals.axes_by_stride(self._traced[node]), user)
            self._restored[node] = restored
        return self._restored[node]


def _copy(node: Node, order: Sequence[int], user: Node) -> Node:
    """A dense copy with this order of axes in memory. Like an eager result, it is no view."""
    if memory_format := MEMORY_FORMATS.get(tuple(order)):
        return add_call(user, aten.clone.default, node, memory_format=memory_format)
    permuted = add_call(user, aten.permute.default, node, [*order])
    dense = add_call(user, aten.clone.default, permuted, memory_format=torch.contiguous_format)
    inverse = [order.index(axis) for axis in range(len(order))]
    ordered = add_call(user, aten.permute.default, dense, inverse)
    return add_call(user, aten.copy.default, ordered, node)


def _have_same_strides(one: Any, other: Any) -> bool:
    """Those of axes of length one do not count."""
    if isinstance(one, tuple | list):
        return all(map(_have_same_strides, one, other))
    if one is other or not (isinstance(one, Tensor) and isinstance(other, Tensor)):
        return True
    axes = zip(one.shape, one.stride(), other.stride(), strict=False)
    return all(
        statically_known_true(size == 1) or statically_known_true(step == other_step)
        for size, step, other_step in axes
    )
