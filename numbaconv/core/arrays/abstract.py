"""The kinds of array that pass through the library, beside NumPy's."""

import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

# A NumPy array, a CuPy array or an `AbstractArray`. They share an interface, but no base class.
Array: TypeAlias = Any


class AbstractArray:
    """An array with no data. The profiler sends these through a model, to see what would run."""

    memory: object  # shared with its views
    duplicate: Callable[[], Array]  # a copy that takes memory, but counts as no layer's work
    like: Callable[..., Array]  # (shape, strides, dtype): a new array with memory of its own
    with_strides: Callable[..., Array]  # (strides, [shape]): a view
    dry_run: Callable[..., None]  # (step, operands, results): records the step, and runs nothing


def on_gpu(value: Any) -> bool:
    """Whether this is a CuPy array. If CuPy was never imported, it cannot be one."""
    return type(value) is not np.ndarray and isinstance(
        value, getattr(sys.modules.get("cupy"), "ndarray", ())
    )


def is_dask(value: Any) -> bool:
    """Whether this is a Dask array. If Dask was never imported, it cannot be one."""
    return type(value) is not np.ndarray and isinstance(
        value, getattr(sys.modules.get("dask.array"), "Array", ())
    )
