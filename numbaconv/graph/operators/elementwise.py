"""Activations, norms, and arithmetic with broadcasting. All but softmax are formulas."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Array, Format
from numbaconv.core.formulas import Formula, activations, arithmetic, batch_norm
from numbaconv.core.problem import Shape
from numbaconv.cpu.common.epilogue import ACTIVATIONS as IN_EPILOGUES
from numbaconv.functional import group_norm as group_norms
from numbaconv.functional import losses
from numbaconv.graph.nodes import Graph, Name
from numbaconv.graph.operators.context import OPERATORS, Context, operator

FUSIBLE: dict[str | None, Formula | None] = {each.__name__: each for each in IN_EPILOGUES}
FUSIBLE[None] = None
OTHER_ACTIVATIONS = "clip", "hardsigmoid", "leaky_relu", "sigmoid", "tanh"


def activate(formula: Formula, context: Context, x: Array, settings: Sequence[float] = ()) -> Array:
    """`settings` are the formula's arguments after `x`, such as a slope."""
    return context.formulas.apply_with(formula, [x], settings)


def combine(
    formula: Formula, context: Context, x: Array, y: Array, broadcasts: bool = True
) -> Array:
    """A `y` with no spatial axes is read as coefficients. Any other is broadcast by a copy."""
    formulas = context.formulas
    if x.shape == y.shape or not broadcasts:
        return formulas.apply(formula, [x, y])
    shape = np.broadcast_shapes(x.shape, y.shape)
    if y.shape == shape and formula in (arithmetic.add, arithmetic.multiply):
        x, y = y, x
    x, y = _broadcast(x, shape), y[(None,) * (len(shape) - y.ndim)]
    if x.ndim < 3 or y.dtype != x.dtype or set(y.shape[2:]) != {1}:
        return formulas.apply(formula, [x, _broadcast(y, shape)])
    table = _broadcast(y.reshape(y.shape[:2]), (len(y), shape[1]))
    if len(table) == 1:
        return formulas.apply(formula, [x], [table[0]])
    return group_norms.by_image(formulas, formula, [x], [table])


def _broadcast(array: Array, shape: Shape) -> Array:
    if array.shape == shape:
        return array
    copy = arrays.empty_beside(array, shape, Format(array.dtype, channels_last=True))
    copy[...] = array
    return copy


add, multiply = partial(combine, arithmetic.add), partial(combine, arithmetic.multiply)
for _formula in arithmetic.add, arithmetic.subtract, arithmetic.multiply, arithmetic.divide:
    OPERATORS[_formula.__name__] = partial(combine, _formula)
for _name in *filter(None, FUSIBLE), *OTHER_ACTIVATIONS:
    OPERATORS[_name] = partial(activate, getattr(activations, _name))
OPERATORS["times"] = partial(activate, arithmetic.multiply)  # by a number


def add_batch_norm(
    graph: Graph, x: Name, stored: Sequence[Name | None], eps: float, **options: object
) -> Name:
    """For front ends. `stored` has the weight and the bias, if any, the mean and the variance."""
    weight, bias, mean, variance = stored
    scale = graph.add("norm_scale", {"variance": variance, "weight": weight}, eps=eps)
    shift = bias or graph.add("zeros_like", {"x": scale})
    return graph.add("normalise", {"x": x, "mean": mean, "scale": scale, "shift": shift}, **options)


@operator
def norm_scale(context: Context, variance: Array, eps: float, weight: Array | None = None) -> Array:
    """In float32 or more, since 16 bits could overflow."""
    variance = arrays.as_dense(variance, Format(arrays.sum_dtype(variance.dtype)))
    if weight is None:
        return context.formulas.apply_with(batch_norm.scale_for, [variance], [1, eps])
    return context.formulas.apply_with(batch_norm.scale_for, [variance, weight], [eps])


@operator
def norm_shift(context: Context, mean: Array, scale: Array, shift: Array) -> Array:
    return context.formulas.apply(batch_norm.shift_for, [mean, scale, shift])


@operator
def zeros_like(context: Context, x: Array) -> Array:
    return arrays.zeros_like(x, x.dtype)


@operator
def normalise(
    context: Context,
    x: Array,
    mean: Array,
    scale: Array,
    shift: Array,
    activation: str | None = None,
    ndims: Sequence[int] = range(2, 6),
) -> Array:
    """`(x - mean) * scale + shift` for each channel. The only `activation` is ReLU."""
    if x.ndim not in ndims or x.shape[1] != len(scale):
        raise ValueError(
            f"batch norm needs x to have {' or '.join(map(str, ndims))} axes, "
            f"with {len(scale)} channels along the second, got {x.shape}"
        )
    formula = batch_norm.normalise_relu if activation else batch_norm.normalise
    return context.formulas.apply(formula, [x], (mean, scale, shift))


@operator
def group_norm(
    context: Context,
    x: Array,
    eps: float,
    groups: int | None = None,
    weight: Array | None = None,
    bias: Array | None = None,
) -> Array:
    """With no `groups`, each channel is one: this is instance norm."""
    return group_norms.normalise(context.formulas, x, groups or x.shape[1], eps, weight, bias)[0]


@operator
def softmax(context: Context, x: Array, axis: int) -> Array:
    return losses.softmax(x, axis, context.device)
