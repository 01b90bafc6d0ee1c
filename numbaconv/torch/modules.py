"""Mixins that go in front of PyTorch's modules, and replace nothing but their `forward`.

Their helpers are functions, since a method's name could clash with one in a user's subclass.
"""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from numbaconv.torch.convolution import conv, conv_transpose
from numbaconv.torch.operators import Operator, Results, in_forward_mode
from numbaconv.torch.pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool
from numbaconv.torch.tensors import DTYPES


class Accelerated(nn.Module):
    numbaconv_rank: int

    def _get_name(self) -> str:
        return f"numbaconv.{type(self).__name__}"


class ConvMixin(Accelerated):
    def forward(self, input: Tensor) -> Tensor:
        if not _serves(self, input):
            return super().forward(input)
        x, weight, bias = map(_autocast, (input, self.weight, self.bias))
        stride, dilation = _each_axis(self, self.stride, self.dilation)
        options = stride, _padding(self, weight, dilation), dilation, self.groups, self.padding_mode
        return _run(self, conv, x, weight, bias, *options)


class ConvTransposeMixin(Accelerated):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if not _serves(self, input):
            return super().forward(input, output_size)
        x, weight, bias = map(_autocast, (input, self.weight, self.bias))
        stride, padding, dilation = _each_axis(self, self.stride, self.padding, self.dilation)
        extra = self._output_padding(
            x, output_size, stride, padding, self.kernel_size, self.numbaconv_rank, dilation
        )
        options = stride, padding, list(extra), self.groups, dilation, self.padding_mode
        return _run(self, conv_transpose, x, weight, bias, *options)


class MaxPoolMixin(Accelerated):
    def forward(self, input: Tensor) -> Results:
        if not _serves(self, input):
            return super().forward(input)
        options = *_window(self), *_each_axis(self, self.dilation), self.ceil_mode
        results = _pool(self, max_pool, input, *options, self.return_indices)
        return results if self.return_indices else results[0]


class AvgPoolMixin(Accelerated):
    def forward(self, input: Tensor) -> Tensor:
        if not _serves(self, input):
            return super().forward(input)
        divisor = self.divisor_override if self.numbaconv_rank > 1 else None
        options = *_window(self), self.ceil_mode, self.count_include_pad, divisor
        return _pool(self, avg_pool, input, *options)


class AdaptiveMaxPoolMixin(Accelerated):
    def forward(self, input: Tensor) -> Results:
        if not _serves(self, input):
            return super().forward(input)
        options = _output_size(self, input), self.return_indices
        results = _pool(self, adaptive_max_pool, input, *options)
        return results if self.return_indices else results[0]


class AdaptiveAvgPoolMixin(Accelerated):
    def forward(self, input: Tensor) -> Tensor:
        if not _serves(self, input):
            return super().forward(input)
        return _pool(self, adaptive_avg_pool, input, _output_size(self, input))


def unsupported(tensor: Any) -> str | None:
    """What about this tensor the kernels cannot take, if anything."""
    if not isinstance(tensor, Tensor):
        return f"a {type(tensor).__name__}"
    if tensor.dtype not in DTYPES:
        return str(tensor.dtype)
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        return f"the device {tensor.device.type}"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "sparse, nested or oneDNN tensors"
    return None


def _serves(module: Accelerated, x: Any) -> bool:
    """Whether the kernels take this call. If not, the caller is told that PyTorch does."""
    reason, name, rank = unsupported(x), type(module).__name__, module.numbaconv_rank
    if torch._C._are_functorch_transforms_active() or in_forward_mode():
        reason = "torch.func or forward-mode derivatives"
    if reason is not None:
        warnings.warn(f"numbaconv cannot take {reason}: {name} runs on PyTorch", stacklevel=2)
    elif x.dim() not in (rank + 1, rank + 2):
        raise ValueError(
            f"{name} takes {rank + 2} axes, or {rank + 1} with no batch, got shape {tuple(x.shape)}"
        )
    return reason is None


def _run(module: Accelerated, operator: Operator, x: Tensor, *arguments: Any) -> Results:
    if x.dim() == module.numbaconv_rank + 2:
        return operator(x, *arguments)
    results = operator(x.unsqueeze(0), *arguments)
    if isinstance(results, Tensor):
        return results.squeeze(0)
    return tuple(each.squeeze(0) for each in results)


def _pool(module: Accelerated, operator: Operator, x: Tensor, *options: Any) -> Results:
    """Of all the pools, PyTorch autocasts only the CPU's 3-D ones, and those to float32."""
    widens = module.numbaconv_rank == 3 and x.is_cpu and _is_autocast(x)
    return _run(module, operator, x.float() if widens else x, *options)


def _each_axis(module: Accelerated, *options: Any) -> list[list]:
    lists = [list(each) if isinstance(each, (tuple, list)) else [each] for each in options]
    return [each * module.numbaconv_rank if len(each) == 1 else each for each in lists]


def _padding(module: ConvMixin, weight: Tensor, dilations: list[int]) -> list[int]:
    if module.padding_mode != "zeros":  # PyTorch then reads this, and not `padding`
        last_axis_first = module._reversed_padding_repeated_twice
        starts = reversed(range(0, len(last_axis_first), 2))
        return [side for start in starts for side in last_axis_first[start : start + 2]]
    if module.padding != "same":
        return _each_axis(module, 0 if module.padding == "valid" else module.padding)[0]
    taps = zip(weight.shape[2:], dilations, strict=True)
    totals = [(size - 1) * dilation for size, dilation in taps]
    return [side for total in totals for side in (total // 2, total - total // 2)]


def _window(pool: Accelerated) -> list[list]:
    return _each_axis(pool, pool.kernel_size, pool.stride or pool.kernel_size, pool.padding)


def _output_size(pool: Accelerated, x: Tensor) -> list[int]:
    (sizes,) = _each_axis(pool, pool.output_size)
    return [x.shape[axis - len(sizes)] if size is None else size for axis, size in enumerate(sizes)]


def _is_autocast(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.dtype == torch.float64 or not tensor.is_floating_point():
        return False
    return torch.is_autocast_enabled(tensor.device.type)


def _autocast(tensor: Tensor | None) -> Tensor | None:
    if tensor is None or not _is_autocast(tensor):
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))
