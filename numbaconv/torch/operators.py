"""Make a kernel into a `torch.library` operator, whose rank follows from its first tensor."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from numbaconv import functional
from numbaconv.core.arrays import Array
from numbaconv.core.options import per_axis
from numbaconv.core.window import Window
from numbaconv.functional.call import Call
from numbaconv.torch.tensors import DTYPES, as_array, run_on

Context: TypeAlias = Any  # autograd's `ctx`, which takes any attribute
Results: TypeAlias = Any  # of an operator: a tensor, or a tuple of them
Operator = Callable[..., Results]


def define(
    name: str,
    schema: str,
    prepare: Callable[..., Call],
    allocate: Callable[..., Results],
    setup_context: Callable[..., None],
    differentiate: Callable[..., tuple],
) -> Operator:
    """Register `torch.ops.numbaconv.<name>`, and return it.

    `prepare` checks the arguments and plans. `allocate` makes the empty results, and is also the
    fake kernel, so `torch.compile` cannot be told other strides than the real ones.
    """

    def compute(arguments: tuple) -> Results:
        call = prepare(*arguments)
        results = allocate(*arguments)
        _fill(results if isinstance(results, tuple) else (results,), call)
        return results

    def run(*arguments: Any) -> Results:
        _check(name, [each for each in arguments if isinstance(each, Tensor)])
        return run_on(arguments[0].device, lambda: compute(arguments))

    operator = torch.library.custom_op(
        f"numbaconv::{name}", run, mutates_args=(), device_types=("cpu", "cuda"), schema=schema
    )
    operator.register_fake(allocate)
    operator.register_autograd(differentiate, setup_context=setup_context)
    return getattr(torch.ops.numbaconv, name).default


def plan(name: str, *tensors: Tensor | None, **options: Any) -> Call:
    """The call of a public kernel, such as `conv2d_backward` for "conv_backward", not yet run."""
    arrays: list[Array] = [each if each is None else as_array(each) for each in tensors]
    rank = arrays[0].ndim - 2
    if "padding" in options:
        options["padding"] = sides(options["padding"], rank)
    stem, suffix, _ = name.partition("_backward")
    return getattr(functional, f"{stem}{rank}d{suffix}").prepare(*arrays, **options)


def absent(like: Tensor) -> Tensor:
    """Stands for a result that was not asked for: an operator has a fixed number of them."""
    return like.new_empty(0)


def sides(padding: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """A schema has no nested lists, so uneven padding comes as before, after, before, ..."""
    if len(padding) == 2 * rank:
        return [*zip(padding[::2], padding[1::2], strict=True)]
    return [(each, each) for each in per_axis("padding", padding, rank)]


def windows(x: Tensor, kernel_size: Sequence[int], options: dict[str, Any]) -> list[Window]:
    """The window of each spatial axis. Its arithmetic also works on symbolic lengths."""
    rank = x.dim() - 2
    axes = zip(
        per_axis("kernel_size", kernel_size, rank),
        per_axis("stride", options["stride"], rank),
        per_axis("dilation", options.get("dilation", 1), rank),
        sides(options["padding"], rank),
        strict=True,
    )
    ceil_mode = options.get("ceil_mode", False)
    return [
        Window(size, stride, dilation, before, after, ceil_mode=ceil_mode)
        for size, stride, dilation, (before, after) in axes
    ]


def in_forward_mode() -> bool:
    """PyTorch has no such rule for custom operators, and would take their tangents for zero."""
    return forward_ad._current_level >= 0


def names_in(schema: str) -> list[str]:
    return [argument.split()[-1] for argument in schema.split(",")]


def _check(name: str, tensors: list[Tensor]) -> None:
    if in_forward_mode():
        raise NotImplementedError(f"{name} has no forward-mode derivative")
    first = tensors[0]
    if first.dim() not in (3, 4, 5):
        raise ValueError(
            f"{name} takes (batch, channels) and 1 to 3 spatial axes, got {tuple(first.shape)}"
        )
    if first.dtype not in DTYPES or any(each.dtype != first.dtype for each in tensors):
        given = ", ".join(str(each.dtype) for each in tensors)
        raise TypeError(f"{name} takes floats of one dtype, of 16 to 64 bits, got {given}")
    if any(each.device != first.device for each in tensors):
        given = ", ".join(str(each.device) for each in tensors)
        raise ValueError(f"{name} takes tensors on one device, got {given}")


def _fill(results: tuple[Tensor, ...], call: Call) -> None:
    """Run `call` straight into PyTorch's memory. Its steps come in the order of the results."""
    targets = [as_array(each) for each in results if each.shape != (0,)]
    remaining = iter(targets)
    for step in call.steps:
        step.out = [next(remaining) for _ in step.task.results]
    returned = call.run()
    # A bias gradient that comes free with the weight's has no step of its own.
    for target in remaining:
        target[...] = returned.bias
