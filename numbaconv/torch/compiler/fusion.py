"""For inference: join each convolution to what follows it, and neighbouring steps into segments.

step      convolution [-> batch norm] [-> + residual] [-> activation], or a pool
segment   steps whose results no other operator needs until the last is done
"""

from collections.abc import Iterator
from math import prod
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from numbaconv.core.nested import map_nested, members_of
from numbaconv.cpu.pooling.vector import LARGEST_WINDOW
from numbaconv.torch.compiler.replacement import add_call
from numbaconv.torch.compiler.segments import SEGMENT, Step, encode
from numbaconv.torch.operators import OPERATORS
from numbaconv.torch.tensors import DTYPES, unsupported
from numbaconv.torch.translation import value_of

aten = torch.ops.aten
BATCH_NORM = aten._native_batch_norm_legit_no_training.default
CASTS = aten._to_copy.default, torch.ops.prims.convert_element_type.default
# By an operator and its other arguments: the name of a formula.
ACTIVATIONS = {
    (aten.relu.default,): "relu",
    (aten.hardtanh.default, 0, 6): "relu6",
    (aten.hardswish.default,): "hardswish",
    (aten.silu.default,): "silu",
    (aten.gelu.default,): "gelu",
    (aten.gelu.default, "none"): "gelu",
    (aten.gelu.default, "tanh"): "tanh_gelu",
}
FUSIBLE = {BATCH_NORM, *(operator for operator, *_ in ACTIVATIONS)}


def make_segments(graph: Graph) -> None:
    steps: dict[Node, Step] = {}  # by their last nodes; they name nodes in place of numbers
    inside: set[Node] = set()
    for node in graph.nodes:
        chain = [node]
        if step := _convolution(chain, inside) or _pool(chain) or _global_average(chain):
            steps[chain[-1]] = step
            inside.update(chain)

    results: dict[Node, Node] = {}  # of the segments so far, by the nodes that they replace
    for segment, end in [*_runs_of_steps(graph, steps, inside)]:
        others = [step for last, step in steps.items() if last not in segment]
        read_later = set(members_of(Node, others))
        outputs = [last for last in segment if last in read_later or last.users.keys() - inside]
        own = {last: steps[last]._replace(is_output=last in outputs) for last in segment}
        call = _add_segment(own, results, end)
        for number, last in enumerate(outputs):
            results[last] = add_call(end, getitem, call, number)
            results[last].meta["val"] = value_of(last)  # as traced, for `layout.py`
            last.replace_all_uses_with(results[last], lambda user: user not in inside)
    graph.eliminate_dead_code()


def _runs_of_steps(
    graph: Graph, steps: dict[Node, Step], inside: set[Node]
) -> Iterator[tuple[list[Node], Node]]:
    """Each segment, and the first other node that needs one of its results or has side effects."""
    segment: list[Node] = []
    for node in graph.nodes:
        if node in steps:
            segment.append(node)
        elif segment and node not in inside and _must_follow(node, segment):
            yield segment, node
            segment = []


def _must_follow(node: Node, segment: list[Node]) -> bool:
    return node.is_impure() or any(each in segment for each in node.all_input_nodes)


def _add_segment(steps: dict[Node, Step], results: dict[Node, Node], end: Node) -> Node:
    images = members_of(Node, [(step.x, step.addend) for step in steps.values()])
    inputs = [each for each in dict.fromkeys(images) if each not in steps]
    weights = [*dict.fromkeys(members_of(Node, [step.weights for step in steps.values()]))]
    numbers = {node: number for number, node in enumerate([*inputs, *steps])}
    numbered = [
        step._replace(
            x=numbers[step.x],
            addend=numbers.get(step.addend),
            weights=map_nested(Node, weights.index, step.weights),
        )
        for step in steps.values()
    ]
    return add_call(end, SEGMENT, encode(numbered), [results.get(x, x) for x in inputs], weights)


