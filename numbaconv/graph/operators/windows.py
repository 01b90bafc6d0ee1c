"""Convolutions, linear layers and pools. Their options are those of the public kernels."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from numbaconv import functional
from numbaconv.core import arrays
from numbaconv.core.arrays import Array
from numbaconv.core.formulas import batch_norm
from numbaconv.core.task import Epilogue, Prologue
from numbaconv.functional.call import Call
from numbaconv.graph.operators.context import OPERATORS, Context, operator
from numbaconv.graph.operators.elementwise import FUSIBLE, add, multiply, normalise

CONVOLUTIONS = "conv", "conv_transpose"
GLOBAL_POOLS = "global_avg_pool", "global_max_pool"
POOLS = "avg_pool", "max_pool", "adaptive_avg_pool", "adaptive_max_pool", *GLOBAL_POOLS


def convolve(
    kernel: str,
    context: Context,
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    x_mean: Array | None = None,
    x_scale: Array | None = None,
    x_shift: Array | None = None,
    x_activation: str | None = None,
    x_gate: Array | None = None,
    scale: Array | None = None,
    shift: Array | None = None,
    addend: Array | None = None,
    activation: str | None = None,
    broadcasts: bool = True,
    needs_batch: bool = False,
    **geometry: Any,
) -> Array:
    """A convolution, with what the passes have fused into it:

        x = x_activation((x - x_mean) * x_scale + x_shift), or x * x_gate     # the prologue
        activation(kernel(x, weight, bias) * scale + shift + addend)          # the epilogue

    If the algorithm that is chosen cannot take one of them in, that runs on its own.
    """
    if needs_batch and x.ndim != weight.ndim:
        raise ValueError(f"a batch norm needs a batch, with {weight.ndim} axes, got {x.shape}")

    def prepare(x: Array) -> Call:
        function = getattr(functional, f"{kernel}{weight.ndim - 2}d")
        call = function.prepare(x, weight, bias, **geometry, device=context.device)
        if context.packed is not None:
            call.steps[0].keep_weights_in(context.packed)
        return call

    call = None
    if x_scale is not None:
        prologue = Prologue((x_mean, x_scale, x_shift), FUSIBLE[x_activation])
        if not (call := _with_prologue(prepare, x, prologue)):
            x = normalise(context, x, x_mean, x_scale, x_shift, activation=x_activation)
    elif x_gate is not None:
        if x_gate.shape == (*x.shape[:2], *[1] * (weight.ndim - 2)):
            call = _with_prologue(prepare, x, Prologue(gate=x_gate.reshape(x.shape[:2])))
        x = x if call else multiply(context, x, x_gate)
    call = call or prepare(arrays.channels_last(x) if x.ndim == weight.ndim else x)

    norm = None if scale is None else (scale, shift)
    epilogue, (step,) = Epilogue(addend, FUSIBLE[activation], norm=norm), call.steps
    _aim(context, call, allows_pitch=addend is None)  # an addend is laid out as the result is
    if not epilogue or (call.is_bare and step.fuse(epilogue)):
        return call.run()
    y = call.run()
    y = context.formulas.apply(batch_norm.scale_and_shift, [y], norm) if norm else y
    y = y if addend is None else add(context, y, addend, broadcasts=broadcasts)
    return OPERATORS[activation](context, y) if activation else y


def _with_prologue(prepare: Callable[[Array], Call], x: Array, prologue: Prologue) -> Call | None:
    call = prepare(x)
    return call if call.is_bare and call.steps[0].fuse_prologue(prologue) else None


def _aim(context: Context, call: Call, allows_pitch: bool = True) -> None:
    """Have the call write straight to the node's target, if it has one."""
    (step,) = call.steps
    target = context.target(step.shape, step.task.results[0].dtype) if call.is_bare else None
    if target is not None and (allows_pitch or arrays.is_usable(target, step.task.results[0])):
        step.write_to(target)


@operator
def linear(
    context: Context, x: Array, weight: Array, bias: Array | None = None, **more: Any
) -> Array:
    """`x @ weight.T + bias`, as a 1x1 convolution of images that have one pixel."""
    *rows, features = x.shape or (0,)
    if features != weight.shape[1]:
        raise ValueError(f"x must have {weight.shape[1]} features in its last axis, got {x.shape}")
    if not weight.size:  # a sum of no terms, which the kernels refuse
        y = arrays.empty_beside(x, (*rows, len(weight)), arrays.Format(x.dtype))
        y[...] = 0 if bias is None else bias
        return OPERATORS[more["activation"]](context, y) if "activation" in more else y
    images, anywhere = x.reshape((prod(rows), features, 1, 1)), Context(*context[:2])
    y = convolve("conv", anywhere, images, weight[..., None, None], bias, **more)
    return y.reshape((*rows, len(weight)))


def pool(kernel: str, context: Context, x: Array, rank: int | None = None, **window: Any) -> Array:
    """With a `rank`, `x` may lack its batch axis."""
    function = getattr(functional, f"{kernel}{rank or x.ndim - 2}d")
    call = function.prepare(x, **window, device=context.device)
    _aim(context, call)
    return call.run()


OPERATORS.update({kernel: partial(convolve, kernel) for kernel in CONVOLUTIONS})
OPERATORS.update({kernel: partial(pool, kernel) for kernel in POOLS})
