"""Follow receptive fields through PyTorch's operators, which may move or merge the spatial axes."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from numbaconv.core.task import Pass
from numbaconv.core.window import AdaptiveWindow, Window
from numbaconv.profiling.ledger import Ledger
from numbaconv.profiling.pytorch.arithmetic import kernel_call, name_of, plan_of
from numbaconv.profiling.pytorch.copies import tensors_in
from numbaconv.profiling.receptive_fields import ReceptiveField
from numbaconv.torch import internals


class Axis(NamedTuple):
    """An axis of the model's input. At index `i` of `dim`, it is at `i // step % length`."""

    field: ReceptiveField
    dim: int
    step: int
    length: int


# A weight has no axes. `None` is the whole input, or what an unknown operator has made.
Axes = tuple[Axis, ...] | None

RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "as_strided"}
ELEMENTWISE = {"_to_copy", "alias", "clone", "copy", "detach", "expand", "_prelu_kernel"}
ELEMENTWISE |= {"hardsigmoid", "hardswish", "hardtanh", "masked_fill", "native_dropout"}
# These mix, cut or join along `dim`, and leave the other axes in their order.
ALONG_DIM = {
    "_log_softmax",
    "_softmax",
    "amax",
    "amin",
    "cat",
    "glu",
    "index_select",
    "max",
    "mean",
}
ALONG_DIM |= {"linalg_vector_norm", "min", "select", "split", "split_with_sizes", "std", "sum"}
ALONG_DIM |= {"slice", "unbind", "var", "var_mean"}
WITHOUT_VALUES = {"empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like"}
WITHOUT_VALUES |= {"new_empty", "new_full", "new_ones", "new_zeros"}


class FieldTracker:
    def __init__(self) -> None:
        self._axes: dict[Tensor, Axes] = WeakIdKeyDictionary()

    def start(self, inputs: list[Tensor]) -> None:
        """The first input is the image or the signal, and so is any other of the same extent."""
        first = 1 if inputs[0].dim() == 2 else 2
        for x in inputs:
            if x.dim() == inputs[0].dim() and x.shape[first:] == inputs[0].shape[first:]:
                dims = range(first, x.dim())
                self._axes[x] = tuple(
                    Axis(ReceptiveField.of_input(), d, 1, x.shape[d]) for d in dims
                )

    def sizes_of(self, tensor: Tensor) -> list[int] | None:
        axes = self._axes.get(tensor)
        if not axes or tensor.dim() < 3:
            return None
        return [axis.field.size for axis in axes]

    def follow(self, operator: Any, args: tuple, kwargs: dict, results: list[Tensor]) -> None:
        operands = [x for x in tensors_in((args, kwargs)) if self._axes.get(x, ()) != ()]
        if not operands or name_of(operator) in WITHOUT_VALUES:
            return
        call = OperatorCall(operator, args, kwargs)
        after = [
            _join([(axes := self._axes[x]) and call.axes_after(axes, x, y) for x in operands])
            for y in results
        ]
        for y, axes in zip(results, after, strict=True):
            self._axes[y] = axes
            is_written = name_of(operator) == "copy" and internals.schema_of(operator).is_mutable
            if is_written and (base := internals.base_of(y)) is not None:
                self._axes[base] = None


def _join(several: list[Axes]) -> Axes:
    joined = several[0]
    for axes in several[1:]:
        if not (joined and axes) or [each[1:] for each in joined] != [each[1:] for each in axes]:
            return None
        joined = tuple(
            one._replace(field=one.field.joined(other.field, one.length))
            for one, other in zip(joined, axes, strict=True)
        )
    return joined


