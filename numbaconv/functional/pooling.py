"""Max, average, adaptive and global pooling, forward and backward."""

import numpy as np
from numpy.typing import ArrayLike

from numbaconv.core import arrays, options
from numbaconv.core.arguments import (
    FULL,
    Maxima,
    PoolInput,
    check_windows,
    read_adaptive_pool,
    read_global_pool,
    read_indices,
    read_pool,
)
from numbaconv.core.arrays import Format
from numbaconv.core.device import Device
from numbaconv.core.options import Ints, OutputSize, Padding
from numbaconv.core.task import Pass
from numbaconv.dispatch import CPU, find_device
from numbaconv.functional import lazy
from numbaconv.functional.call import Call, Step, kernels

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

INDEX = np.dtype(np.int64)


def _average(
    device: Device, algorithm: str, out: np.ndarray | None, pool: PoolInput
) -> Call[np.ndarray]:
    x, problem, implicit = pool.x, pool.problem, pool.implicit
    dtype = arrays.result_dtype(x.dtype)
    if arrays.is_dask(x):
        job = lazy.LazyJob(device.name, algorithm, Pass.AVERAGE, problem, (dtype,))
        return lazy.call(job, [x], implicit, out)
    result, shape = Format(dtype, arrays.format_of(x).channels_last), problem.output_shape
    target = implicit.read_out(out, shape, result.dtype, [x])
    step = Step(device, algorithm, Pass.AVERAGE, problem, [x], shape, (result,), target)
    return Call(
        [step], lambda: implicit.finish(step.run()[0], out), out is None and implicit == FULL
    )


def _maximum(
    device: Device, algorithm: str, out: np.ndarray | None, return_indices: bool, pool: PoolInput
) -> Call[Maxima]:
    x, problem, implicit = pool.x, pool.problem, pool.implicit
    with_indices = options.flag("return_indices", return_indices)
    if arrays.is_dask(x):
        dtypes = (arrays.native_dtype(x.dtype), INDEX)[: 1 + with_indices]
        job = lazy.LazyJob(device.name, algorithm, Pass.MAX, problem, dtypes)
        return lazy.call(job, [x], implicit, out)
    result, shape = arrays.format_of(x), problem.output_shape
    results = (result, result._replace(dtype=INDEX)) if with_indices else (result,)
    target = implicit.read_out(out, shape, result.dtype, [x])
    step = Step(device, algorithm, Pass.MAX, problem, [x], shape, results, target)

    def run() -> Maxima:
        values, *indices = step.run()
        values = implicit.finish(values, out)
        return (values, implicit.finish(indices[0], None)) if indices else values

    return Call([step], run, out is None and implicit == FULL and not with_indices)


def _average_backward(
    device: Device, algorithm: str, dy: ArrayLike, pool: PoolInput
) -> Call[np.ndarray]:
    return _gradient(device, algorithm, Pass.AVERAGE_INPUT, [pool.read_dy(dy)], pool)


def _maximum_backward(
    device: Device, algorithm: str, dy: ArrayLike, indices: ArrayLike | None, pool: PoolInput
) -> Call[np.ndarray]:
    dy = pool.read_dy(dy)
    if indices is None:
        return _gradient(device, algorithm, Pass.MAX_INPUT, [dy, pool.x], pool)
    indices = read_indices(indices, pool)
    # The CPU's kernels check them. To look at a GPU's arrays would mean waiting for it.
    if device is not CPU and isinstance(pool.x, np.ndarray):
        check_windows(indices, pool.problem)
    return _gradient(device, algorithm, Pass.MAX_ROUTE, [dy, indices], pool)


def _gradient(
    device: Device, algorithm: str, pass_: Pass, operands: list[np.ndarray], pool: PoolInput
) -> Call[np.ndarray]:
    dtype = arrays.result_dtype(operands[0].dtype, pool.x.dtype)
    result = Format(dtype, arrays.format_of(pool.x).channels_last)
    step = Step(device, algorithm, pass_, pool.problem, operands, pool.x.shape, (result,))
    return Call([step], lambda: pool.implicit.restore(step.run()[0]))


def max_pool(
    rank: int,
    x: ArrayLike,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    out: np.ndarray | None = None,
    device: str | None = None,
    algorithm: str = "auto",
) -> Call[Maxima]:
    """{N}-D max pooling. `stride` defaults to `kernel_size`.

    The first of equal maxima wins, and a NaN beats every number. With `return_indices`, also
    returns where each maximum lies, as a flat index into the spatial axes. A Dask array `x` gives
    lazy Dask arrays.
    """
    place = find_device(device, x, out)
    pool = read_pool(rank, x, kernel_size, stride, padding, dilation, ceil_mode, takes_dask=True)
    return _maximum(place, algorithm, out, return_indices, pool)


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
    device: str | None = None,
    algorithm: str = "auto",
) -> Call[np.ndarray]:
    """The input gradient of `max_pool{N}d`. The forward `indices` save a second search."""
    place = find_device(device, dy, x, indices)
    pool = read_pool(rank, x, kernel_size, stride, padding, dilation, ceil_mode)
    return _maximum_backward(place, algorithm, dy, indices, pool)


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
    out: np.ndarray | None = None,
    device: str | None = None,
    algorithm: str = "auto",
) -> Call[np.ndarray]:
    """{N}-D average pooling. `stride` defaults to `kernel_size`.

    A Dask array `x` gives a lazy Dask array.
    """
    place = find_device(device, x, out)
    window = kernel_size, stride, padding, dilation, ceil_mode
    pool = read_pool(rank, x, *window, count_include_pad, divisor_override, takes_dask=True)
    return _average(place, algorithm, out, pool)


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
    device: str | None = None,
    algorithm: str = "auto",
) -> Call[np.ndarray]:
    """The input gradient of `avg_pool{N}d`."""
    place = find_device(device, dy, x)
    window = kernel_size, stride, padding, dilation, ceil_mode
    pool = read_pool(rank, x, *window, count_include_pad, divisor_override)
    return _average_backward(place, algorithm, dy, pool)


