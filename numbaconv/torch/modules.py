"""Mixins that go in front of PyTorch's modules, and replace nothing but their `forward`."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from numbaconv.torch.convolution import conv, conv_transpose
from numbaconv.torch.operators import in_forward_mode
from numbaconv.torch.pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool
from numbaconv.torch.tensors import DTYPES


def unsupported(tensor: Any) -> str | None:
    """What about this tensor the kernels cannot take, if anything."""
    if not isinstance(tensor, Tensor):
        return type(tensor).__name__
    if tensor.dtype not in DTYPES:
        return str(tensor.dtype)
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        return f"the device {tensor.device.type}"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "sparse, nested or oneDNN tensors"
    return None


class Accelerated(nn.Module):
    _rank: int

    def _serves(self, x: Any) -> bool:
        """If not, the caller gets a warning, and PyTorch's own result."""
        reason = unsupported(x)
        if torch._C._are_functorch_transforms_active() or in_forward_mode():
            reason = "torch.func or forward-mode derivatives"
        if reason is not None:
            message = f"numbaconv cannot take {reason}: {type(self).__name__} runs on PyTorch"
            warnings.warn(message, stacklevel=2)
        return reason is None

    def _run(self, operator: Callable[..., Any], x: Tensor, *arguments: Any) -> Any:
        if x.dim() == self._rank + 2:
            return operator(x, *arguments)
        if x.dim() != self._rank + 1:
            raise ValueError(
                f"{type(self).__name__} takes {self._rank + 2} axes, or {self._rank + 1} with no "
                f"batch, got shape {tuple(x.shape)}"
            )
        results = operator(x.unsqueeze(0), *arguments)
        if isinstance(results, Tensor):
            return results.squeeze(0)
        return tuple(each.squeeze(0) for each in results)

    def _each_axis(self, value: Any) -> list:
        values = list(value) if isinstance(value, (tuple, list)) else [value]
        return values * self._rank if len(values) == 1 else values

    def _get_name(self) -> str:
        return f"numbaconv.{type(self).__name__}"


class Conv(Accelerated):
    def forward(self, input: Tensor) -> Tensor:
        if not self._serves(input):
            return super().forward(input)
        x, weight, bias = map(_autocast, (input, self.weight, self.bias))
        stride, dilation = map(self._each_axis, (self.stride, self.dilation))
        options = stride, self._padding(weight, dilation), dilation, self.groups, self.padding_mode
        return self._run(conv, x, weight, bias, *options)

    def _padding(self, weight: Tensor, dilations: list[int]) -> list[int]:
        if self.padding_mode != "zeros":  # PyTorch then reads this, and not `padding`
            last_first = self._reversed_padding_repeated_twice
            return [last_first[-2 * axis - side] for axis in range(self._rank) for side in (2, 1)]
        if not isinstance(self.padding, str):
            return self._each_axis(self.padding)
        if self.padding == "valid":
            return [0]
        taps = zip(weight.shape[2:], dilations, strict=True)
        totals = [(size - 1) * dilation for size, dilation in taps]
        return [side for total in totals for side in (total // 2, total - total // 2)]


class ConvTranspose(Accelerated):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if not self._serves(input):
            return super().forward(input, output_size)
        stride, padding, dilation = map(self._each_axis, (self.stride, self.padding, self.dilation))
        extra = self._output_padding(
            input, output_size, stride, padding, self.kernel_size, self._rank, dilation
        )
        x, weight, bias = map(_autocast, (input, self.weight, self.bias))
        options = stride, padding, self._each_axis(extra), self.groups, dilation, self.padding_mode
        return self._run(conv_transpose, x, weight, bias, *options)


class Pool(Accelerated):
    def forward(self, input: Tensor) -> Any:
        if not self._serves(input):
            return super().forward(input)
        # Of all the pools, PyTorch autocasts only the CPU's 3-D ones, and those to float32.
        widens = self._rank == 3 and input.is_cpu and _is_autocast(input)
        results = self._pool(input.float() if widens else input)
        return results if isinstance(results, Tensor) or self.return_indices else results[0]

    def _window(self) -> list[list[int]]:
        given = self.kernel_size, self.stride or self.kernel_size, self.padding
        return [self._each_axis(each) for each in given]

    def _output_size(self, x: Tensor) -> list[int]:
        sizes = self._each_axis(self.output_size)
        return [
            x.shape[axis - self._rank] if size is None else size for axis, size in enumerate(sizes)
        ]


class MaxPool(Pool):
    def _pool(self, x: Tensor) -> tuple[Tensor, Tensor]:
        options = *self._window(), self._each_axis(self.dilation), self.ceil_mode
        return self._run(max_pool, x, *options, self.return_indices)


class AvgPool(Pool):
    def _pool(self, x: Tensor) -> Tensor:
        divisor = self.divisor_override if self._rank > 1 else None
        options = *self._window(), self.ceil_mode, self.count_include_pad, divisor
        return self._run(avg_pool, x, *options)


class AdaptiveMaxPool(Pool):
    def _pool(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._run(adaptive_max_pool, x, self._output_size(x), self.return_indices)


class AdaptiveAvgPool(Pool):
    def _pool(self, x: Tensor) -> Tensor:
        return self._run(adaptive_avg_pool, x, self._output_size(x))


def _is_autocast(tensor: Tensor) -> bool:
    if tensor.is_meta or tensor.dtype == torch.float64 or not tensor.is_floating_point():
        return False
    return torch.is_autocast_enabled(tensor.device.type)


def _autocast(tensor: Tensor | None) -> Any:
    if tensor is None or not _is_autocast(tensor):
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))
