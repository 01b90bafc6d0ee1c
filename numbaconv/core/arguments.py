"""Turn the arguments of a public call into a problem. The kernels and the reference share this."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from numbaconv.core import options
from numbaconv.core.arrays import Array, as_array, check_dask, check_out, is_dask
from numbaconv.core.options import Ints, Modes, OutputSize, Padding, ParsedPadding
from numbaconv.core.problem import STRAY_INDICES, ConvProblem, PoolProblem, Shape
from numbaconv.core.window import AdaptiveWindow, Window


class ConvGeometry(NamedTuple):
    """The options of a convolution, as the caller gave them."""

    stride: Ints = 1
    padding: Padding = 0
    dilation: Ints = 1
    groups: int = 1
    padding_mode: Modes = "zeros"
    transposed: bool = False
    output_padding: Ints = 0


class ConvGradients(NamedTuple):
    """The gradients of a convolution; those that were not asked for are `None`."""

    input: Array = None
    weight: Array = None
    bias: Array = None


Maxima: TypeAlias = Any  # what a max pool returns: an array, or a pair of it and the indices
GRADIENTS = ConvGradients._fields
CHANNELS_FIRST = (
    "Channels go first, before the spatial axes: if x has them last, as a photograph does, "
    "pass np.moveaxis(x, -1, {axis})"
)


class ImplicitAxes(NamedTuple):
    """The axes of `(batch, channels, *spatial)` that the caller's arrays lack.

    Kernels need them all, so they are added to the operands and removed from the results.
    """

    omitted: int  # in front: none, the batch, or batch and channels
    collapsed: int = 0  # at the end of a result: the spatial axes of a global pool

    def expand(self, array: np.ndarray) -> np.ndarray:
        return array[(None,) * self.omitted] if self.omitted else array

    def restore(self, array: np.ndarray) -> np.ndarray:
        return array[(0,) * self.omitted + (...,)] if self.omitted else array

    def read(self, name: str, value: Any, full_shape: Shape) -> np.ndarray:
        """Check an array that is shaped like the forward result, and give it all its axes."""
        array, expected = as_array(name, value), self._result_shape(full_shape)
        if array.shape != expected:
            raise ValueError(
                f"{name} must have the shape of the forward result, {expected}, got {array.shape}"
            )
        return self._expand_result(array)

    def read_out(
        self, out: Any, full_shape: Shape, dtype: np.dtype, inputs: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        if out is None:
            return []
        return [self._expand_result(check_out(out, self._result_shape(full_shape), dtype, *inputs))]

    def finish(self, result: np.ndarray, out: np.ndarray | None) -> np.ndarray:
        """What a forward call returns: `out` itself if it was given, or else the result."""
        if out is not None:
            return out
        return self.restore(result[(...,) + (0,) * self.collapsed] if self.collapsed else result)

    @property
    def of_weight(self) -> "ImplicitAxes":
        return self if self is BARE else FULL

    def _result_shape(self, full_shape: Shape) -> Shape:
        return full_shape[self.omitted : len(full_shape) - self.collapsed]

    def _expand_result(self, array: np.ndarray) -> np.ndarray:
        return self.expand(array[(...,) + (None,) * self.collapsed] if self.collapsed else array)


FULL, UNBATCHED, BARE = _BY_OMITTED = ImplicitAxes(0), ImplicitAxes(1), ImplicitAxes(2)


class ConvInput(NamedTuple):
    """The checked arguments of a convolution. The arrays and the shape have all their axes."""

    x: np.ndarray
    weight: np.ndarray
    implicit: ImplicitAxes
    problem: ConvProblem
    y_shape: Shape


class PoolInput(NamedTuple):
    """The checked arguments of a pooling. `x` has all its axes."""

    x: np.ndarray
    implicit: ImplicitAxes
    problem: PoolProblem

    def read_dy(self, value: Any) -> np.ndarray:
        return self.implicit.read("dy", value, self.problem.output_shape)


def read_input(rank: int, value: Any, takes_dask: bool = False) -> tuple[np.ndarray, ImplicitAxes]:
    """Return `x` shaped `(batch, channels, *spatial)`, and which of those axes it lacked."""
    x = check_dask("x", value) if takes_dask and is_dask(value) else as_array("x", value)
    omitted = rank + 2 - x.ndim
    if not 0 <= omitted <= (2 if rank < 3 else 1):
        spatial = ("length", "height, width", "depth, height, width")[rank - 1]
        bare = f" or a bare ({spatial})" if rank < 3 else ""
        raise ValueError(
            f"x must have shape (batch, channels, {spatial}), (channels, {spatial}){bare}, "
            f"got {x.shape}"
        )
    if 0 in x.shape[-rank - 1 :]:
        raise ValueError(f"x has shape {x.shape}, but only its batch axis may be empty")
    implicit = _BY_OMITTED[omitted]
    return implicit.expand(x), implicit


def read_weight(rank: int, value: Any, implicit: ImplicitAxes) -> np.ndarray:
    weight = as_array("weight", value)
    ndim = rank if implicit is BARE else rank + 2
    if weight.ndim != ndim or weight.size == 0:
        reason = "for an x with no channel axis" if implicit is BARE else "(two of them channels)"
        message = f"weight must have {ndim} non-empty axes {reason}, got {weight.shape}"
        if implicit is not BARE and weight.ndim < ndim:
            message += ". " + CHANNELS_FIRST.format(axis=-rank - 1)
            if weight.ndim == rank:
                message += (
                    ". To filter each channel alone with this kernel, also pass "
                    "np.tile(weight, (channels" + ", 1" * (rank + 1) + ")) and groups=channels"
                )
        raise ValueError(message)
    return implicit.of_weight.expand(weight)


def read_bias(value: Any, channels: int) -> np.ndarray:
    bias = as_array("bias", value)
    if bias.ndim > 1 or bias.size != channels:
        raise ValueError(
            f"bias must have shape ({channels},), one value per output channel, got {bias.shape}"
        )
    return bias if bias.ndim == 1 else bias.reshape(channels)


def read_indices(value: Any, pool: PoolInput) -> np.ndarray:
    indices = pool.implicit.read("indices", value, pool.problem.output_shape)
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, got {indices.dtype}")
    return indices


def check_range(indices: np.ndarray, problem: PoolProblem) -> None:
    # Seen as unsigned, a negative index is huge, so one pass checks both ends.
    pixels = prod(problem.lengths)
    if indices.astype(np.int64, copy=False).view(np.uint64).max(initial=0) >= pixels:
        raise ValueError(
            f"indices must be between 0 and {pixels - 1}, "
            f"got values from {indices.min()} to {indices.max()}"
        )


def check_windows(indices: np.ndarray, problem: PoolProblem) -> None:
    """Check that each index lies in the window of its own output."""
    check_range(indices, problem)
    positions = np.unravel_index(indices.astype(np.int64), problem.lengths)
    outputs = np.indices(problem.output_shape[2:], sparse=True)
    for window, length, position, output in zip(
        problem.windows, problem.lengths, positions, outputs, strict=True
    ):
        if not window.covers(output, position, length).all():
            raise ValueError(STRAY_INDICES)


def read_conv(
    rank: int, x: Any, weight: Any, geometry: ConvGeometry, takes_dask: bool = False
) -> ConvInput:
    x, implicit = read_input(rank, x, takes_dask)
    weight = read_weight(rank, weight, implicit)
    problem = conv_problem(x.shape, weight.shape, *geometry)
    shape = problem.input_shape if geometry.transposed else problem.output_shape
    return ConvInput(x, weight, implicit, problem, shape)


@options.memoized
def conv_problem(
    x_shape: Shape,
    weight_shape: Shape,
    stride: Ints,
    padding: Padding,
    dilation: Ints,
    groups: int,
    padding_mode: Modes,
    transposed: bool,
    output_padding: Ints,
) -> ConvProblem:
    batch, channels, *lengths = x_shape
    filters, filter_channels, *sizes = weight_shape
    rank, groups = len(lengths), options.integer("groups", groups, 1)
    strides = options.integers("stride", stride, rank)
    dilations = options.integers("dilation", dilation, rank)
    extras = options.integers("output_padding", output_padding, rank, 0)
    sides, modes = options.padding(padding, rank), options.modes(padding_mode, rank)
    expected = filters if transposed else filter_channels * groups
    if channels != expected:
        raise ValueError(
            f"weight of shape {weight_shape} with groups={groups} needs x to have "
            f"{expected} channels, got {channels} (shape {x_shape}). "
            + CHANNELS_FIRST.format(axis=-rank - 1)
        )
    windows = []
    for axis, length in enumerate(lengths):
        window = Window(sizes[axis], strides[axis], dilations[axis], mode=modes[axis])
        if transposed:
            window = _pad_transposed(window, sides, axis, length, extras[axis])
            lengths[axis] = window.input_size(length)
        else:
            window = _pad(window, sides, axis, length)
        windows.append(window)
    return ConvProblem(
        batch, filter_channels * groups, filters, tuple(lengths), tuple(windows), groups
    )


def read_pool(rank: int, x: Any, *window_options: Any, takes_dask: bool = False) -> PoolInput:
    """`window_options` are the arguments of `pool_problem` after the shape."""
    x, implicit = read_input(rank, x, takes_dask)
    return PoolInput(x, implicit, pool_problem(x.shape, *window_options))


def read_adaptive_pool(rank: int, x: Any, output_size: OutputSize) -> PoolInput:
    x, implicit = read_input(rank, x)
    return PoolInput(x, implicit, adaptive_problem(x.shape, output_size))


def read_global_pool(rank: int, x: Any) -> PoolInput:
    pool = read_adaptive_pool(rank, x, 1)
    return pool._replace(implicit=pool.implicit._replace(collapsed=rank))


@options.memoized
def pool_problem(
    x_shape: Shape,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Padding,
    dilation: Ints,
    ceil_mode: bool,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> PoolProblem:
    batch, channels, *lengths = x_shape
    rank, ceil_mode = len(lengths), options.flag("ceil_mode", ceil_mode)
    sizes = options.integers("kernel_size", kernel_size, rank)
    strides = options.pool_strides(stride, sizes)
    dilations, sides = options.integers("dilation", dilation, rank), options.padding(padding, rank)
    windows = []
    for axis, length in enumerate(lengths):
        window = Window(sizes[axis], strides[axis], dilations[axis], ceil_mode=ceil_mode)
        windows.append(_pad(window, sides, axis, length))
    return PoolProblem(
        batch,
        channels,
        tuple(lengths),
        tuple(windows),
        options.flag("count_include_pad", count_include_pad),
        divisor if divisor is None else _divisor(divisor),
    )


@options.memoized
def adaptive_problem(x_shape: Shape, output_size: OutputSize) -> PoolProblem:
    batch, channels, *lengths = x_shape
    sizes = options.per_axis("output_size", output_size, len(lengths))
    windows = tuple(
        AdaptiveWindow(length if size is None else options.integer("output_size", size, 1))
        for size, length in zip(sizes, lengths, strict=True)
    )
    return PoolProblem(batch, channels, tuple(lengths), windows)


def _divisor(value: int) -> int:
    if options.integer("divisor_override", value, -options.LARGEST) == 0:
        raise ValueError("divisor_override must be a non-zero integer or None, got 0")
    return int(value)


def _pad(window: Window, padding: ParsedPadding, axis: int, length: int) -> Window:
    if not isinstance(padding, str):
        return window._replace(before=padding[axis][0], after=padding[axis][1])
    if padding == "same":
        return window.padded_same(length)
    return window._replace(before=window.span - 1) if padding == "causal" else window


def _pad_transposed(
    window: Window, padding: ParsedPadding, axis: int, length: int, extra: int
) -> Window:
    """Pad `window` so that its `input_size(length)` is the length of the transposed result."""
    limit = 1 if padding == "same" else max(window.stride, window.dilation)
    if extra >= limit:
        rule = '0 with padding="same"' if padding == "same" else "less than stride or dilation"
        raise ValueError(f"output_padding must be {rule}, got {extra} on spatial axis {axis}")
    window = _pad(window, padding, axis, length * window.stride)
    if padding == "same":
        extra = length * window.stride - window.input_size(length)
    window = window._replace(after=window.after - extra)
    if window.input_size(length) < 1:
        raise ValueError(
            f"padding {padding} crops away the whole result along spatial axis {axis}, which is "
            f"{window.input_size(length) + window.before + window.after + extra} long without it"
        )
    return window