def _convolution(chain: list[Node], taken: set[Node]) -> Step | None:
    """Extends `chain` by the nodes that the kernel can do as well."""
    (node,) = chain
    if not _is_forward(node, tensors=3):
        return None
    x, *stored = node.args[:3]
    weights = [*map(_before_cast, stored)]
    if not all(map(_is_stored, weights)):
        return None
    dtype = DTYPES[value_of(x).dtype].name
    step = Step(OPERATORS[node.target].name, node.args[3:], x, tuple(weights), dtype)

    user = _only_user(node)
    is_norm = user and user.target is BATCH_NORM and all(map(_is_stored, user.args[1:5]))
    if user and is_norm and (result := _only_user(user)) and result.args[1:] == (0,):
        step = step._replace(weights=(*weights, *user.args[1:5]), eps=user.args[6])
        chain += user, result

    user = _only_user(chain[-1])
    if user and user.target is aten.add.Tensor and not user.kwargs and user not in taken:
        others = [each for each in user.args if each is not chain[-1]]
        if len(others) == 1 and _are_alike(others[0], chain[-1]):
            step = step._replace(addend=others[0])
            chain.append(user)

    user = _only_user(chain[-1])
    if user and user.target in FUSIBLE - {BATCH_NORM}:
        name = ACTIVATIONS.get((user.target, *user.args[1:], *user.kwargs.values()))
        if name and (name != "gelu" or value_of(user).dtype != torch.float64):
            step = step._replace(activation=name)
            chain.append(user)
    return step


def _pool(chain: list[Node]) -> Step | None:
    (node,) = chain
    if not _is_forward(node, tensors=1):
        return None
    operator = OPERATORS[node.target]
    if not operator.has_one_result:
        if node.args[-2] or not (result := _only_user(node)):  # its indices are read
            return None
        chain.append(result)
    return Step(operator.name, node.args[1:], node.args[0])


def _global_average(chain: list[Node]) -> Step | None:
    """PyTorch has made this pool into a mean, and may then rewrite the strides of its result."""
    (node,) = chain
    if node.target is not aten.mean.dim or node.kwargs or node.args[2:] != (True,):
        return None
    x, axes = value_of(node.args[0]), node.args[1] or ()
    is_image = x.dim() in (4, 5) and x.is_cpu and not unsupported(x) and 0 not in x.shape
    if not is_image or sorted(axis % x.dim() for axis in axes) != [*range(2, x.dim())]:
        return None
    if not statically_known_true(prod(x.shape[2:]) <= LARGEST_WINDOW):  # no vectors for the kernel
        return None
    user = _only_user(node)
    if user and user.target is aten.as_strided.default and _is_same_view(user, node):
        chain.append(user)
    return Step("adaptive_avg_pool", ((1,), True), node.args[0])


def _is_forward(node: Node, tensors: int) -> bool:
    """Whether it is such an operator of numbaconv's, on the CPU and with constant options."""
    operator = OPERATORS.get(node.target)
    if not operator or operator.images != 1 or operator.tensor_count != tensors:
        return False
    return value_of(node.args[0]).is_cpu and not any(members_of(Node, node.args[tensors:]))


def _only_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def _before_cast(node: Node | None) -> Node | None:
    """Autocast's cast of a weight is then done only once, too."""
    is_cast = node and node.target in CASTS and value_of(node.args[0]).is_cpu
    return node.args[0] if node and is_cast and not unsupported(value_of(node.args[0])) else node


def _is_stored(node: Node | None) -> bool:
    return node is None or node.op in ("placeholder", "get_attr")


def _are_alike(one: Any, other: Node) -> bool:
    x, y = isinstance(one, Node) and value_of(one), value_of(other)
    if not isinstance(x, torch.Tensor) or (x.dtype, x.dim()) != (y.dtype, y.dim()):
        return False
    return statically_known_true(sym_eq(x.shape, y.shape))


def _is_same_view(view: Node, base: Node) -> bool:
    """For a base with one pixel."""
    steps = (value_of(each).stride()[:2] for each in (view, base))
    is_unmoved = view.args[3:] in ((), (0,), (None,)) and statically_known_true(sym_eq(*steps))
    return is_unmoved and _are_alike(view, base)
