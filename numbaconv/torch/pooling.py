"""The pooling operators, their `_backward`, and the derivatives of both."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from numbaconv.core.options import per_axis
from numbaconv.functional.call import Call
from numbaconv.torch.operators import Context, Results, absent, define, names_in, plan, windows
from numbaconv.torch.tensors import in_order, order_of


class PoolOperators(ABC):
    """A forward operator and its backward one. `options` is the schema of what they share."""

    forward_schema: str

    def __init__(self, name: str, options: str) -> None:
        self.name, self.option_names = name, names_in(options)
        self.forward = define(
            name,
            self.forward_schema.format(options),
            self._plan_forward,
            self._empty_results,
            self._setup_forward_context,
            self._differentiate_forward,
        )
        self.backward = define(
            f"{name}_backward",
            f"(Tensor dy, Tensor x, {options}) -> Tensor",
            self._plan_backward,
            self._empty_gradient,
            self._setup_backward_context,
            self._differentiate_backward,
        )

    def _named(self, options: tuple) -> dict[str, Any]:
        return dict(zip([*self.option_names, "return_indices"], options, strict=False))

    def _plan_forward(self, x: Tensor, *options: Any) -> Call:
        return plan(self.name, in_order(x, order_of(x)), **self._named(options))

    def _empty_results(self, x: Tensor, *options: Any) -> Results:
        named = self._named(options)
        if "output_size" in named:
            lengths = per_axis("output_size", named["output_size"], x.dim() - 2)
        else:
            axes = zip(windows(x, named["kernel_size"], named), x.shape[2:], strict=True)
            lengths = [window.output_size(length) for window, length in axes]
        shape = (*x.shape[:2], *lengths)
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=order_of(x))

    def _plan_backward(self, dy: Tensor, x: Tensor, *options: Any) -> Call:
        x = in_order(x, order_of(x))
        return plan(f"{self.name}_backward", dy, x, **self._named(options))

    def _empty_gradient(self, dy: Tensor, x: Tensor, *_: Any) -> Tensor:
        return torch.empty_like(x, memory_format=order_of(x))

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

    forward_schema = "(Tensor x, {}) -> Tensor"

    def _setup_forward_context(self, ctx: Context, inputs: tuple, output: Tensor) -> None:
        x, *ctx.options = inputs
        ctx.shape, ctx.order = x.shape, order_of(x)

    def _differentiate_forward(self, ctx: Context, dy: Tensor, *_: Any) -> tuple:
        unread = torch.empty(ctx.shape, dtype=dy.dtype, device=dy.device, memory_format=ctx.order)
        return self.backward(dy, unread, *ctx.options), *[None] * len(ctx.options)

    def _setup_backward_context(self, ctx: Context, inputs: tuple, output: Tensor) -> None:
        ctx.options = inputs[2:]

    def _differentiate_backward(self, ctx: Context, ddx: Tensor) -> tuple:
        return self.forward(ddx, *ctx.options), None, *[None] * len(ctx.options)


class MaxPoolOperators(PoolOperators):
    """Its backward pass searches `x` again, which costs less than keeping indices."""

    forward_schema = "(Tensor x, {}, bool return_indices) -> (Tensor, Tensor)"

    def _empty_results(self, x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
        y, return_indices = super()._empty_results(x, *options), options[-1]
        return y, torch.empty_like(y if return_indices else absent(y), dtype=torch.int64)

    def _setup_forward_context(self, ctx: Context, inputs: tuple, output: tuple) -> None:
        x, *ctx.options, _ = inputs
        ctx.save_for_backward(x)

    def _differentiate_forward(self, ctx: Context, dy: Tensor, *_: Any) -> tuple:
        return self.backward(dy, *ctx.saved_tensors, *ctx.options), *[None] * len(ctx.options), None

    def _setup_backward_context(self, ctx: Context, inputs: tuple, output: Tensor) -> None:
        _, x, *ctx.options = inputs
        ctx.save_for_backward(x)

    def _differentiate_backward(self, ctx: Context, ddx: Tensor) -> tuple:
        _, indices = self.forward(*ctx.saved_tensors, *ctx.options, True)
        picked = ddx.flatten(2).gather(2, indices.flatten(2)).view(indices.shape)
        return picked, None, *[None] * len(ctx.options)


WINDOW = "SymInt[] kernel_size, SymInt[] stride, SymInt[] padding"

max_pool = MaxPoolOperators("max_pool", f"{WINDOW}, int[] dilation, bool ceil_mode").forward
avg_pool = AvgPoolOperators(
    "avg_pool", f"{WINDOW}, bool ceil_mode, bool count_include_pad, int? divisor_override"
).forward
adaptive_max_pool = MaxPoolOperators("adaptive_max_pool", "SymInt[] output_size").forward
adaptive_avg_pool = AvgPoolOperators("adaptive_avg_pool", "SymInt[] output_size").forward
