"""Pooling, one tap of every window at a time."""

from collections.abc import Iterator
from itertools import product
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from numbaconv.core.arguments import (
    Maxima,
    PoolInput,
    check_range,
    read_adaptive_pool,
    read_global_pool,
    read_indices,
    read_pool,
)
from numbaconv.core.arrays import Array
from numbaconv.core.options import Ints, OutputSize, Padding
from numbaconv.core.problem import PoolProblem
from numbaconv.core.ranks import for_each_rank
from numbaconv.core.window import AdaptiveWindow, Window

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool1d_backward",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool2d_backward",
    "adaptive_avg_pool3d",
    "adaptive_avg_pool3d_backward",
    "adaptive_max_pool1d",
    "adaptive_max_pool1d_backward",
    "adaptive_max_pool2d",
    "adaptive_max_pool2d_backward",
    "adaptive_max_pool3d",
    "adaptive_max_pool3d_backward",
    "avg_pool1d",
    "avg_pool1d_backward",
    "avg_pool2d",
    "avg_pool2d_backward",
    "avg_pool3d",
    "avg_pool3d_backward",
    "global_avg_pool1d",
    "global_avg_pool1d_backward",
    "global_avg_pool2d",
    "global_avg_pool2d_backward",
    "global_avg_pool3d",
    "global_avg_pool3d_backward",
    "global_max_pool1d",
    "global_max_pool1d_backward",
    "global_max_pool2d",
    "global_max_pool2d_backward",
    "global_max_pool3d",
    "global_max_pool3d_backward",
    "max_pool1d",
    "max_pool1d_backward",
    "max_pool2d",
    "max_pool2d_backward",
    "max_pool3d",
    "max_pool3d_backward",
]


def _axis_taps(window: Window | AdaptiveWindow, length: int) -> tuple[np.ndarray, ...]:
    """Indexed by `[tap, output]`: the position read, whether it is input, and whether it counts."""
    output = np.arange(window.output_size(length))
    if isinstance(window, AdaptiveWindow):
        start, stop = output * length // len(output), -(-(output + 1) * length // len(output))
        position = start + np.arange((stop - start).max())[:, None]
        return position, position < stop, position < stop
    position = output * window.stride + np.arange(window.size)[:, None] * window.dilation
    position -= window.before
    return position, (position >= 0) & (position < length), position < length + window.after


def _taps(problem: PoolProblem) -> Iterator[tuple[Array, Array, Array]]:
    """For each tap, what `_axis_taps` gives, over all outputs and with flat positions."""
    axes = [
        zip(*_axis_taps(*axis), strict=True)
        for axis in zip(problem.windows, problem.lengths, strict=True)
    ]
    for tap in product(*axes):
        position, is_input, counts = (
            np.meshgrid(*each, indexing="ij") for each in zip(*tap, strict=True)
        )
        index = np.ravel_multi_index(position, problem.lengths, mode="clip")
        yield index, np.all(is_input, axis=0), np.all(counts, axis=0)


def _divisors(problem: PoolProblem) -> np.ndarray | int:
    counted = (
        counts if problem.count_include_pad else inside for _, inside, counts in _taps(problem)
    )
    return problem.divisor or sum(counted)


def _planes(array: np.ndarray) -> np.ndarray:
    return array.reshape(*array.shape[:2], prod(array.shape[2:]))


