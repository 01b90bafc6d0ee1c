"""The pooling operators, their `_backward`, and the derivatives of both."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from numbaconv.core.options import per_axis
from numbaconv.torch.calls import Outputs
from numbaconv.torch.operators import Context, Operator, Results, hashable, windows
from numbaconv.torch.tensors import empty_in_order


class PoolOperators(ABC):
    """A forward operator and its backward one. `options` is the schema of what they share."""

    has_indices: bool

    def __init__(self, name: str, options: str) -> None:
        self.forward = Operator(
            name,
            "Tensor x",
            options + ", bool return_indices" * self.has_indices,
            1 + self.has_indices,
            self._empty_results,
            self._setup_forward_context,
            self._differentiate_forward,
        )
        self.backward = Operator(
            f"{name}_backward",
            "Tensor dy, Tensor x",
            options,
            1,
            self._empty_gradient,
            self._setup_backward_context,
            self._differentiate_backward,
        )

    def _empty_results(self, x: Tensor, **options: Any) -> Outputs:
        rank = x.dim() - 2
        if "output_size" in options:
            lengths = per_axis("output_size", options["output_size"], rank)
        else:
            axes = zip(windows(rank, options["kernel_size"], options), x.shape[2:], strict=True)
            lengths = [window.output_size(length) for window, length in axes]
        y = empty_in_order(x, (*x.shape[:2], *lengths), options["channels_last"])
        if not self.has_indices:
            return [y]
        return y, torch.empty_like(y, dtype=torch.int64) if options["return_indices"] else None

    def _empty_gradient(self, dy: Tensor, x: Tensor, **options: Any) -> Outputs:
        return [empty_in_order(x, x.shape, options["channels_last"])]

    @abstractmethod
    def _setup_forward_context(self, ctx: Context, inputs: tuple, output: Results) -> None: ...

    @abstractmethod
    def _differentiate_forward(self, ctx: Context, dy: Tensor, *_: Any) -> tuple: ...

    @abstractmethod
    def _setup_backward_context(self, ctx: Context, inputs: tuple, output: Tensor) -> None: ...

    @abstractmethod
    def _differentiate_backward(self, ctx: Context, ddx: Tensor) -> tuple: ...


class AvgPoolOperators(PoolOperators):
    """It is linear, and keeps nothing of `x` but its layout: the caller may then overwrite it."""

    has_indices = False

    def _setup_forward_context(self, ctx: Context, inputs: tuple, output: Tensor) -> None:
        (x,), options = self.forward.split(inputs)
        ctx.shape, ctx.options = x.shape, hashable([*options.values()])

    def _differentiate_forward(self, ctx: Context, dy: Tensor, *_: Any) -> tuple:
        unread = empty_in_order(dy, ctx.shape, channels_last=ctx.options[-1])
        return self.backward(dy, unread, *ctx.options), *[None] * len(ctx.options)

    def _setup_backward_context(self, ctx: Context, inputs: tuple, output: Tensor) -> None:
        ctx.options = hashable(inputs[2:])

    def _differentiate_backward(self, ctx: Context, ddx: Tensor) -> tuple:
        return self.forward(ddx, *ctx.options), None, *[None] * len(ctx.options)


class MaxPoolOperators(PoolOperators):
    """Its backward pass searches `x` again, which costs less than keeping indices."""

    has_indices = True

    def _setup_forward_context(self, ctx: Context, inputs: tuple, output: tuple) -> None:
        x, *window, _, channels_last = inputs
        ctx.options = hashable([*window, channels_last])
        ctx.save_for_backward(x)

    def _differentiate_forward(self, ctx: Context, dy: Tensor, *_: Any) -> tuple:
        return self.backward(dy, *ctx.saved_tensors, *ctx.options), *[None] * len(ctx.options), None

    def _setup_backward_context(self, ctx: Context, inputs: tuple, output: Tensor) -> None:
        ctx.options = hashable(inputs[2:])
        ctx.save_for_backward(inputs[1])

    def _differentiate_backward(self, ctx: Context, ddx: Tensor) -> tuple:
        *window, channels_last = ctx.options
        _, indices = self.forward(*ctx.saved_tensors, *window, True, channels_last)
        picked = ddx.flatten(2).gather(2, indices.flatten(2)).view(indices.shape)
        return picked, None, *[None] * len(ctx.options)


WINDOW = "SymInt[] kernel_size, SymInt[] stride, SymInt[] padding"

max_pool = MaxPoolOperators("max_pool", f"{WINDOW}, int[] dilation, bool ceil_mode")
avg_pool = AvgPoolOperators(
    "avg_pool", f"{WINDOW}, bool ceil_mode, bool count_include_pad, int? divisor_override"
)
adaptive_max_pool = MaxPoolOperators("adaptive_max_pool", "SymInt[] output_size")
adaptive_avg_pool = AvgPoolOperators("adaptive_avg_pool", "SymInt[] output_size")
