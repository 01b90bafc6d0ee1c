"""The operators `conv` and `conv_transpose`, their `_backward`, and the derivatives of all four."""

from typing import Any

import torch
from torch import Tensor

from numbaconv.core.arguments import GRADIENTS
from numbaconv.core.options import per_axis
from numbaconv.functional.call import Call
from numbaconv.torch.operators import Context, absent, define, names_in, plan, windows
from numbaconv.torch.tensors import in_order, order_of


class ConvOperators:
    """A forward operator and its backward one. `options` is the schema of what they share."""

    def __init__(self, name: str, options: str) -> None:
        self.name, self.option_names = name, names_in(options)
        self.forward = define(
            name,
            f"(Tensor x, Tensor weight, Tensor? bias, {options}) -> Tensor",
            self._plan_forward,
            self._empty_result,
            self._setup_forward_context,
            self._differentiate_forward,
        )
        self.backward = define(
            f"{name}_backward",
            f"(Tensor dy, Tensor x, Tensor weight, bool[3] needs, {options})"
            " -> (Tensor, Tensor, Tensor)",
            self._plan_backward,
            self._empty_gradients,
            self._setup_backward_context,
            self._differentiate_backward,
        )

    def _named(self, options: tuple) -> dict[str, Any]:
        return dict(zip(self.option_names, options, strict=True))

    def _plan_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Call:
        x = in_order(x, order_of(x, weight))  # a kernel's result has the order of its input
        return plan(self.name, x, weight, bias, **self._named(options))

    def _empty_result(self, x: Tensor, weight: Tensor, _: Tensor | None, *options: Any) -> Tensor:
        named = self._named(options)
        axes = [*zip(windows(x, tuple(weight.shape[2:]), named), x.shape[2:], strict=True)]
        if "output_padding" in named:
            extras = per_axis("output_padding", named["output_padding"], len(axes))
            channels = weight.shape[1] * named["groups"]
            lengths = [
                window.input_size(length) + extra
                for (window, length), extra in zip(axes, extras, strict=True)
            ]
        else:
            channels = weight.shape[0]
            lengths = [window.output_size(length) for window, length in axes]
        shape, order = (x.shape[0], channels, *lengths), order_of(x, weight)
        return torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=order)

    def _setup_forward_context(self, ctx: Context, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.options = inputs[3:]

    def _differentiate_forward(self, ctx: Context, dy: Tensor) -> tuple:
        needs = list(ctx.needs_input_grad[:3])
        gradients = self.backward(dy, *ctx.saved_tensors, needs, *ctx.options)
        wanted = [each if needed else None for each, needed in zip(gradients, needs, strict=True)]
        return *wanted, *[None] * len(ctx.options)

    def _plan_backward(
        self, dy: Tensor, x: Tensor, weight: Tensor, needs: list[bool], *options: Any
    ) -> Call:
        names = [name for name, needed in zip(GRADIENTS, needs, strict=True) if needed]
        return plan(f"{self.name}_backward", dy, x, weight, needs=names, **self._named(options))

    def _empty_gradients(
        self, dy: Tensor, x: Tensor, weight: Tensor, needs: list[bool], *_: Any
    ) -> tuple[Tensor, ...]:
        # With the very strides of its parameter, a gradient is kept by autograd, not copied.
        return (
            torch.empty_like(x) if needs[0] else absent(dy),
            torch.empty_like(weight) if needs[1] else absent(dy),
            dy.new_empty(dy.shape[1]) if needs[2] else absent(dy),
        )

    def _setup_backward_context(self, ctx: Context, inputs: tuple, output: tuple) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.needs, ctx.options = inputs[3], inputs[4:]
        ctx.set_materialize_grads(False)

    def _differentiate_backward(self, ctx: Context, *upstream: Tensor | None) -> tuple:
        """`dx` is linear in `dy` and `weight`, and `dweight` in `dy` and `x`, so the same two
        operators give every higher derivative."""
        (dy, x, weight), options = ctx.saved_tensors, ctx.options
        ddx, ddweight, ddbias = (
            each if needed else None for each, needed in zip(upstream, ctx.needs, strict=True)
        )
        of_dy = of_x = of_weight = None
        if ctx.needs_input_grad[0]:
            of_dy = torch.zeros_like(dy)
            if ddx is not None:
                of_dy = of_dy + self.forward(ddx, weight, None, *options)
            if ddweight is not None:
                of_dy = of_dy + self.forward(x, ddweight, None, *options)
            if ddbias is not None:
                of_dy = of_dy + ddbias.reshape(-1, *[1] * (dy.dim() - 2))
        if ctx.needs_input_grad[1] and ddweight is not None:
            of_x = self.backward(dy, x, ddweight, [True, False, False], *options)[0]
        if ctx.needs_input_grad[2] and ddx is not None:
            of_weight = self.backward(dy, ddx, weight, [False, True, False], *options)[1]
        return of_dy, of_x, of_weight, None, *[None] * len(options)


conv = ConvOperators(
    "conv", "int[] stride, SymInt[] padding, int[] dilation, int groups, str padding_mode"
).forward
conv_transpose = ConvOperators(
    "conv_transpose",
    "int[] stride, SymInt[] padding, SymInt[] output_padding, int groups, int[] dilation, "
    "str padding_mode",
).forward
