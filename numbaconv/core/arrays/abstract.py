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
    duplicate: Callable[[], Any]  # a copy that takes memory, but counts as no layer's work
    like: Callable[..., Any]  # (shape, strides, dtype): a stand-in with memory of its own
    with_strides: Callable[..., Any]  # a view
    dry_run: Callable[..., None]  # (step, operands, results): takes note, in place of running


def on_gpu(value: Any) -> bool:
    """Whether this is a CuPy array. Whoever has one has imported CuPy."""
    return type(value) is not np.ndarray and isinstance(
        value, getattr(sys.modules.get("cupy"), "ndarray", ())
    )


def is_dask(value: Any) -> bool:
    """Whether this is a Dask array. Whoever has one has imported Dask."""
    return type(value) is not np.ndarray and isinstance(
        value, getattr(sys.modules.get("dask.array"), "Array", ())
    )
