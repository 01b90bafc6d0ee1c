"""The memory that one of PyTorch's operators takes on the CPU, beside its operands and results.

With real tensors, the allocator says. With fake ones it is estimated, for the operators that take
much: oneDNN copies each array into a blocked order of its own, unless it is channels-last, and
PyTorch's plain convolutions build the im2col matrix.
"""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch import Tensor

from numbaconv.torch import internals
from numbaconv.torch.choice import pytorchs_convolution
from numbaconv.torch.operators import Options
from numbaconv.torch.translation import translate

FEW_CHANNELS = 4  # oneDNN reads a first layer's input as it is
PARTIAL_SUMS = 256  # of the weight gradient of a wide, channels-last depthwise filter


def measured(run: Callable[[], Any]) -> tuple[Any, int]:
    """Its result, and its scratch."""
    with internals.bytes_in_use() as in_use:
        result = run()
    return result, max(in_use) - max(in_use[-1], 0)


def estimated(operator: Any, args: tuple, kwargs: dict, results: list[Tensor]) -> int:
    if not results[0].is_cpu:
        return 0
    if operator is torch.ops.aten.native_batch_norm_backward.default:
        return _size(args[0])
    kernel = translate(operator, args, kwargs)
    if kernel is None or not kernel.operator.name.startswith("conv"):
        return 0
    tensors, options = kernel.operator.split(kernel.arguments)
    is_backward = kernel.operator.images == 2
    y, x, weight = tensors if is_backward else (results[0], *tensors[:2])
    return _of_convolution(y, x, weight, options, is_backward)


def _of_convolution(
    y: Tensor, x: Tensor, weight: Tensor, options: Options, is_backward: bool
) -> int:
    backend, is_channels_last = pytorchs_convolution(x, weight, options)
    taps, is_strided = prod(weight.shape[2:]), max(options["stride"]) > 1
    if not backend.name.startswith("Mkldnn"):
        sliding = x if "output_padding" in options else y
        is_matrix = taps == 1 and x.shape[2:] == y.shape[2:]
        return 0 if is_matrix else _size(sliding) // sliding.shape[1] * weight.shape[1] * taps
    is_wide_depthwise = weight.shape[1] == 1 < options["groups"] and weight.shape[-1] > 3
    if is_channels_last and is_backward:
        return _size(weight) * (PARTIAL_SUMS if is_wide_depthwise else 2)
    if is_channels_last:
        return _size(weight)
    copies = _size(weight) + _size(x) * (x.shape[1] >= FEW_CHANNELS)
    if is_backward:  # each thread of a strided input gradient pads an image
        return copies + _size(y) + is_strided * torch.get_num_threads() * _size(y) // len(y)
    return max(copies, _size(y))  # the result is copied back only once the others have been freed


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize
