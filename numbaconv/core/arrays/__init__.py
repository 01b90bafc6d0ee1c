"""Arrays: their element types, memory orders, devices, and dense copies."""

from numbaconv.core.arrays.abstract import AbstractArray, Array, is_dask, on_gpu
from numbaconv.core.arrays.dtypes import (
    is_bfloat16,
    is_float,
    native_dtype,
    result_dtype,
    sum_dtype,
)
from numbaconv.core.arrays.inputs import as_array, check_dask
from numbaconv.core.arrays.layout import (
    CACHE_LINE,
    Format,
    Layout,
    dense_steps,
    format_for,
    format_of,
    is_aligned,
    is_dense,
    is_usable,
    pitched_format,
)
from numbaconv.core.arrays.outputs import check_out, may_overlap
from numbaconv.core.arrays.placement import (
    arange_beside,
    as_dense,
    at_address,
    beside,
    channels_last,
    copy_of,
    device_of,
    empty,
    empty_beside,
    empty_like,
    flat,
    full_beside,
    span,
    to_gpu,
    to_host,
    zeros_like,
)
