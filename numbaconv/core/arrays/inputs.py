"""Read a user's input as an array, or say why it cannot be used."""

from math import isnan
from typing import Any

import numpy as np

from numbaconv.core.arrays.abstract import AbstractArray, Array, on_gpu
from numbaconv.core.arrays.dtypes import is_bfloat16


def as_array(name: str, value: Any) -> np.ndarray:
    """View `value` as a plain array of real numbers, or say why it is not one."""
    if type(value) is not np.ndarray and not on_gpu(value) and not isinstance(value, AbstractArray):
        if hasattr(value, "__cuda_array_interface__"):
            raise TypeError(f"{name} is on a GPU but is no CuPy array; pass cupy.asarray({name})")
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array; pass {name}.filled(value) instead")
        if hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None:
            raise TypeError(
                f"{name} is backed by Dask, and would be loaded whole; pass {name}.compute() if it "
                "fits in memory. Only conv, max_pool and avg_pool work chunk by chunk, on an x "
                "that is a dask.array.Array"
            )
        try:
            value = np.asarray(value)
        except (ValueError, TypeError, RuntimeError) as error:
            raise TypeError(f"{name} cannot be read as a NumPy array: {error}") from None
    if (value.dtype.kind not in "fiub" or value.itemsize > 8) and not is_bfloat16(value.dtype):
        raise TypeError(
            f"{name} must hold booleans, integers or floats of up to 64 bits, got {value.dtype}"
        )
    return value


def check_dask(name: str, value: Array) -> Array:
    """Check that a Dask array can be worked on chunk by chunk. Nothing is computed."""
    if not hasattr(value, "__dask_layers__"):
        raise TypeError(f"{name} is an array expression; turn off Dask's array.query-planning")
    if not isinstance(value._meta, np.ndarray) or isinstance(value._meta, np.ma.MaskedArray):
        raise TypeError(
            f"{name} must have plain NumPy chunks, got {type(value._meta).__name__}; "
            f"convert them with {name}.map_blocks"
        )
    as_array(name, value._meta)
    if any(map(isnan, value.shape)):
        raise ValueError(
            f"{name} has chunks of unknown size (shape {value.shape}); "
            f"call {name}.compute_chunk_sizes() first"
        )
    return value
