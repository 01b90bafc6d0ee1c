"""Convolution layers. A linear layer is one too, with a 1x1 kernel on a 1x1 image."""

from dataclasses import replace
from math import prod, sqrt
from typing import Any

import numpy as np

from numbaconv import arrays, functional, options
from numbaconv.arguments import FULL, GRADIENTS, Geometry, conv_problem
from numbaconv.functional.explain import explain
from numbaconv.nn.layer import Activation, Description, Leaf, Parameter
from numbaconv.options import Ints, Modes, Padding
from numbaconv.problem import Shape

Seed = int | np.random.Generator | None


class _Weighted(Leaf):
    """He-initialised float32 weights, and a bias of zeros, applied by `conv2d`."""

    def __init__(self, weight_shape: Shape, bias: bool, seed: Seed, **geometry: Any) -> None:
        noise = np.random.default_rng(seed).standard_normal(weight_shape, np.float32)
        self.weight = Parameter(noise * sqrt(2 / prod(weight_shape[1:])))
        self.bias = Parameter(np.zeros(weight_shape[0], np.float32)) if bias else None
        self.geometry = geometry

    @property
    def _filters(self) -> np.ndarray:
        return self.weight.data

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        x = arrays.channels_last(x) if np.ndim(x) == 4 else x
        bias = self.bias and self.bias.data
        return self.kernels.conv2d(x, self._filters, bias, **self.geometry, **self.placement), x

    def backward(self, saved: Any, dy: np.ndarray, needs_input: bool = True) -> Any:
        wanted = needs_input, True, self.bias is not None
        needs = [name for name, is_wanted in zip(GRADIENTS, wanted, strict=True) if is_wanted]
        grads = self.kernels.conv2d_backward(
            dy, saved, self._filters, **self.geometry, **self.placement, needs=needs
        )
        self.weight.grad += grads.weight.reshape(self.weight.grad.shape)
        if self.bias:
            self.bias.grad += grads.bias
        return grads.input

    def describe(self, x: Activation) -> Description:
        inputs, filters = x.as_images(), self._filters
        forward = explain(functional.conv2d, inputs, filters, **self.geometry, **self.placement)
        problem = conv_problem(x.shape, filters.shape, *Geometry(**self.geometry))
        dtype = arrays.result_dtype(x.dtype, filters.dtype)
        y = x.through(problem.windows, problem.output_shape, dtype)
        backward = explain(
            functional.conv2d_backward,
            y.stand_in(),
            inputs,
            filters,
            **self.geometry,
            **self.placement,
        )
        bias_flops = y.size if self.bias else 0
        return Description(
            "conv",
            y,
            macs=problem.macs,
            flops=2 * problem.macs + bias_flops,
            backward_flops=4 * problem.macs + bias_flops,
            saved_bytes=x.nbytes,
            workspace_bytes=forward.workspace_bytes,
            backward_workspace_bytes=backward.workspace_bytes,
            algorithm=forward.algorithm,
        )


class Conv2d(_Weighted):
    """`numbaconv.conv2d` with weights of its own. A batch comes out channels-last."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Modes = "zeros",
        *,
        seed: Seed = None,
    ) -> None:
        options.integer("groups", groups, 1)
        for name, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
            if options.integer(name, channels, 1) % groups:
                raise ValueError(f"{name} must be a multiple of groups={groups}, got {channels}")
        options.integers("stride", stride, 2)
        options.integers("dilation", dilation, 2)
        options.padding(padding, 2)
        options.modes(padding_mode, 2)
        super().__init__(
            (out_channels, in_channels // groups, *options.integers("kernel_size", kernel_size, 2)),
            bias,
            seed,
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            padding_mode=padding_mode,
        )


class Linear(_Weighted):
    """`x @ weight.T + bias`, over the last axis of `x`."""

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, seed: Seed = None
    ) -> None:
        inputs = options.integer("in_features", in_features, 1)
        super().__init__((options.integer("out_features", out_features, 1), inputs), bias, seed)

    @property
    def _filters(self) -> np.ndarray:
        return self.weight.data[..., None, None]

    def forward(self, x: np.ndarray) -> tuple[np.ndarray, Any]:
        shape = np.shape(x)
        y, saved = super().forward(np.reshape(x, self._as_images(shape)))
        return y.reshape(*shape[:-1], y.shape[1]), (saved, shape)

    def backward(self, saved: Any, dy: np.ndarray, needs_input: bool = True) -> Any:
        images, shape = saved
        dy = FULL.read("dy", dy, (*shape[:-1], len(self.weight.data)))
        dx = super().backward(images, dy.reshape(len(images), dy.shape[-1], 1, 1), needs_input)
        return dx.reshape(shape) if needs_input else None

    def describe(self, x: Activation) -> Description:
        description = super().describe(Activation(self._as_images(x.shape), x.dtype, None))
        shape = (*x.shape[:-1], len(self.weight.data))
        return replace(description, kind="linear", output=description.output._replace(shape=shape))

    def _as_images(self, shape: Shape) -> Shape:
        features = self.weight.data.shape[1]
        if shape[-1:] != (features,):
            raise ValueError(f"x must have {features} features in its last axis, got {shape}")
        return (prod(shape[:-1]), features, 1, 1)