def _search(problem: PoolProblem, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first largest value of each window, or its last NaN, and the index of that."""
    best, where = np.zeros(problem.output_shape, x.dtype), np.full(problem.output_shape, -1)
    for index, is_input, _ in _taps(problem):
        value = _planes(x)[..., index]
        wins = is_input & ((where < 0) | (value > best) | np.isnan(value))
        best, where = np.where(wins, value, best), np.where(wins, index, where)
    return best.astype(np.float64), where


@np.errstate(invalid="ignore", over="ignore")
def _average(pool: PoolInput) -> np.ndarray:
    total, planes = np.zeros(pool.problem.output_shape), _planes(pool.x)
    for index, is_input, _ in _taps(pool.problem):
        total += np.where(is_input, planes[..., index], 0)
    return pool.implicit.finish(total / _divisors(pool.problem), None)


@np.errstate(invalid="ignore", over="ignore")
def _average_backward(dy: ArrayLike, pool: PoolInput) -> np.ndarray:
    shares = pool.read_dy(dy).astype(np.float64) / _divisors(pool.problem)
    dx = np.zeros(pool.x.shape)
    for index, is_input, _ in _taps(pool.problem):
        np.add.at(_planes(dx).T, index[is_input], shares[..., is_input].T)
    return pool.implicit.restore(dx)


def _maximum(return_indices: bool, pool: PoolInput) -> Maxima:
    values, indices = (pool.implicit.finish(each, None) for each in _search(pool.problem, pool.x))
    return (values, indices) if return_indices else values


@np.errstate(invalid="ignore", over="ignore")
def _maximum_backward(dy: ArrayLike, indices: ArrayLike | None, pool: PoolInput) -> np.ndarray:
    dy, problem = pool.read_dy(dy), pool.problem
    where = _search(problem, pool.x)[1] if indices is None else read_indices(indices, pool)
    check_range(where, problem)
    image, channel = np.arange(problem.batch)[:, None, None], np.arange(problem.channels)[:, None]
    dx = np.zeros(pool.x.shape)
    np.add.at(_planes(dx), (image, channel, _planes(where)), _planes(dy).astype(np.float64))
    return pool.implicit.restore(dx)


def max_pool(
    rank: int,
    x: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Maxima:
    """`numbaconv.max_pool{N}d` in float64 NumPy."""
    pool = read_pool(rank, x, kernel_size, stride, padding, dilation, ceil_mode)
    return _maximum(return_indices, pool)


def max_pool_backward(
    rank: int,
    dy: ArrayLike,
    x: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    *,
    indices: ArrayLike | None = None,
) -> np.ndarray:
    """`numbaconv.max_pool{N}d_backward` in float64 NumPy."""
    pool = read_pool(rank, x, kernel_size, stride, padding, dilation, ceil_mode)
    return _maximum_backward(dy, indices, pool)


def avg_pool(
    rank: int,
    x: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Ints = 1,
) -> np.ndarray:
    """`numbaconv.avg_pool{N}d` in float64 NumPy."""
    window = kernel_size, stride, padding, dilation, ceil_mode
    pool = read_pool(rank, x, *window, count_include_pad, divisor_override)
    return _average(pool)


def avg_pool_backward(
    rank: int,
    dy: ArrayLike,
    x: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Ints = 1,
) -> np.ndarray:
    """`numbaconv.avg_pool{N}d_backward` in float64 NumPy."""
    window = kernel_size, stride, padding, dilation, ceil_mode
    pool = read_pool(rank, x, *window, count_include_pad, divisor_override)
    return _average_backward(dy, pool)


def adaptive_max_pool(
    rank: int, x: ArrayLike, output_size: OutputSize, return_indices: bool = False
) -> Maxima:
    """`numbaconv.adaptive_max_pool{N}d` in float64 NumPy."""
    return _maximum(return_indices, read_adaptive_pool(rank, x, output_size))


def adaptive_max_pool_backward(
    rank: int,
    dy: ArrayLike,
    x: ArrayLike,
    output_size: OutputSize,
    *,
    indices: ArrayLike | None = None,
) -> np.ndarray:
    """`numbaconv.adaptive_max_pool{N}d_backward` in float64 NumPy."""
    return _maximum_backward(dy, indices, read_adaptive_pool(rank, x, output_size))


def adaptive_avg_pool(rank: int, x: ArrayLike, output_size: OutputSize) -> np.ndarray:
    """`numbaconv.adaptive_avg_pool{N}d` in float64 NumPy."""
    return _average(read_adaptive_pool(rank, x, output_size))


def adaptive_avg_pool_backward(
    rank: int, dy: ArrayLike, x: ArrayLike, output_size: OutputSize
) -> np.ndarray:
    """`numbaconv.adaptive_avg_pool{N}d_backward` in float64 NumPy."""
    return _average_backward(dy, read_adaptive_pool(rank, x, output_size))


def global_max_pool(rank: int, x: ArrayLike) -> np.ndarray:
    """`numbaconv.global_max_pool{N}d` in float64 NumPy."""
    return _maximum(False, read_global_pool(rank, x))


def global_max_pool_backward(
    rank: int, dy: ArrayLike, x: ArrayLike, *, indices: ArrayLike | None = None
) -> np.ndarray:
    """`numbaconv.global_max_pool{N}d_backward` in float64 NumPy."""
    return _maximum_backward(dy, indices, read_global_pool(rank, x))


def global_avg_pool(rank: int, x: ArrayLike) -> np.ndarray:
    """`numbaconv.global_avg_pool{N}d` in float64 NumPy."""
    return _average(read_global_pool(rank, x))


def global_avg_pool_backward(rank: int, dy: ArrayLike, x: ArrayLike) -> np.ndarray:
    """`numbaconv.global_avg_pool{N}d_backward` in float64 NumPy."""
    return _average_backward(dy, read_global_pool(rank, x))


max_pool1d, max_pool2d, max_pool3d = for_each_rank(max_pool)
max_pool1d_backward, max_pool2d_backward, max_pool3d_backward = for_each_rank(max_pool_backward)
avg_pool1d, avg_pool2d, avg_pool3d = for_each_rank(avg_pool)
avg_pool1d_backward, avg_pool2d_backward, avg_pool3d_backward = for_each_rank(avg_pool_backward)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = for_each_rank(adaptive_max_pool)
adaptive_max_pool1d_backward, adaptive_max_pool2d_backward, adaptive_max_pool3d_backward = (
    for_each_rank(adaptive_max_pool_backward)
)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = for_each_rank(adaptive_avg_pool)
adaptive_avg_pool1d_backward, adaptive_avg_pool2d_backward, adaptive_avg_pool3d_backward = (
    for_each_rank(adaptive_avg_pool_backward)
)
global_max_pool1d, global_max_pool2d, global_max_pool3d = for_each_rank(global_max_pool)
global_max_pool1d_backward, global_max_pool2d_backward, global_max_pool3d_backward = for_each_rank(
    global_max_pool_backward
)
global_avg_pool1d, global_avg_pool2d, global_avg_pool3d = for_each_rank(global_avg_pool)
global_avg_pool1d_backward, global_avg_pool2d_backward, global_avg_pool3d_backward = for_each_rank(
    global_avg_pool_backward
)
