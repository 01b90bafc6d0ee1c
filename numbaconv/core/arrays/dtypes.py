"""Element types: which one a result has, and which one its sums have."""

from functools import lru_cache

import numpy as np


def is_bfloat16(dtype: np.dtype) -> bool:
    """Whether this is the type from `ml_dtypes`, which NumPy does not count as a float."""
    return dtype.kind == "V" and dtype.name == "bfloat16"


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


@lru_cache(maxsize=256)
def result_dtype(*dtypes: np.dtype) -> np.dtype:
    """NumPy's promotion of the floating-point types; float64 if there is none."""
    floats = {*filter(is_float, dtypes)}
    if len(floats) == 1 and is_bfloat16(*floats):
        return floats.pop()
    sizes = [4 if is_bfloat16(dtype) else dtype.itemsize for dtype in floats]
    return np.dtype(f"f{max(sizes, default=8)}")


def native_dtype(dtype: np.dtype) -> np.dtype:
    """The same type in this machine's byte order."""
    return dtype if is_bfloat16(dtype) else np.dtype(f"{dtype.kind}{dtype.itemsize}")


def sum_dtype(result: np.dtype) -> np.dtype:
    """The type in which a result is accumulated."""
    return np.promote_types(result, np.float32)
