"""For inference: join each convolution to what follows it, and neighbouring steps into segments.

step      convolution [-> batch norm] [-> + residual] [-> activation], or a pool
segment   steps whose results no other operator needs until the last is done
"""

from collections.abc import Iterator
from functools import partial
from math import prod
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from numbaconv.core.nested import map_nested, members_of
from numbaconv.cpu.pooling.vector import LARGEST_WINDOW
from numbaconv.torch.compiler.replacement import add_call
from numbaconv.torch.compiler.segments import SEGMENT, Segment, Step
from numbaconv.torch.operators import OPERATORS
from numbaconv.torch.tensors import unsupported
from numbaconv.torch.translation import value_of

aten = torch.ops.aten
BATCH_NORM = aten._native_batch_norm_legit_no_training.default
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
    steps: dict[Node, Step] = {}  # by their results
    inside: set[Node] = set()
    for node in graph.nodes:
        chain = [node]
        if step := _convolution(chain, inside) or _pool(chain) or _global_average(chain):
            steps[chain[-1]] = step._replace(result=chain[-1])
            inside.update(chain)

    results: dict[Node, Node] = {}  # of the segments so far, by the nodes that they replace
    for segment, end in [*_runs_of_steps(graph, steps, inside)]:
        others = [step for last, step in steps.items() if last not in segment]
        read_later = {node for step in others for node in step.operands}
        outputs = [last for last in segment if last in read_later or last.users.keys() - inside]
        call = _add_segment([steps[last] for last in segment], outputs, results, end)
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


def _add_segment(
    steps: list[Step], outputs: list[Node], results: dict[Node, Node], end: Node
) -> Node:
    made = {step.result for step in steps}
    operands = dict.fromkeys(node for step in steps for node in step.operands)
    inputs = [node for node in operands if node not in made]
    segment = Segment(*map_nested(Node, lambda node: node.name, (inputs, steps, outputs)))
    return add_call(end, SEGMENT, segment.encode(), [results.get(x, x) for x in inputs])


def _convolution(chain: list[Node], taken: set[Node]) -> Step | None:
    """Extends `chain` by the nodes that the kernel can do as well."""
    (node,) = chain
    if not _is_forward(node, tensors=3):
        return None
    x, *weights = (each for each in node.args[:3] if each is not None)
    step = Step(OPERATORS[node.target].name, node.args[3:], x, weights)

    user = _only_user(node)
    result = user and _is_fusible_norm(user, node) and _only_user(user)
    if user and result and result.args[1] == 0:
        step = step._replace(norm=_scale_and_shift(user))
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


def _is_fusible_norm(node: Node, convolution: Node) -> bool:
    """In 16 bits, a result is rounded before its norm, and a folded weight could overflow."""
    is_norm = node.target is BATCH_NORM and node.args[0] is convolution
    return is_norm and value_of(convolution).itemsize >= 4


def _scale_and_shift(norm: Node) -> tuple[Node, Node]:
    """As nodes of the graph: Inductor computes them on each call or, if it freezes, once."""
    _, weight, bias, mean, variance, _, eps = norm.args
    call = partial(add_call, norm)
    scale = call(aten.rsqrt.default, call(aten.add.Tensor, variance, eps))
    if weight is not None:
        scale = call(aten.mul.Tensor, scale, weight)
    shift = call(aten.neg.default, call(aten.mul.Tensor, mean, scale))
    if bias is not None:
        shift = call(aten.add.Tensor, shift, bias)
    return scale, shift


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
