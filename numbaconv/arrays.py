"""Arrays as people have them: element types, memory orders, and clean copies."""

import mmap
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from ctypes import addressof, c_char
from functools import lru_cache
from math import isnan, prod
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

CACHE_LINE = 64

Layout = tuple[tuple[int, ...], tuple[int, ...], np.dtype]  # an array's shape, strides and type


class Format(NamedTuple):
    """How a dense array is stored."""

    dtype: np.dtype
    channels_last: bool = False


class StandIn:
    """An array with no data. The profiler sends these through a model, to see what would run."""

    memory: object  # shared with its views
    duplicate: Callable[[], Any]  # a copy that takes memory, but counts as no layer's work
    like: Callable[..., Any]  # (shape, strides, dtype): a stand-in with memory of its own
    with_strides: Callable[..., Any]  # a view
    rehearse: Callable[..., None]  # (step, operands, results): takes note, in place of running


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


def is_bfloat16(dtype: np.dtype) -> bool:
    """Whether this is the type from `ml_dtypes`, which to NumPy is no kind of float."""
    return dtype.kind == "V" and dtype.name == "bfloat16"


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or is_bfloat16(dtype)


def as_array(name: str, value: Any) -> np.ndarray:
    """View `value` as a plain array of real numbers, or say why it is not one."""
    if type(value) is not np.ndarray and not on_gpu(value) and not isinstance(value, StandIn):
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


def check_dask(name: str, value: Any) -> Any:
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


@lru_cache(maxsize=1024)
def dense_steps(shape: tuple[int, ...], channels_last: bool, unit: int = 1) -> tuple[int, ...]:
    """The distance between neighbours along each axis of a dense array."""
    steps = [0] * len(shape)
    for axis in _innermost_first(len(shape), channels_last):
        steps[axis] = unit
        unit *= max(shape[axis], 1)
    return tuple(steps)


def format_of(array: np.ndarray) -> Format:
    """The format of `array`, or of its clean copy if it needs one."""
    return format_for((array.shape, array.strides, array.dtype))


def is_clean(array: np.ndarray, form: Format) -> bool:
    """Whether kernels can use `array` as it is, as an array of this format."""
    return is_aligned(array) and is_dense((array.shape, array.strides, array.dtype), form)


def is_aligned(array: Any) -> bool:
    """A GPU faults on a 16-byte access that does not start on 16 bytes."""
    return array.data.ptr % 16 == 0 if on_gpu(array) else array.flags.aligned


def flat(array: Any) -> Any:
    """A one-dimensional view of a dense array, in memory order."""
    return _view_on_gpu(array, (array.size,), None) if on_gpu(array) else array.ravel("K")


def clean(array: np.ndarray, form: Format) -> np.ndarray:
    """`array` itself if it has this format, otherwise a copy that has."""
    if is_clean(array, form):
        return array
    copy = empty_beside(array, array.shape, form)
    copy[...] = array
    return copy


def empty_beside(neighbour: Any, shape: tuple[int, ...], form: Format) -> np.ndarray:
    """A new array on the same device as `neighbour`."""
    if isinstance(neighbour, StandIn):
        strides = dense_steps(shape, form.channels_last, form.dtype.itemsize)
        return neighbour.like(shape, strides, form.dtype)
    if not on_gpu(neighbour):
        return empty(shape, form)
    with neighbour.device:
        try:
            memory = sys.modules["cupy"].empty(prod(shape), form.dtype)
        except MemoryError:
            raise _too_large(shape, form.dtype, "GPU") from None
    return _view_on_gpu(memory, shape, dense_steps(shape, form.channels_last, form.dtype.itemsize))


def empty(shape: tuple[int, ...], form: Format) -> np.ndarray:
    """A new array that starts on a cache line, so that no vector straddles two."""
    dtype, channels_last = form
    size = prod(shape) * dtype.itemsize
    try:
        memory = np.empty(size + CACHE_LINE, np.uint8)
    except (MemoryError, ValueError):
        raise _too_large(shape, dtype, "machine") from None
    offset = -addressof(c_char.from_buffer(memory.data)) % CACHE_LINE
    strides = dense_steps(shape, channels_last, dtype.itemsize)
    return np.ndarray(shape, dtype, memory, offset, strides)


