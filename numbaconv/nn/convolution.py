"""Convolution layers. A linear layer is one too, with a 1x1 kernel on a 1x1 image."""

from math import prod, sqrt
from typing import Any, ClassVar, NamedTuple

import numpy as np

from numbaconv.core import arrays, options
from numbaconv.core.arrays import Array, Format
from numbaconv.core.options import Ints, Modes, Padding, Seed
from numbaconv.core.problem import Shape
from numbaconv.core.task import NO_EPILOGUE, Epilogue
from numbaconv.core.window import ceil_div
from numbaconv.graph.nodes import Graph, Name
from numbaconv.nn.fusible import FusibleLayer
from numbaconv.nn.layer import Kept, inferring
from numbaconv.nn.parameter import Parameter
from numbaconv.nn.saved import Opaque, copy_of_options


class Snapshot(NamedTuple):
    """A layer as `forward` found it. A user may edit the layer before `backward`."""

    weight: Parameter
    bias: Parameter | None
    filters: Array  # a copy of the weight's values
    options: dict[str, Any]


class Weighted(FusibleLayer):
    """He-initialised float32 weights and a bias of zeros, applied by a convolution kernel."""

    rank: int
    _members: ClassVar = {"weight": Parameter, "bias": Parameter | None}

    def __init__(self, shape: Shape, fan_in: int, biases: int, seed: Seed) -> None:
        noise = arrays.empty(shape, Format(np.dtype(np.float32)))
        np.random.default_rng(seed).standard_normal(dtype=np.float32, out=noise)
        noise *= sqrt(2 / fan_in)
        self.weight = Parameter(noise)
        self.bias = Parameter(np.zeros(biases, np.float32)) if biases else None

    @property
    def _function(self) -> str:
        return f"{self.kind}{self.rank}d"

    @property
    def _filters(self) -> Array:
        return self.weight.data

    @property
    def _options(self) -> dict[str, Any]:
        return {**self.geometry, "precision": self.precision}

    def _add_to(self, graph: Graph, x: Name) -> Name:
        weights = self._constants_in(graph, "weight", "bias")
        return graph.add(self.kind, {"x": x, **weights}, **self._options)

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        x = arrays.channels_last(x) if x.ndim == self.rank + 2 else x
        filters, settings = self._filters, self._options
        operands = x, filters, self.bias and self.bias.data
        y = self.kernels.call_then(then, self._function, *operands, **settings)
        if inferring.get():
            return y, None
        copies = arrays.copy_of(filters), copy_of_options(settings)
        return y, (x, Opaque(Snapshot(self.weight, self.bias, *copies)))

    def _backward(self, kept: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        x, hidden = kept
        snapshot: Snapshot = hidden.content
        weight, bias, settings = snapshot.weight, snapshot.bias, snapshot.options
        call = f"{self._function}_backward", dy, x, snapshot.filters
        needs = ("weight", "bias") if bias else ("weight",)
        _, dweight, dbias = self.kernels.call(*call, **settings, needs=needs)
        weight.add_gradient(dweight.reshape(dweight.shape[: weight.data.ndim]))
        if bias:
            bias.add_gradient(dbias.reshape(bias.data.shape))
        del dweight
        if not needs_input:
            return None
        return self.kernels.call_then(then, *call, **settings, needs=("input",))


class Convolution(Weighted):
    """What plain and transposed convolutions share."""

    def __init__(
        self, channels: tuple[int, int], kernel_size: Ints, bias: bool, seed: Seed, **geometry: Any
    ) -> None:
        groups = options.integer("groups", geometry["groups"], 1)
        for name, count in zip(("in_channels", "out_channels"), channels, strict=True):
            if options.integer(name, count, 1) % groups:
                raise ValueError(f"{name} must be a multiple of groups={groups}, got {count}")
        self.kernel_size = taps = options.integers("kernel_size", kernel_size, self.rank)
        strides = options.integers("stride", geometry["stride"], self.rank)
        options.integers("dilation", geometry["dilation"], self.rank)
        options.integers("output_padding", geometry.get("output_padding", 0), self.rank, 0)
        options.padding(geometry["padding"], self.rank)
        options.modes(geometry["padding_mode"], self.rank)
        self.in_channels, self.out_channels = inputs, outputs = channels
        if self.kind == "conv":
            shape, fan_in = (outputs, inputs // groups, *taps), prod(taps)
        else:  # an output meets only every `stride`-th tap
            shape, fan_in = (inputs, outputs // groups, *taps), prod(map(ceil_div, taps, strides))
        biases = outputs * options.flag("bias", bias)
        super().__init__(shape, fan_in * inputs // groups, biases, seed)
        self._set_geometry(**geometry)


class Conv(Convolution):
    kind = "conv"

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
        geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        channels = in_channels, out_channels
        super().__init__(channels, kernel_size, bias, seed, **geometry, padding_mode=padding_mode)


class ConvTranspose(Convolution):
    kind = "conv_transpose"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: Modes = "zeros",
        *,
        seed: Seed = None,
    ) -> None:
        geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        geometry |= {"output_padding": output_padding}
        channels = in_channels, out_channels
        super().__init__(channels, kernel_size, bias, seed, **geometry, padding_mode=padding_mode)


class Conv1d(Conv):
    """`numbaconv.conv1d` with weights of its own. A batch comes out channels-last."""

    rank = 1


class Conv2d(Conv):
    """`numbaconv.conv2d` with weights of its own. A batch comes out channels-last."""

    rank = 2


class Conv3d(Conv):
    """`numbaconv.conv3d` with weights of its own. A batch comes out channels-last."""

    rank = 3


class ConvTranspose1d(ConvTranspose):
    """`numbaconv.conv_transpose1d` with weights of its own. A batch comes out channels-last."""

    rank = 1


class ConvTranspose2d(ConvTranspose):
    """`numbaconv.conv_transpose2d` with weights of its own. A batch comes out channels-last."""

    rank = 2


class ConvTranspose3d(ConvTranspose):
    """`numbaconv.conv_transpose3d` with weights of its own. A batch comes out channels-last."""

    rank = 3


class Linear(Weighted):
    """`x @ weight.T + bias`, over the last axis of `x`."""

    kind, rank, _function = "linear", 2, "conv2d"

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, *, seed: Seed = None
    ) -> None:
        self.in_features = inputs = options.integer("in_features", in_features, 1)
        self.out_features = outputs = options.integer("out_features", out_features, 1)
        super().__init__((outputs, inputs), inputs, outputs * options.flag("bias", bias), seed)

    @property
    def _filters(self) -> Array:
        return self.weight.data[..., None, None]

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        features = self.weight.data.shape[1]
        if x.shape[-1:] != (features,):
            raise ValueError(f"x must have {features} features in its last axis, got {x.shape}")
        y, kept = super()._forward(_as_images(x), NO_EPILOGUE)
        y = y.reshape((*x.shape[:-1], y.shape[1]))
        return self.kernels.finish(y, then, in_place=True), (kept, x.shape)

    def _backward(self, kept: Kept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        as_convolution, shape = kept
        dx = super()._backward(as_convolution, _as_images(dy), needs_input, NO_EPILOGUE)
        return self.kernels.finish(dx.reshape(shape), then, in_place=True) if needs_input else None


def _as_images(rows: Array) -> Array:
    return rows.reshape((prod(rows.shape[:-1]), rows.shape[-1], 1, 1))
