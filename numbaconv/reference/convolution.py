"""Convolution as a sum over taps of small matrix products."""

from collections.abc import Collection
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from numbaconv.core import arguments, options
from numbaconv.core.arguments import GRADIENTS, ConvGeometry, ConvGradients
from numbaconv.core.options import Ints, Modes, Padding
from numbaconv.core.problem import ConvProblem
from numbaconv.core.ranks import for_each_rank
from numbaconv.reference.taps import pad, padded_shape, taps, unpad

__all__ = [
    "conv1d",
    "conv1d_backward",
    "conv2d",
    "conv2d_backward",
    "conv3d",
    "conv3d_backward",
    "conv_transpose1d",
    "conv_transpose1d_backward",
    "conv_transpose2d",
    "conv_transpose2d_backward",
    "conv_transpose3d",
    "conv_transpose3d_backward",
]


def _by_group(array: np.ndarray, groups: int) -> np.ndarray:
    """`(batch, groups, channels, pixels)`"""
    batch, channels, *lengths = array.shape
    return array.reshape(batch, groups, channels // groups, prod(lengths)).astype(np.float64)


def _matrices(weight: np.ndarray, groups: int) -> np.ndarray:
    """`(groups, out_channels, in_channels)`, of one tap."""
    return weight.reshape(groups, -1, weight.shape[1]).astype(np.float64)


def _output(problem: ConvProblem, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    outputs, groups = problem.output_shape[2:], problem.groups
    padded, y = pad(x, problem.windows, outputs), np.zeros(problem.output_shape)
    for tap, reads in taps(problem.windows, outputs):
        y += (_matrices(weight[tap], groups) @ _by_group(padded[reads], groups)).reshape(y.shape)
    return y


def _input_gradient(problem: ConvProblem, dy: np.ndarray, weight: np.ndarray) -> np.ndarray:
    outputs, groups = problem.output_shape[2:], problem.groups
    padded = np.zeros(padded_shape(problem.input_shape, problem.windows, outputs))
    dy = _by_group(dy, groups)
    for tap, reads in taps(problem.windows, outputs):
        padded[reads] += (_matrices(weight[tap], groups).mT @ dy).reshape(padded[reads].shape)
    return unpad(padded, problem.windows, outputs, problem.lengths)


def _weight_gradient(problem: ConvProblem, x: np.ndarray, dy: np.ndarray) -> np.ndarray:
    outputs, groups = problem.output_shape[2:], problem.groups
    padded, dweight = pad(x, problem.windows, outputs), np.zeros(problem.weight_shape)
    dy = _by_group(dy, groups)
    for tap, reads in taps(problem.windows, outputs):
        products = dy @ _by_group(padded[reads], groups).mT
        dweight[tap] = products.sum(axis=0).reshape(dweight.shape[:2])
    return dweight


@np.errstate(invalid="ignore", over="ignore")
def _forward(
    rank: int, x: ArrayLike, weight: ArrayLike, bias: ArrayLike | None, geometry: ConvGeometry
) -> np.ndarray:
    given = arguments.read_conv(rank, x, weight, geometry)
    y = (_input_gradient if geometry.transposed else _output)(given.problem, given.x, given.weight)
    if bias is not None:
        y += arguments.read_bias(bias, y.shape[1]).reshape(-1, *[1] * rank)
    return given.implicit.restore(y)


@np.errstate(invalid="ignore", over="ignore")
def _backward(
    rank: int,
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    geometry: ConvGeometry,
    needs: Collection[str],
) -> ConvGradients:
    needs = options.subset("needs", needs, GRADIENTS)
    given = arguments.read_conv(rank, x, weight, geometry)
    dy = given.implicit.read("dy", dy, given.y_shape)
    dx = dweight = dbias = None
    if "input" in needs:
        adjoint = _output if geometry.transposed else _input_gradient
        dx = given.implicit.restore(adjoint(given.problem, dy, given.weight))
    if "weight" in needs:
        operands = (dy, given.x) if geometry.transposed else (given.x, dy)
        dweight = given.implicit.of_weight.restore(_weight_gradient(given.problem, *operands))
    if "bias" in needs:
        dbias = dy.sum(axis=(0, *range(2, rank + 2)), dtype=np.float64)
    return ConvGradients(dx, dweight, dbias)


def conv(
    rank: int,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: Modes = "zeros",
) -> np.ndarray:
    """`numbaconv.conv{N}d` in float64 NumPy."""
    geometry = ConvGeometry(stride, padding, dilation, groups, padding_mode)
    return _forward(rank, x, weight, bias, geometry)


def conv_transpose(
    rank: int,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    padding_mode: Modes = "zeros",
) -> np.ndarray:
    """`numbaconv.conv_transpose{N}d` in float64 NumPy."""
    geometry = ConvGeometry(stride, padding, dilation, groups, padding_mode, True, output_padding)
    return _forward(rank, x, weight, bias, geometry)


def conv_backward(
    rank: int,
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    *,
    padding_mode: Modes = "zeros",
    needs: Collection[str] = GRADIENTS,
) -> ConvGradients:
    """`numbaconv.conv{N}d_backward` in float64 NumPy."""
    geometry = ConvGeometry(stride, padding, dilation, groups, padding_mode)
    return _backward(rank, dy, x, weight, geometry, needs)


def conv_transpose_backward(
    rank: int,
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
    *,
    padding_mode: Modes = "zeros",
    needs: Collection[str] = GRADIENTS,
) -> ConvGradients:
    """`numbaconv.conv_transpose{N}d_backward` in float64 NumPy."""
    geometry = ConvGeometry(stride, padding, dilation, groups, padding_mode, True, output_padding)
    return _backward(rank, dy, x, weight, geometry, needs)


conv1d, conv2d, conv3d = for_each_rank(conv)
conv1d_backward, conv2d_backward, conv3d_backward = for_each_rank(conv_backward)
conv_transpose1d, conv_transpose2d, conv_transpose3d = for_each_rank(conv_transpose)
conv_transpose1d_backward, conv_transpose2d_backward, conv_transpose3d_backward = for_each_rank(
    conv_transpose_backward
)