def channels_last(x: ArrayLike) -> np.ndarray:
    """Return `x`, shaped `(batch, channels, *spatial)`, with the channels innermost in memory.

    This is the order in which the kernels are fastest, and their results keep it.
    """
    array: Any = as_array("x", x)
    if array.ndim < 3:
        raise ValueError(f"x must have shape (batch, channels, *spatial), got {array.shape}")
    form = Format(format_of(array).dtype, channels_last=True)
    with device_of(array):
        array = clean(array, form)
    # An axis of length one can have any stride, and with one channel only that shows the order.
    strides = dense_steps(array.shape, True, array.itemsize)
    if array.strides == strides:
        return array
    if isinstance(array, StandIn):
        return array.with_strides(strides)
    view: Any = _view_on_gpu if on_gpu(array) else np.lib.stride_tricks.as_strided
    return view(array, array.shape, strides)


def empty_like(array: Any, dtype: np.dtype) -> Any:
    """A new array with the shape, memory order and device of `array`."""
    return empty_beside(array, array.shape, Format(dtype, format_of(array).channels_last))


def copy_of(array: Any) -> Any:
    """A dense copy with the memory order and device of `array`."""
    if isinstance(array, StandIn):
        return array.duplicate()
    copy = empty_like(array, array.dtype)
    with device_of(array):
        copy[...] = array
    return copy


def zeros_like(array: Any, dtype: np.dtype) -> Any:
    zeros = empty_like(array, dtype)
    with device_of(array):
        zeros[...] = 0
    return zeros


def device_of(array: Any) -> AbstractContextManager:
    """CuPy computes and copies on the current GPU, so make that the array's own."""
    return array.device if on_gpu(array) else nullcontext()


def arange_beside(neighbour: Any, count: int, dtype: type) -> Any:
    """`arange`, made on the device of `neighbour`, with no copy from the host."""
    if isinstance(neighbour, StandIn):
        return empty_beside(neighbour, (count,), Format(np.dtype(dtype)))
    with device_of(neighbour):
        return (sys.modules["cupy"] if on_gpu(neighbour) else np).arange(count, dtype=dtype)


def to_host(array: Any) -> Any:
    return array.get() if on_gpu(array) else array


def to_gpu(array: Any, number: int) -> Any:
    """`array` itself if it is on this GPU, otherwise a copy there in the same memory order."""
    if isinstance(array, StandIn) or (on_gpu(array) and array.device.id == number):
        return array
    cupy, form = sys.modules["cupy"], format_of(array)
    with cupy.cuda.Device(number):
        memory = cupy.asarray(flat(clean(to_host(array), form)), blocking=True)
    strides = dense_steps(array.shape, form.channels_last, form.dtype.itemsize)
    return _view_on_gpu(memory, array.shape, strides)


def beside(neighbour: Any, array: Any) -> Any:
    """`array`, moved to the device of `neighbour` if it is elsewhere."""
    return to_gpu(array, neighbour.device.id) if on_gpu(neighbour) else to_host(array)


def check_out(out: Any, shape: tuple[int, ...], dtype: np.dtype, *inputs: np.ndarray) -> np.ndarray:
    """Check that a result of this shape and type can be written to `out`."""
    is_numpy = isinstance(out, np.ndarray) and not isinstance(out, np.ma.MaskedArray)
    if is_dask(out):
        raise TypeError("out is a Dask array, which cannot be written to; leave it out")
    if not is_numpy and not on_gpu(out):
        raise TypeError(f"out must be a NumPy or CuPy array, got {type(out).__name__}")
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}, got {out.shape}")
    if out.dtype.newbyteorder("=") != dtype:
        raise TypeError(f"out must have dtype {dtype}, got {out.dtype}")
    if is_numpy and not out.flags.writeable:
        raise ValueError("out is read-only; pass a writable array")
    if _overlaps_itself(out):
        raise ValueError(f"out has strides {out.strides}, whose cells overlap; pass a plain array")
    # CuPy's exact test would wait for the GPU, so there the arrays' address ranges must be apart.
    overlaps = np.shares_memory if is_numpy else may_overlap
    if any(overlaps(out, array) for array in inputs):
        raise ValueError("out shares memory with an input; pass a separate array")
    if is_numpy and any(_overwrites_in_file(out, array) for array in inputs):
        raise ValueError(
            "out shares memory with an input: they map the same bytes of one file; "
            "pass a separate array"
        )
    return np.asarray(out) if is_numpy else out