class OperatorCall:
    def __init__(self, operator: Any, args: tuple, kwargs: dict) -> None:
        self.operator, self.name, self.args, self.kwargs = operator, name_of(operator), args, kwargs
        schema = internals.schema_of(operator).arguments
        self.named = {each.name: each.default_value for each in schema} | kwargs
        self.named |= zip((each.name for each in schema), args, strict=False)

    def axes_after(self, axes: Sequence[Axis], x: Tensor, y: Tensor) -> Axes:
        """The axes that the operand `x` gives to the result `y`."""
        moved = [self._axis_after(axis, x, y) for axis in axes]
        if self.name in RESHAPES:
            moved = _reshaped(axes, x, y) if self._keeps_values(x, y) else [None]
        return None if None in moved else tuple(filter(None, moved))

    def _keeps_values(self, x: Tensor, y: Tensor) -> bool:
        """`as_strided` does so where it only rewrites the strides of axes of length one."""
        if self.name != "as_strided":
            return x.numel() == y.numel()
        axes = zip(x.shape, x.stride(), y.stride(), strict=False)
        return x.shape == y.shape and all(size == 1 or old == new for size, old, new in axes)

    def _axis_after(self, axis: Axis, x: Tensor, y: Tensor) -> Axis | None:
        name, named, dim = self.name, self.named, axis.dim
        is_running_norm = (
            name in ("native_batch_norm", "cudnn_batch_norm") and not named["training"]
        )
        if name in ELEMENTWISE or is_running_norm or torch.Tag.pointwise in self.operator.tags:
            new = dim + y.dim() - x.dim()
            return axis._replace(dim=new) if new >= 0 and y.shape[new] == x.shape[dim] else None
        if name in ("permute", "transpose", "t"):
            return axis._replace(dim=self._permutation(x.dim()).index(dim))
        if name in ("mm", "bmm", "addmm"):  # the rows of the left matrix stay apart
            return axis if x is tensors_in(self.args)[-2] and dim < x.dim() - 1 else None
        if name == "native_layer_norm":
            return axis if dim < x.dim() - len(named["normalized_shape"]) else None
        if name in ALONG_DIM:
            dims = named.get("dim")
            dims = [dims] if isinstance(dims, int) else dims or range(x.dim())
            mixed = [each % x.dim() for each in dims]
            if dim not in mixed:
                lost = sum(each < dim for each in mixed) if y.dim() < x.dim() else 0
                return axis._replace(dim=dim - lost)
        is_whole = x is self.args[0] and axis.length == x.shape[dim] and y.dim() == x.dim()
        field = self._field_after(axis.field, dim, x.shape, y.shape[dim]) if is_whole else None
        return field and Axis(field, dim, 1, y.shape[dim])

    def _field_after(
        self, field: ReceptiveField, dim: int, shape: Sequence[int], outputs: int
    ) -> ReceptiveField | None:
        name, named, length = self.name, self.named, shape[dim]
        if name == "slice":
            kept = range(length)[named["start"] : named["end"] : named["step"]]
            return field.through(Window(stride=kept.step, before=-kept.start), length)
        if "_pad" in name and (padding := named.get("pad") or named.get("padding")):
            befores = [*padding[::2], *[0] * len(shape)]  # the last axis comes first
            return field.through(Window(before=befores[len(shape) - 1 - dim]), length)
        if dim < 2:
            return None
        if name.startswith("upsample_") and "cubic" not in name:
            return field.resampled(length, outputs, is_linear="linear" in name)
        if kernel := kernel_call(self.operator, self.args, self.kwargs):
            task = plan_of(kernel, Ledger()).steps[0].task
            window = task.problem.windows[dim - 2]
            if task.pass_ is Pass.CONV_INPUT:
                return field.back_through(window)
            is_global = set(task.problem.windows) == {AdaptiveWindow(1)}
            return None if is_global else field.through(window, length)
        return None

    def _permutation(self, ndim: int) -> list[int]:
        if self.name == "permute":
            return [each % ndim for each in self.named["dims"]]
        order, (one, other) = [*range(ndim)], self.args[1:] or (0, -1)
        order[one], order[other] = order[other], order[one]
        return order


def _reshaped(axes: Sequence[Axis], x: Tensor, y: Tensor) -> list[Axis | None]:
    """A reshape keeps the distance between an axis's neighbours, counted in row-major order."""
    moved: list[Axis | None] = []
    for axis in axes:
        distance, places = axis.step * prod(x.shape[axis.dim + 1 :]), []
        for dim, size in enumerate(y.shape):
            step, remainder = divmod(distance, prod(y.shape[dim + 1 :]) or 1)
            if step and not remainder and size % (step * axis.length) == 0:
                places.append(axis._replace(dim=dim, step=step))
        # Only an axis of length one can have several places.
        free = [each for each in places if all(each.dim != other.dim for other in moved if other)]
        moved.append(min(free or places, key=lambda each: y.shape[each.dim], default=None))
    return moved
