"""Batch and group normalisation."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from numbaconv.core import arrays, options
from numbaconv.core.arrays import Array
from numbaconv.core.formulas import activations, arithmetic, batch_norm
from numbaconv.core.task import Epilogue
from numbaconv.functional import group_norm
from numbaconv.graph.nodes import Graph, Name
from numbaconv.graph.operators.elementwise import add_batch_norm
from numbaconv.nn.fusible import FusibleLayer
from numbaconv.nn.layer import Kept, Layer
from numbaconv.nn.parameter import Parameter

STATISTICS = "running_mean", "running_var", "num_batches_tracked"


class BatchNormKept(NamedTuple):
    x: Array
    mean: Array  # of each channel, as are the next two
    inverse: Array  # of the standard deviation
    scale: Array  # `inverse` times the weight
    uses_batch: bool  # whether the statistics are those of `x`
    weight: Parameter | None
    bias: Parameter | None


class BatchNorm(FusibleLayer):
    """Gives each channel a mean of `bias` and a standard deviation of `weight`.

    Training uses the batch's statistics and keeps running averages of them, which inference uses.
    """

    kind = "batch_norm"
    ndims: tuple[int, ...]
    fewest_values = 2  # a single value is its own mean, so every input would give the same result
    _members: ClassVar = {"weight": Parameter | None, "bias": Parameter | None}

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        self.num_features = channels = options.integer("num_features", num_features, 1)
        self.eps = options.number("eps", eps)
        self.momentum = None if momentum is None else options.number("momentum", momentum, 1)
        affine = options.flag("affine", affine)
        self.weight = Parameter(np.ones(channels, np.float32)) if affine else None
        has_bias = options.flag("bias", bias) and affine
        self.bias = Parameter(np.zeros(channels, np.float32)) if has_bias else None
        if options.flag("track_running_stats", track_running_stats):
            self.buffers = STATISTICS
            self.running_mean: Array = np.zeros(channels, np.float32)
            self.running_var: Array = np.ones(channels, np.float32)
            self.num_batches_tracked: Array = np.zeros((), np.int64)

    def __setattr__(self, name: str, value: Any) -> None:
        """Statistics are copied, since training writes to them. `+=` assigns the same array."""
        if name in STATISTICS:
            if name not in self.buffers:
                raise AttributeError(f"{name} needs a layer made with track_running_stats=True")
            if value is not vars(self).get(name):
                value = arrays.copy_of(self.kernels.read(name, value))
        super().__setattr__(name, value)

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        if x.ndim not in self.ndims or x.shape[1] != self.num_features:
            raise ValueError(
                f"{type(self).__name__} needs x to have {' or '.join(map(str, self.ndims))} axes, "
                f"with {self.num_features} channels along the second, got {x.shape}"
            )
        x = arrays.channels_last(x) if x.ndim > 2 else x
        uses_batch = self.is_training or not self.buffers
        if uses_batch:
            mean, variance = self._measure(x)
        else:
            dtype = arrays.sum_dtype(arrays.result_dtype(x.dtype, self.running_mean.dtype))
            mean, variance = self.running_mean.astype(dtype), self.running_var.astype(dtype)
        inverse = 1 / np.sqrt(variance + self.eps)
        scale = inverse * self.weight.data if self.weight else inverse
        shift = self.bias.data if self.bias else arrays.zeros_like(mean, mean.dtype)
        kept = BatchNormKept(x, mean, inverse, scale, uses_batch, self.weight, self.bias)
        coefficients = mean, scale, shift
        if then.activation is not activations.relu:
            y = self.kernels.apply(batch_norm.normalise, [x], coefficients)
            return self.kernels.finish(y, then, in_place=True), kept
        if then.addend is None:
            return self.kernels.apply(batch_norm.normalise_relu, [x], coefficients), kept
        operands = x, then.addend
        return self.kernels.apply(batch_norm.normalise_add_relu, operands, coefficients), kept

    def _measure(self, x: Array) -> tuple[Array, Array]:
        """Mean and variance, in two passes so that a large mean does not swamp the variance."""
        count = x.size // self.num_features
        if count < self.fewest_values:
            raise ValueError(
                f"batch statistics need more than one value per channel, got x of shape {x.shape}"
            )
        mean = self.kernels.channel_sums(arithmetic.identity, 1, [x])[0] / count
        squares = self.kernels.channel_sums(batch_norm.squared_deviation, 1, [x], [mean])[0]
        if self.buffers:
            self.num_batches_tracked += 1
            share = 1 / self.num_batches_tracked if self.momentum is None else self.momentum
            self.running_mean += share * (mean - self.running_mean)
            self.running_var += share * (squares / max(count - 1, 1) - self.running_var)
        return mean, squares / count

    def _backward(self, kept: BatchNormKept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        x, mean, inverse, scale = kept.x, kept.mean, kept.inverse, kept.scale
        total, product = self.kernels.channel_sums(batch_norm.normalise_sums, 2, [dy, x], [mean])
        if kept.weight:
            kept.weight.add_gradient(product * inverse)
        if kept.bias:
            kept.bias.add_gradient(total)
        if not needs_input:
            return None
        if kept.uses_batch:  # through the statistics, each element also moves all the others
            count = x.size // x.shape[1]
            coefficients = mean, scale, total / count, product * inverse * inverse / count
            dx = self.kernels.apply(batch_norm.normalise_gradient, [dy, x], coefficients)
        else:
            dx = self.kernels.apply(arithmetic.multiply, [dy], [scale])
        return self.kernels.finish(dx, then, in_place=True)

    def _add_to(self, graph: Graph, x: Name) -> Name:
        if not self.buffers:  # it measures each batch
            return Layer.add_to(self, graph, x)
        roles = "weight", "bias", "running_mean", "running_var"
        stored = self._constants_in(graph, *roles)
        return add_batch_norm(graph, x, [*map(stored.get, roles)], self.eps, ndims=self.ndims)


class BatchNorm1d(BatchNorm):
    ndims = 2, 3


class BatchNorm2d(BatchNorm):
    ndims = (4,)


class BatchNorm3d(BatchNorm):
    ndims = (5,)


class GroupNormKept(NamedTuple):
    x: Array
    groups: int
    statistics: group_norm.Statistics
    factors: Array | None  # a copy of the weight's values
    weight: Parameter | None
    bias: Parameter | None


class GroupNorm(FusibleLayer):
    """Normalises each group of channels of each image, in training and in inference alike."""

    kind = "group_norm"
    _members: ClassVar = {"weight": Parameter | None, "bias": Parameter | None}

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
    ) -> None:
        self.num_groups = groups = options.integer("num_groups", num_groups, 1)
        self.num_channels = channels = options.integer("num_channels", num_channels, 1)
        if channels % groups:
            raise ValueError(
                f"num_channels must be a multiple of num_groups={groups}, got {channels}"
            )
        self.eps, affine = options.number("eps", eps), options.flag("affine", affine)
        self.weight = Parameter(np.ones(channels, np.float32)) if affine else None
        has_bias = options.flag("bias", bias) and affine
        self.bias = Parameter(np.zeros(channels, np.float32)) if has_bias else None

    def _forward(self, x: Array, then: Epilogue) -> tuple[Array, Kept]:
        x, groups = arrays.channels_last(x) if x.ndim > 2 else x, self.num_groups
        factors, shift = (
            self.weight and arrays.copy_of(self.weight.data),
            self.bias and self.bias.data,
        )
        y, statistics = group_norm.normalise(self.kernels, x, groups, self.eps, factors, shift)
        kept = GroupNormKept(x, groups, statistics, factors, self.weight, self.bias)
        return self.kernels.finish(y, then, in_place=True), kept

    def _backward(self, kept: GroupNormKept, dy: Array, needs_input: bool, then: Epilogue) -> Array:
        forward = kept.x, kept.groups, kept.factors, kept.statistics
        dx, *gradients = group_norm.gradients(self.kernels, dy, *forward)
        for parameter, gradient in zip((kept.weight, kept.bias), gradients, strict=True):
            if parameter:
                parameter.add_gradient(gradient)
        return self.kernels.finish(dx, then, in_place=True)

    def _add_to(self, graph: Graph, x: Name) -> Name:
        weights = self._constants_in(graph, "weight", "bias")
        return graph.add("group_norm", {"x": x, **weights}, groups=self.num_groups, eps=self.eps)
