"""Convolution and transposed convolution, forward and backward."""

from collections.abc import Collection

import numpy as np
from numpy.typing import ArrayLike

from numbaconv.core import arguments, arrays, options
from numbaconv.core.arguments import GRADIENTS, ConvGeometry, ConvGradients
from numbaconv.core.arrays import Format
from numbaconv.core.formulas import arithmetic
from numbaconv.core.options import Ints, Modes, Padding
from numbaconv.core.problem import ElementwiseProblem
from numbaconv.core.task import Extras, Pass
from numbaconv.dispatch import find_device
from numbaconv.functional import lazy
from numbaconv.functional.call import Call, Step, kernels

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
    precision: str = "full",
    out: np.ndarray | None = None,
    device: str | None = None,
    algorithm: str = "auto",
) -> Call[np.ndarray]:
    """{N}-D convolution (cross-correlation) of `x` with `weight`, plus `bias`.

    `x` is `(batch, in_channels, *spatial)`, batch optional, and `weight` is
    `(out_channels, in_channels / groups, *kernel)`. `padding` is an int, an int or a
    `(before, after)` pair per axis, "valid", "same" or "causal". `padding_mode` is "zeros",
    "reflect", "replicate", "circular" or "symmetric", once or per axis. A Dask array `x` gives a
    lazy Dask array.
    """
    geometry = ConvGeometry(stride, padding, dilation, groups, padding_mode)
    return _forward(rank, x, weight, bias, geometry, precision, out, device, algorithm)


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
    precision: str = "full",
    out: np.ndarray | None = None,
    device: str | None = None,
    algorithm: str = "auto",
) -> Call[np.ndarray]:
    """{N}-D transposed convolution: the adjoint of `conv{N}d` with the same options, plus `bias`.

    `weight` is `(in_channels, out_channels / groups, *kernel)`. `output_padding` lengthens the
    end of each axis; with `padding="same"` the result is `stride` times as long as `x`.
    """
    geometry = ConvGeometry(stride, padding, dilation, groups, padding_mode, True, output_padding)
    return _forward(rank, x, weight, bias, geometry, precision, out, device, algorithm)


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
    precision: str = "full",
    device: str | None = None,
    algorithm: str = "auto",
) -> Call[ConvGradients]:
    """The gradients `(input, weight, bias)` of `conv{N}d`, given `dy`, that of its result.

    Only those named in `needs` are computed; the others are `None`.
    """
    geometry = ConvGeometry(stride, padding, dilation, groups, padding_mode)
    return _backward(rank, dy, x, weight, geometry, needs, precision, device, algorithm)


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
    precision: str = "full",
    device: str | None = None,
    algorithm: str = "auto",
) -> Call[ConvGradients]:
    """The gradients `(input, weight, bias)` of `conv_transpose{N}d`, given `dy`.

    Only those named in `needs` are computed; the others are `None`.
    """
    geometry = ConvGeometry(stride, padding, dilation, groups, padding_mode, True, output_padding)
    return _backward(rank, dy, x, weight, geometry, needs, precision, device, algorithm)


def _forward(
    rank: int,
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    geometry: ConvGeometry,
    precision: str,
    out: np.ndarray | None,
    device_name: str | None,
    algorithm: str,
) -> Call[np.ndarray]:
    device = find_device(device_name, x, weight, bias, out)
    options.choice("precision", precision, options.PRECISIONS)
    takes_dask = not geometry.transposed
    given = arguments.read_conv(rank, x, weight, geometry, takes_dask)
    x, weight, problem, shape = given.x, given.weight, given.problem, given.y_shape
    operands = [x, weight]
    dtype = arrays.result_dtype(x.dtype, weight.dtype)
    if bias is not None:
        operands.append(arguments.read_bias(bias, shape[1]))
        if type(bias) is not float:  # as in NumPy, a Python number takes the arrays' type
            dtype = arrays.result_dtype(x.dtype, weight.dtype, operands[2].dtype)
    pass_ = Pass.CONV_INPUT if geometry.transposed else Pass.CONV
    if arrays.is_dask(x):
        job = lazy.LazyJob(device.name, algorithm, pass_, problem, (dtype,), precision)
        return lazy.call(job, operands, given.implicit, out)
    result = Format(dtype, arrays.format_of(x).channels_last)
    target = given.implicit.read_out(out, shape, dtype, operands)
    step = Step(device, algorithm, pass_, problem, operands, shape, (result,), target, precision)
    is_bare = out is None and given.implicit == arguments.FULL
    return Call([step], lambda: given.implicit.finish(step.run()[0], out), is_bare)


def _backward(
    rank: int,
    dy: ArrayLike,
    x: ArrayLike,
    weight: ArrayLike,
    geometry: ConvGeometry,
    needs: Collection[str],
    precision: str,
    device_name: str | None,
    algorithm: str,
) -> Call[ConvGradients]:
    device = find_device(device_name, dy, x, weight)
    options.choice("precision", precision, options.PRECISIONS)
    needs = options.subset("needs", needs, GRADIENTS)
    given = arguments.read_conv(rank, x, weight, geometry)
    x, weight, problem, shape = given.x, given.weight, given.problem, given.y_shape
    dy = given.implicit.read("dy", dy, shape)
    dtype = arrays.result_dtype(dy.dtype, x.dtype, weight.dtype)

    def gradient_of(array: np.ndarray, pass_: Pass, *operands: np.ndarray) -> Step:
        result = Format(dtype, arrays.format_of(array).channels_last)
        return Step(
            device, algorithm, pass_, problem, operands, array.shape, (result,), (), precision
        )

    steps = {}
    if "input" in needs:
        pass_ = Pass.CONV if geometry.transposed else Pass.CONV_INPUT
        steps["input"] = gradient_of(x, pass_, dy, weight)
    if "weight" in needs:
        operands = (dy, x) if geometry.transposed else (x, dy)
        steps["weight"] = gradient_of(weight, Pass.CONV_WEIGHT, *operands)
    comes_free = "weight" in steps and steps["weight"].choice.plan.sums_bias
    sums_bias = "bias" in needs and comes_free and not geometry.transposed
    if "bias" in needs and not sums_bias:
        whole = ElementwiseProblem(arithmetic.identity, shape)
        summed = (Format(dtype),)
        steps["bias"] = Step(device, algorithm, Pass.CHANNEL_SUM, whole, [dy], shape[1:2], summed)
    implicit = {"input": given.implicit, "weight": given.implicit.of_weight, "bias": arguments.FULL}

    def run() -> ConvGradients:
        gradients = {}
        if sums_bias:
            gradients["bias"] = arrays.empty_beside(dy, shape[1:2], Format(dtype))
            steps["weight"].extras = Extras(dbias=gradients["bias"])
        gradients |= {name: implicit[name].restore(steps[name].run()[0]) for name in steps}
        return ConvGradients(**gradients)

    return Call(list(steps.values()), run)


conv1d, conv2d, conv3d = kernels(conv)
conv1d_backward, conv2d_backward, conv3d_backward = kernels(conv_backward)
conv_transpose1d, conv_transpose2d, conv_transpose3d = kernels(conv_transpose)
conv_transpose1d_backward, conv_transpose2d_backward, conv_transpose3d_backward = kernels(
    conv_transpose_backward
)
