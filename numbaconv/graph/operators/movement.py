"""Operators that rearrange values. A size is an option or, if it depends on a `shape`, an input."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Array, Format
from numbaconv.core.indexing import MODES, source_index
from numbaconv.core.problem import Shape
from numbaconv.functional import resizing
from numbaconv.graph.operators.context import Context, operator

Sizes = Sequence[int]
# The operators whose result may be their `x`, or a view of it.
VIEWS = {
    *("expect", "reshape", "flatten", "as_matrix", "squeeze", "unsqueeze", "transpose"),
    *("slice", "crop", "resize", "upsample"),
}


@operator
def expect(context: Context, x: Array, name: str, shape: Sequence[int | None], dtype: str) -> Array:
    """An input as its model declares it. An axis of `None` may have any length."""
    is_alike = x.ndim == len(shape) and all(map(lambda a, b: b in (None, a), x.shape, shape))
    if not is_alike:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape ({wanted}), got {x.shape}")
    form = Format(np.dtype(dtype), arrays.format_of(x).channels_last)
    return x if x.dtype == form.dtype else arrays.as_dense(x, form)


@operator
def shape(context: Context, x: Array, start: int = 0, end: int | None = None) -> np.ndarray:
    return np.array(x.shape[start:end], np.int64)


@operator
def reshape(context: Context, x: Array, shape: Sizes, allow_zero: bool = True) -> Array:
    """Unless it is to `allow_zero`, a size of zero keeps that axis of `x`."""
    sizes = [int(size if size or allow_zero else x.shape[axis]) for axis, size in enumerate(shape)]
    return x.reshape(tuple(sizes))


@operator
def flatten(context: Context, x: Array, start_dim: int, end_dim: int) -> Array:
    return x.reshape(flattened(x.shape, start_dim, end_dim))


def flattened(shape: Shape, start_dim: int, end_dim: int) -> Shape:
    start, end = (axis + len(shape) * (axis < 0) for axis in (start_dim, end_dim))
    if not 0 <= start <= end < len(shape):
        raise ValueError(f"x of shape {shape} has no axes {start_dim} to {end_dim} to flatten")
    return *shape[:start], prod(shape[start : end + 1]), *shape[end + 1 :]


@operator
def as_matrix(context: Context, x: Array, axis: int) -> Array:
    return x.reshape((prod(x.shape[:axis]), prod(x.shape[axis:])))


@operator
def squeeze(context: Context, x: Array, axes: Sizes | None = None) -> Array:
    return x.reshape(_outline(x).squeeze(None if axes is None else tuple(axes)).shape)


@operator
def unsqueeze(context: Context, x: Array, axes: Sizes) -> Array:
    return x.reshape(np.expand_dims(_outline(x), tuple(axes)).shape)


def _outline(x: Array) -> np.ndarray:
    return np.broadcast_to(0, x.shape)


@operator
def transpose(context: Context, x: Array, order: Sizes | None = None) -> Array:
    return x.T if order is None else x.transpose(order)


@operator
def slice_(
    context: Context,
    x: Array,
    starts: Sizes,
    ends: Sizes,
    axes: Sizes | None = None,
    steps: Sizes | None = None,
) -> Array:
    index = [slice(None)] * x.ndim
    for number, axis in enumerate(range(len(starts)) if axes is None else axes):
        step = 1 if steps is None else int(steps[number])
        start = max(int(starts[number]), -x.shape[axis])  # Python would not clamp it going backward
        index[axis] = slice(start, int(ends[number]), step)
    return x[tuple(index)]


@operator
def crop(context: Context, x: Array, like: Array, rank: int) -> Array:
    """The centre of `x`, as large as `like`, for a U-Net's skip connection."""
    return x[centre_of(x.shape, like.shape, rank)]


def centre_of(whole: Shape, part: Shape, rank: int) -> tuple:
    """An index. `rank` counts the spatial axes that the layers around it assume, if any."""
    if len(whole) < rank + 2:
        raise ValueError(f"SkipConcat needs a batch, (batch, channels, ...), got {whole}")
    sizes = list(zip(whole[2:], part[2:], strict=False))
    if len(whole) != len(part) or whole[0] != part[0] or any(a < b for a, b in sizes):
        raise ValueError(
            f"a batch of shape {whole} cannot be cropped to join the body's result, of shape {part}"
        )
    return ..., *(slice((a - b) // 2, (a + b) // 2) for a, b in sizes)


@operator
def concat(context: Context, axis: int, **numbered: Array) -> Array:
    parts = [*numbered.values()]
    first, axis = parts[0], axis % parts[0].ndim
    if len({(part.ndim, *part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}) > 1:
        shapes = ", ".join(str(part.shape) for part in parts)
        raise ValueError(f"arrays of shapes {shapes} cannot be joined along axis {axis}")
    shape = *first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :]
    dtype = arrays.result_dtype(*(part.dtype for part in parts))
    y, start = arrays.empty_beside(first, shape, Format(dtype, channels_last=True)), 0
    for part in parts:
        y.swapaxes(0, axis)[start : start + part.shape[axis]] = part.swapaxes(0, axis)
        start += part.shape[axis]
    return y


@operator
def pad(
    context: Context,
    x: Array,
    pads: Sizes,
    mode: str = "zeros",
    value: float = 0,
    axes: Sizes | None = None,
) -> Array:
    """`pads` has each axis' padding before, and then each one's after. A negative one crops."""
    sides = np.zeros((2, x.ndim), int)
    sides[:, slice(None) if axes is None else list(axes)] = np.reshape(pads, (2, -1))
    cuts, (before, after) = (-sides).clip(0).T.tolist(), sides.clip(0).tolist()
    x = x[tuple(slice(a, max(size - b, 0)) for size, (a, b) in zip(x.shape, cuts, strict=True))]
    spans = [*zip(before, x.shape, after, strict=True)]
    y = arrays.empty_beside(x, tuple(map(sum, spans)), Format(x.dtype, channels_last=True))
    y[tuple(slice(start, start + length) for start, length, _ in spans)] = x
    for axis, (start, length, end) in enumerate(spans):
        lines = y.swapaxes(0, axis)
        if mode == "zeros":
            lines[:start] = lines[start + length :] = value
            continue
        for position in *range(-start, 0), *range(length, length + end):
            pixel = start + source_index(position, length, MODES[mode])
            lines[start + position : start + position + 1] = lines[pixel : pixel + 1]
    return y


@operator
def resize(
    context: Context,
    x: Array,
    coordinates: str,
    rounding: str | None,
    sizes: Sizes | None = None,
    scales: Sequence[float] | None = None,
    axes: Sizes | None = None,
) -> Array:
    """To new `sizes`, or by `scales`: for the given `axes`, or else for all."""
    given = scales if sizes is None else sizes
    assert given is not None
    every: list = [1.0] * x.ndim if sizes is None else [*x.shape]
    for axis, value in zip(range(x.ndim) if axes is None else axes, given, strict=True):
        every[axis] = float(value) if sizes is None else int(value)
    sizes, scales = (None, every) if sizes is None else (every, None)
    samplings = resizing.samplings_for(x.shape, sizes, scales, coordinates, rounding)
    return resizing.resize(x, samplings, device=context.device)


@operator
def upsample(context: Context, x: Array, **options: Any) -> Array:
    """`resize`, with the options of `nn.Upsample`."""
    return resizing.resize(x, resizing.image_samplings(x.shape, **options), device=context.device)