def adaptive_max_pool(
    rank: int,
    x: ArrayLike,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    out: np.ndarray | None = None,
    device: str | None = None,
    algorithm: str = "auto",
) -> Call[Maxima]:
    """{N}-D max pooling to `output_size`, in which `None` keeps the length of an axis."""
    place = find_device(device, x, out)
    pool = read_adaptive_pool(rank, x, output_size)
    return _maximum(place, algorithm, out, return_indices, pool)


def adaptive_max_pool_backward(
    rank: int,
    dy: ArrayLike,
    x: ArrayLike,
    output_size: OutputSize,
    *,
    indices: ArrayLike | None = None,
    device: str | None = None,
    algorithm: str = "auto",
) -> Call[np.ndarray]:
    """The input gradient of `adaptive_max_pool{N}d`. The forward `indices` save a second search."""
    place = find_device(device, dy, x, indices)
    pool = read_adaptive_pool(rank, x, output_size)
    return _maximum_backward(place, algorithm, dy, indices, pool)


def adaptive_avg_pool(
    rank: int,
    x: ArrayLike,
    output_size: OutputSize,
    *,
    out: np.ndarray | None = None,
    device: str | None = None,
    algorithm: str = "auto",
) -> Call[np.ndarray]:
    """{N}-D average pooling to `output_size`, in which `None` keeps the length of an axis."""
    place = find_device(device, x, out)
    pool = read_adaptive_pool(rank, x, output_size)
    return _average(place, algorithm, out, pool)


def adaptive_avg_pool_backward(
    rank: int,
    dy: ArrayLike,
    x: ArrayLike,
    output_size: OutputSize,
    *,
    device: str | None = None,
    algorithm: str = "auto",
) -> Call[np.ndarray]:
    """The input gradient of `adaptive_avg_pool{N}d`."""
    place = find_device(device, dy, x)
    pool = read_adaptive_pool(rank, x, output_size)
    return _average_backward(place, algorithm, dy, pool)


def global_max_pool(
    rank: int,
    x: ArrayLike,
    *,
    out: np.ndarray | None = None,
    device: str | None = None,
    algorithm: str = "auto",
) -> Call[np.ndarray]:
    """The maximum of each channel over its {N}-D extent, shaped `(batch, channels)`."""
    place = find_device(device, x, out)
    pool = read_global_pool(rank, x)
    return _maximum(place, algorithm, out, False, pool)


def global_max_pool_backward(
    rank: int,
    dy: ArrayLike,
    x: ArrayLike,
    *,
    indices: ArrayLike | None = None,
    device: str | None = None,
    algorithm: str = "auto",
) -> Call[np.ndarray]:
    """The input gradient of `global_max_pool{N}d`."""
    place = find_device(device, dy, x, indices)
    pool = read_global_pool(rank, x)
    return _maximum_backward(place, algorithm, dy, indices, pool)


def global_avg_pool(
    rank: int,
    x: ArrayLike,
    *,
    out: np.ndarray | None = None,
    device: str | None = None,
    algorithm: str = "auto",
) -> Call[np.ndarray]:
    """The mean of each channel over its {N}-D extent, shaped `(batch, channels)`."""
    place = find_device(device, x, out)
    pool = read_global_pool(rank, x)
    return _average(place, algorithm, out, pool)


def global_avg_pool_backward(
    rank: int, dy: ArrayLike, x: ArrayLike, *, device: str | None = None, algorithm: str = "auto"
) -> Call[np.ndarray]:
    """The input gradient of `global_avg_pool{N}d`."""
    place = find_device(device, dy, x)
    pool = read_global_pool(rank, x)
    return _average_backward(place, algorithm, dy, pool)


max_pool1d, max_pool2d, max_pool3d = kernels(max_pool)
max_pool1d_backward, max_pool2d_backward, max_pool3d_backward = kernels(max_pool_backward)
avg_pool1d, avg_pool2d, avg_pool3d = kernels(avg_pool)
avg_pool1d_backward, avg_pool2d_backward, avg_pool3d_backward = kernels(avg_pool_backward)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = kernels(adaptive_max_pool)
adaptive_max_pool1d_backward, adaptive_max_pool2d_backward, adaptive_max_pool3d_backward = kernels(
    adaptive_max_pool_backward
)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = kernels(adaptive_avg_pool)
adaptive_avg_pool1d_backward, adaptive_avg_pool2d_backward, adaptive_avg_pool3d_backward = kernels(
    adaptive_avg_pool_backward
)
global_max_pool1d, global_max_pool2d, global_max_pool3d = kernels(global_max_pool)
global_max_pool1d_backward, global_max_pool2d_backward, global_max_pool3d_backward = kernels(
    global_max_pool_backward
)
global_avg_pool1d, global_avg_pool2d, global_avg_pool3d = kernels(global_avg_pool)
global_avg_pool1d_backward, global_avg_pool2d_backward, global_avg_pool3d_backward = kernels(
    global_avg_pool_backward
)
