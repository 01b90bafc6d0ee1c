"""PyTorch's own convolutions and pools, as calls of numbaconv's operators.

Each rule takes the arguments of an ATen operator, which may be tensors or the nodes of a graph.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node

from numbaconv.torch.convolution import conv, conv_transpose
from numbaconv.torch.operators import Operator, hashable
from numbaconv.torch.pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool
from numbaconv.torch.tensors import unsupported

aten = torch.ops.aten
Operand: TypeAlias = Tensor | Node
Sizes = Sequence[int]


class Translation(NamedTuple):
    operator: Operator
    arguments: tuple  # all but the memory order


def value_of(operand: Operand) -> Any:
    return operand.meta.get("val") if isinstance(operand, Node) else operand


def translate(target: Any, args: Sequence, kwargs: dict[str, Any]) -> Translation | None:
    """`None` for any other operator, and for what the kernels cannot take."""
    if target not in RULES:
        return None
    rule, rank = RULES[target]
    operator, arguments = rule(*args, **kwargs)
    tensors = [value_of(each) for each in arguments[: operator.tensor_count] if each is not None]
    x = tensors[0]
    if any(unsupported(each) or each.dtype != x.dtype or 0 in each.shape[1:] for each in tensors):
        return None
    sizes = arguments[operator.tensor_count]
    is_adaptive = "output_size" in operator.option_names
    if is_adaptive and any(isinstance(size, torch.SymInt) or size == 0 for size in sizes):
        return None
    return Translation(operator, hashable(arguments)) if rank in (None, x.dim() - 2) else None


def _conv_options(
    stride: Sizes, padding: Sizes, dilation: Sizes, is_transposed: bool, extra: Sizes, groups: int
) -> tuple[Any, tuple]:
    if is_transposed:
        return conv_transpose, (stride, padding, extra, groups, dilation, "zeros")
    return conv, (stride, padding, dilation, groups, "zeros")


def _convolution(x: Operand, weight: Operand, bias: Operand | None, *rest: Any) -> Translation:
    operators, options = _conv_options(*rest)
    return Translation(operators.forward, (x, weight, bias, *options))


def _convolution_backward(dy: Operand, x: Operand, weight: Operand, *rest: Any) -> Translation:
    _, *geometry, needs = rest
    operators, options = _conv_options(*geometry)
    return Translation(operators.backward, (dy, x, weight, needs, *options))


def _max_pool(
    x: Operand,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Translation:
    window = kernel_size, stride or kernel_size, padding, dilation, ceil_mode
    return Translation(max_pool.forward, (x, *window, True))


def _max_pool_backward(dy: Operand, *forward_and_indices: Any) -> Translation:
    return Translation(max_pool.backward, (dy, *_max_pool(*forward_and_indices[:-1])[1][:-1]))


def _avg_pool(
    x: Operand,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Translation:
    window = kernel_size, stride or kernel_size, padding, ceil_mode
    return Translation(avg_pool.forward, (x, *window, count_include_pad, divisor_override))


def _avg_pool_backward(dy: Operand, *forward: Any) -> Translation:
    return Translation(avg_pool.backward, (dy, *_avg_pool(*forward).arguments))


def _adaptive_max_pool(x: Operand, output_size: Sizes) -> Translation:
    return Translation(adaptive_max_pool.forward, (x, output_size, True))


def _adaptive_max_pool_backward(dy: Operand, x: Operand, indices: Operand) -> Translation:
    return Translation(adaptive_max_pool.backward, (dy, x, [*value_of(dy).shape[2:]]))


def _adaptive_avg_pool(x: Operand, output_size: Sizes) -> Translation:
    return Translation(adaptive_avg_pool.forward, (x, output_size))


def _adaptive_avg_pool_backward(dy: Operand, x: Operand) -> Translation:
    return Translation(adaptive_avg_pool.backward, (dy, x, [*value_of(dy).shape[2:]]))


Rule = Callable[..., Translation]
POOLS: dict[str, Rule] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _adaptive_max_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
}
# Each with its rank, if that is fixed. PyTorch makes its 1-D pools from the 2-D ones.
RULES: dict[Any, tuple[Rule, int | None]] = {
    aten.convolution.default: (_convolution, None),
    aten._convolution.default: (lambda *args: _convolution(*args[:9]), None),  # in TorchScript
    aten.convolution_backward.default: (_convolution_backward, None),
    **{
        getattr(aten, name.format(rank)).default: (rule, rank)
        for name, rule in POOLS.items()
        for rank in (2, 3)
    },
}
