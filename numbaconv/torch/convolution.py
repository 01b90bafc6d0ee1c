"""The operators `conv` and `conv_transpose`, their `_backward`, and the derivatives of all four."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from numbaconv.core.options import per_axis
from numbaconv.torch.calls import Outputs
from numbaconv.torch.operators import Context, Operator, hashable, windows
from numbaconv.torch.tensors import empty_in_order, prefers_channels_last


class ConvOperators:
    """A forward operator and its backward one. `options` is the schema of what they share."""

    def __init__(self, name: str, options: str) -> None:
        self.is_transposed = "output_padding" in options
        self.forward = Operator(
            name,
            "Tensor x, Tensor weight, Tensor? bias",
            options,
            1,
            self._empty_result,
            self._setup_forward_context,
            self._differentiate_forward,
        )
        self.backward = Operator(
            f"{name}_backward",
            "Tensor dy, Tensor x, Tensor weight",
            f"bool[3] needs, {options}",
            3,
            self._empty_gradients,
            self._setup_backward_context,
            self._differentiate_backward,
        )
        for operator, formula in (self.forward, self._flops), (self.backward, self._backward_flops):
            flop_counter.register_flop_formula(operator.registered.overloadpacket, True)(formula)

    def _empty_result(self, x: Tensor, weight: Tensor, *_: Tensor, **options: Any) -> Outputs:
        axes = [*zip(windows(x.dim() - 2, weight.shape[2:], options), x.shape[2:], strict=True)]
        if self.is_transposed:
            extras = per_axis("output_padding", options["output_padding"], len(axes))
            channels = weight.shape[1] * options["groups"]
            lengths = [
                window.input_size(length) + extra
                for (window, length), extra in zip(axes, extras, strict=True)
            ]
        else:
            channels = weight.shape[0]
            lengths = [window.output_size(length) for window, length in axes]
        return [empty_in_order(x, (x.shape[0], channels, *lengths), options["channels_last"])]

    def _setup_forward_context(self, ctx: Context, inputs: tuple, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.options = hashable(inputs[3:])

    def _differentiate_forward(self, ctx: Context, dy: Tensor) -> tuple:
        needs = ctx.needs_input_grad[:3]
        gradients = self.backward(dy, *ctx.saved_tensors, needs, *ctx.options)
        wanted = [each if needed else None for each, needed in zip(gradients, needs, strict=True)]
        return *wanted, *[None] * len(ctx.options)

    def _empty_gradients(
        self, dy: Tensor, x: Tensor, weight: Tensor, needs: Sequence[bool], **options: Any
    ) -> Outputs:
        # In the order of its parameter, a gradient is kept by autograd, not copied.
        return (
            empty_in_order(x, x.shape, options["channels_last"]) if needs[0] else None,
            empty_in_order(weight, weight.shape, prefers_channels_last(weight))
            if needs[1]
            else None,
            empty_in_order(dy, dy.shape[1:2], False) if needs[2] else None,
        )

    def _setup_backward_context(self, ctx: Context, inputs: tuple, output: tuple) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.needs, ctx.options = inputs[3], hashable(inputs[4:])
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
            of_x = self.backward(dy, x, ddweight, (True, False, False), *options)[0]
        if ctx.needs_input_grad[2] and ddx is not None:
            of_weight = self.backward(dy, ddx, weight, (False, True, False), *options)[1]
        return of_dy, of_x, of_weight, None, *[None] * len(options)

    # `FlopCounterMode` should count a model as it did before `accelerate`, so use its formulas.

    def _flops(self, x: Tensor, weight: Tensor, *_: Any, out_val: Tensor) -> int:
        shapes = x.shape, weight.shape, out_val.shape
        return flop_counter.conv_flop_count(*shapes, self.is_transposed)

    def _backward_flops(
        self, dy: Tensor, x: Tensor, weight: Tensor, needs: list[bool], *_: Any, out_val: tuple
    ) -> int:
        formula, unused = (
            flop_counter.flop_registry[torch.ops.aten.convolution_backward],
            [None] * 4,
        )
        arguments = dy, x, weight, *unused, self.is_transposed, None, None, needs
        return formula(*arguments, out_val=out_val)


conv = ConvOperators(
    "conv", "int[] stride, SymInt[] padding, int[] dilation, int groups, str padding_mode"
)
conv_transpose = ConvOperators(
    "conv_transpose",
    "int[] stride, SymInt[] padding, SymInt[] output_padding, int groups, int[] dilation, "
    "str padding_mode",
)