def may_overlap(first: Any, second: Any) -> bool:
    """Whether the address ranges of two arrays meet."""
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return np.may_share_memory(first, second)
    if isinstance(first, StandIn) and isinstance(second, StandIn):
        return first.memory is second.memory
    if not (on_gpu(first) and on_gpu(second) and first.size and second.size):
        return False
    start, stop = _extent(first.shape, first.strides, first.itemsize)
    other_start, other_stop = _extent(second.shape, second.strides, second.itemsize)
    return start - other_stop < second.data.ptr - first.data.ptr < stop - other_start


@lru_cache(maxsize=1024)
def _extent(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """Where an array's bytes start and stop, counted from its first element."""
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(each, 0) for each in reaches), sum(max(each, 0) for each in reaches) + itemsize


def _overwrites_in_file(out: np.ndarray, array: np.ndarray) -> bool:
    """Two mappings of one file lie at different addresses, so compare their places in the file."""
    written = _memmap_under(out)
    if written is None or written.mode == "c" or (read := _memmap_under(array)) is None:
        return False
    paths = [each.filename for each in (written, read) if each.filename is not None]
    if len(paths) < 2:
        return False
    is_one_file = (
        os.path.samefile(*paths) if all(map(os.path.exists, paths)) else paths[0] == paths[1]
    )
    return is_one_file and np.shares_memory(_in_file(out, written), _in_file(array, read))


def _memmap_under(array: Any) -> np.memmap | None:
    """The whole `np.memmap` that `array` is a view of, if any."""
    while array is not None:
        base = getattr(array, "base", None)
        if isinstance(array, np.memmap) and isinstance(base, mmap.mmap):
            return array
        array = base
    return None


def _in_file(view: np.ndarray, whole: np.memmap) -> np.ndarray:
    """An array, never to be read, whose addresses follow the view's offsets in its file."""
    offset = whole.offset + view.ctypes.data - whole.ctypes.data
    interface = view.__array_interface__ | {"data": (mmap.PAGESIZE + offset, True)}  # not null
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _view_on_gpu(array: Any, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> Any:
    return sys.modules["cupy"].ndarray(shape, array.dtype, array.data, strides)


def _too_large(shape: tuple[int, ...], dtype: np.dtype, owner: str) -> ValueError:
    return ValueError(
        f"a {dtype} array of shape {shape} takes {prod(shape) * dtype.itemsize / 2**30:,.0f} GiB, "
        f"more than this {owner} can allocate; check the options, or work in smaller pieces"
    )


def _innermost_first(ndim: int, channels_last: bool) -> list[int]:
    axes = list(reversed(range(ndim)))
    return [1, *axes[:-2], 0] if channels_last and ndim > 2 else axes


@lru_cache(maxsize=1024)
def format_for(layout: Layout) -> Format:
    shape, strides, dtype = layout
    native = native_dtype(dtype)
    if len(shape) < 3 or strides[1] == 0:
        return Format(native)
    spatial = [axis for axis in range(2, len(shape)) if shape[axis] > 1 and strides[axis]]
    if not spatial:  # the order shows only in the strides written on axes of length one
        return Format(native, shape[1] > 1 and strides[-1] == shape[1] * strides[1])
    batch = [0] if shape[0] > 1 and strides[0] else []
    steps = [abs(strides[axis]) for axis in (1, *reversed(spatial), *batch)]
    return Format(native, steps == sorted(steps))


@lru_cache(maxsize=1024)
def is_dense(layout: Layout, form: Format) -> bool:
    shape, strides, dtype = layout
    dense = dense_steps(shape, form.channels_last, dtype.itemsize)
    axes = zip(shape, strides, dense, strict=True)
    return dtype == form.dtype and all(size < 2 or stride == step for size, stride, step in axes)


def _overlaps_itself(array: np.ndarray) -> bool:
    reach = array.itemsize
    for stride, size in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if size > 1 and stride < reach:
            return array.size > 0
        reach += stride * (size - 1)
    return False
