"""Group norm in PyTorch's own operators, arranged so that Inductor puts channels in the lanes.

Inductor's own form sums each group in one loop, which has few lanes when channels come last.
ATen's channels-last kernel is fast, but loses the variance of data whose mean is large.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _by_group(by_channel: Tensor, groups: int) -> Tensor:
    return by_channel.reshape(by_channel.shape[0], groups, -1)


def _beside(x: Tensor, by_group: Tensor) -> Tensor:
    """A value for each channel of each image, from `(batch, groups, 1 or channels in each)`."""
    (batch, channels), groups = x.shape[:2], by_group.shape[1]
    spread = by_group.expand(batch, groups, channels // groups).reshape(batch, channels)
    # This makes Inductor store it, where it would divide to find each element's group.
    stored = spread.contiguous().as_strided(spread.shape, (channels, 1))
    return stored.reshape(batch, channels, *[1] * (x.dim() - 2))


def _channel_sums(x: Tensor, groups: int) -> Tensor:
    """Line by line, which keeps both the sums and their strides through memory short."""
    return _by_group(x.sum(-1).reshape(*x.shape[:2], -1).sum(2), groups)


def _forward(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> tuple:
    *_, groups, eps = rest
    line_means = x.mean(-1, keepdim=True)
    line_variances = _by_group((x - line_means).square().mean(-1), groups)
    means = _by_group(line_means, groups)
    mean = means.mean(2, keepdim=True)
    inverse = ((line_variances + (means - mean).square()).mean(2, keepdim=True) + eps).rsqrt()
    scale = inverse if weight is None else inverse * weight.reshape(groups, -1)
    y = (x - _beside(x, mean)) * _beside(x, scale)
    y = y if bias is None else y + bias.reshape(-1, *[1] * (x.dim() - 2))
    return y, mean[..., 0], inverse[..., 0]


def _backward(
    dy: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Tensor | None, *rest: Any
) -> tuple:
    _, channels, pixels, groups, needs = rest
    centred, inverse = x - _beside(x, mean[..., None]), inverse[..., None]
    total, product = _channel_sums(dy, groups), _channel_sums(dy * centred, groups)
    scale = inverse if weight is None else inverse * weight.reshape(groups, -1)
    shift, slope = ((each * scale).mean(2, keepdim=True) / pixels for each in (total, product))
    dx = dy * _beside(x, scale) - centred * _beside(x, slope * inverse.square()) - _beside(x, shift)
    gradients = dx, (product * inverse).sum(0).reshape(channels), total.sum(0).reshape(channels)
    return tuple(each if needed else None for each, needed in zip(gradients, needs, strict=True))


def with_group_norm(table: dict[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """These decompositions, with group norm's replaced for the CPU's images."""

    def choose(ours: Callable[..., tuple], theirs: Callable[..., Any]) -> Callable[..., Sequence]:
        def decompose(first: Tensor, *rest: Any) -> Sequence:
            is_image = first.is_cpu and first.dim() > 2 and 0 not in first.shape
            return (ours if is_image and first.itemsize >= 4 else theirs)(first, *rest)

        return decompose

    forward, backward = aten.native_group_norm.default, aten.native_group_norm_backward.default
    return table | {
        forward: choose(_forward, table[forward]),
        backward: choose(_backward, table[backward]),
    }
