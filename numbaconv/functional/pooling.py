"""Max, average, adaptive and global pooling, forward and backward."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from numbaconv.core import arrays, options
from numbaconv.core.arguments import (
    Form,
    check_windows,
    read_adaptive_pool,
    read_global_pool,
    read_indices,
    read_pool,
)
from numbaconv.core.arrays import Format
from numbaconv.core.device import Device
from numbaconv.core.options import Ints, OutputSize, Padding
from numbaconv.core.problem import PoolProblem
from numbaconv.core.task import Pass
from numbaconv.dispatch import CPU, find_device
from numbaconv.functional import lazy
from numbaconv.functional.call import Call, Step, kernel

INDEX = np.dtype(np.int64)


def _average(
    device: Device,
    algorithm: str,
    out: np.ndarray | None,
    x: np.ndarray,
    form: Form,
    problem: PoolProblem,
) -> Call[np.ndarray]:
    dtype = arrays.result_dtype(x.dtype)
    if arrays.is_dask(x):
        job = lazy.Job(device.name, algorithm, Pass.AVERAGE, problem, (dtype,))
        return lazy.call(job, [x], form, out)
    result = Format(dtype, arrays.format_of(x).channels_last)
    shape = problem.output_shape
    target = form.read_out(out, shape, result.dtype, [x])
    step = Step(device, algorithm, Pass.AVERAGE, problem, [x], shape, (result,), target)
    return Call([step], lambda: form.finish(step.run()[0], out))


def _maximum(
    device: Device,
    algorithm: str,
    out: np.ndarray | None,
    return_indices: bool,
    x: np.ndarray,
    form: Form,
    problem: PoolProblem,
) -> Call[Any]:
    with_indices = options.flag("return_indices", return_indices)
    if arrays.is_dask(x):
        dtypes = (arrays.native_dtype(x.dtype), INDEX)[: 1 + with_indices]
        job = lazy.Job(device.name, algorithm, Pass.MAX, problem, dtypes)
        return lazy.call(job, [x], form, out)
    result, shape = arrays.format_of(x), problem.output_shape
    results = (result, result._replace(dtype=INDEX)) if with_indices else (result,)
    target = form.read_out(out, shape, result.dtype, [x])
    step = Step(device, algorithm, Pass.MAX, problem, [x], shape, results, target)

    def run() -> Any:
        values, *indices = step.run()
        values = form.finish(values, out)
        return (values, form.finish(indices[0], None)) if indices else values

    return Call([step], run)


def _average_backward(
    device: Device, algorithm: str, dy: ArrayLike, x: np.ndarray, form: Form, problem: PoolProblem
) -> Call[np.ndarray]:
    dy = form.read("dy", dy, problem.output_shape)
    return _gradient(device, algorithm, Pass.AVERAGE_INPUT, [dy], x, form, problem)


def _maximum_backward(
    device: Device,
    algorithm: str,
    dy: ArrayLike,
    indices: ArrayLike | None,
    x: np.ndarray,
    form: Form,
    problem: PoolProblem,
) -> Call[np.ndarray]:
    dy = form.read("dy", dy, problem.output_shape)
    if indices is None:
        return _gradient(device, algorithm, Pass.MAX_INPUT, [dy, x], x, form, problem)
    operands = [dy, read_indices(indices, form, problem)]
    if device is not CPU and isinstance(x, np.ndarray):  # the CPU's kernels notice by themselves
        check_windows(operands[1], problem)
    return _gradient(device, algorithm, Pass.MAX_ROUTE, operands, x, form, problem)


def _gradient(
    device: Device,
    algorithm: str,
    pass_: Pass,
    operands: list[np.ndarray],
    x: np.ndarray,
    form: Form,
    problem: PoolProblem,
) -> Call[np.ndarray]:
    dtype = arrays.result_dtype(operands[0].dtype, x.dtype)
    result = Format(dtype, arrays.format_of(x).channels_last)
    step = Step(device, algorithm, pass_, problem, operands, x.shape, (result,))
    return Call([step], lambda: form.restore(step.run()[0]))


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
) -> Call[Any]:
    """{N}-D max pooling. `stride` defaults to `kernel_size`.

    The first of equal maxima wins, and a NaN beats every number. With `return_indices`, also
    returns where each maximum lies, as a flat index into the spatial axes. A Dask array `x` gives
    lazy Dask arrays.
    """
    place = find_device(device, x, out)
    pool = read_pool(rank, x, kernel_size, stride, padding, dilation, ceil_mode, takes_dask=True)
    return _maximum(place, algorithm, out, return_indices, *pool)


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
    return _maximum_backward(place, algorithm, dy, indices, *pool)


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
    pool = read_pool(
        rank,
        x,
        kernel_size,
        stride,
        padding,
        dilation,
        ceil_mode,
        count_include_pad,
        divisor_override,
        takes_dask=True,
    )
    return _average(place, algorithm, out, *pool)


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
    pool = read_pool(
        rank,
        x,
        kernel_size,
        stride,
        padding,
        dilation,
        ceil_mode,
        count_include_pad,
        divisor_override,
    )
    return _average_backward(place, algorithm, dy, *pool)


def adaptive_max_pool(
    rank: int,
    x: ArrayLike,
    output_size: OutputSize,
    return_indices: bool = False,
    *,
    out: np.ndarray | None = None,
    device: str | None = None,
    algorithm: str = "auto",
) -> Call[Any]:
    """{N}-D max pooling to `output_size`, in which `None` keeps the length of an axis."""
    place = find_device(device, x, out)
    pool = read_adaptive_pool(rank, x, output_size)
    return _maximum(place, algorithm, out, return_indices, *pool)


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
    return _maximum_backward(place, algorithm, dy, indices, *pool)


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
    return _average(place, algorithm, out, *pool)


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
    return _average_backward(place, algorithm, dy, *pool)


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
    return _maximum(place, algorithm, out, False, *pool)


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
    return _maximum_backward(place, algorithm, dy, indices, *pool)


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
    return _average(place, algorithm, out, *pool)


def global_avg_pool_backward(
    rank: int, dy: ArrayLike, x: ArrayLike, *, device: str | None = None, algorithm: str = "auto"
) -> Call[np.ndarray]:
    """The input gradient of `global_avg_pool{N}d`."""
    place = find_device(device, dy, x)
    pool = read_global_pool(rank, x)
    return _average_backward(place, algorithm, dy, *pool)


max_pool1d = kernel(max_pool, 1)
max_pool2d = kernel(max_pool, 2)
max_pool3d = kernel(max_pool, 3)
max_pool1d_backward = kernel(max_pool_backward, 1)
max_pool2d_backward = kernel(max_pool_backward, 2)
max_pool3d_backward = kernel(max_pool_backward, 3)
avg_pool1d = kernel(avg_pool, 1)
avg_pool2d = kernel(avg_pool, 2)
avg_pool3d = kernel(avg_pool, 3)
avg_pool1d_backward = kernel(avg_pool_backward, 1)
avg_pool2d_backward = kernel(avg_pool_backward, 2)
avg_pool3d_backward = kernel(avg_pool_backward, 3)
adaptive_max_pool1d = kernel(adaptive_max_pool, 1)
adaptive_max_pool2d = kernel(adaptive_max_pool, 2)
adaptive_max_pool3d = kernel(adaptive_max_pool, 3)
adaptive_max_pool1d_backward = kernel(adaptive_max_pool_backward, 1)
adaptive_max_pool2d_backward = kernel(adaptive_max_pool_backward, 2)
adaptive_max_pool3d_backward = kernel(adaptive_max_pool_backward, 3)
adaptive_avg_pool1d = kernel(adaptive_avg_pool, 1)
adaptive_avg_pool2d = kernel(adaptive_avg_pool, 2)
adaptive_avg_pool3d = kernel(adaptive_avg_pool, 3)
adaptive_avg_pool1d_backward = kernel(adaptive_avg_pool_backward, 1)
adaptive_avg_pool2d_backward = kernel(adaptive_avg_pool_backward, 2)
adaptive_avg_pool3d_backward = kernel(adaptive_avg_pool_backward, 3)
global_max_pool1d = kernel(global_max_pool, 1)
global_max_pool2d = kernel(global_max_pool, 2)
global_max_pool3d = kernel(global_max_pool, 3)
global_max_pool1d_backward = kernel(global_max_pool_backward, 1)
global_max_pool2d_backward = kernel(global_max_pool_backward, 2)
global_max_pool3d_backward = kernel(global_max_pool_backward, 3)
global_avg_pool1d = kernel(global_avg_pool, 1)
global_avg_pool2d = kernel(global_avg_pool, 2)
global_avg_pool3d = kernel(global_avg_pool, 3)
global_avg_pool1d_backward = kernel(global_avg_pool_backward, 1)
global_avg_pool2d_backward = kernel(global_avg_pool_backward, 2)
global_avg_pool3d_backward = kernel(global_avg_pool_backward, 3)
