"""View PyTorch's tensors as arrays, and run kernels where PyTorch would run its own."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from numbaconv.core.arrays import Array, at_address, dense_steps
from numbaconv.cpu.runtime.threads import NUMBAS_POOL, Result, Team, on_team, openmp_runner
from numbaconv.dispatch import find_device
from numbaconv.torch import internals

DTYPES = {
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
    torch.float16: np.dtype(np.float16),
    torch.bfloat16: np.dtype(ml_dtypes.bfloat16),
}
PLAIN_TYPES = Tensor, torch.nn.Parameter
CPU = torch.device("cpu")
LEGACY_STREAM = 1  # CUDA's own handle for PyTorch's default stream


def unsupported(tensor: Any) -> str | None:
    """What about this tensor the kernels cannot take, if anything."""
    if not isinstance(tensor, Tensor):
        return f"a {type(tensor).__name__}"
    if tensor.dtype not in DTYPES:
        return str(tensor.dtype)
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_meta):
        return f"the device {tensor.device.type}"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "sparse, nested or oneDNN tensors"
    return None


def is_light_subclass(value: Any) -> bool:
    """Whether it only wraps an ordinary tensor's functions, as MONAI's `MetaTensor` does."""
    is_subclass = isinstance(value, Tensor) and type(value) not in PLAIN_TYPES
    return is_subclass and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__


def without_subclass(value: Any) -> Any:
    """A subclass may give a tensor's methods other arguments, or other meanings."""
    return Tensor.as_subclass(value, Tensor) if is_light_subclass(value) else value


def as_array(tensor: Tensor) -> Array:
    """A NumPy or CuPy array on the same memory. Call this inside `run_on`, and keep the tensor.

    `Tensor.numpy` would forbid resizing the tensor's storage ever after, which FSDP relies on.
    """
    dtype = DTYPES.get(tensor.dtype, np.dtype(np.int64))
    if tensor.is_cuda:
        bits = tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor
        return sys.modules["cupy"].from_dlpack(bits.detach()).view(dtype)
    strides = tuple(step * dtype.itemsize for step in tensor.stride())
    return at_address(tensor.data_ptr(), tuple(tensor.shape), strides, dtype)


def prefers_channels_last(*tensors: Tensor) -> bool:
    """Whether PyTorch takes any of these for channels-last. It has no such order in 1-D."""
    return any(map(internals.is_channels_last, tensors))


def axis_order(ndim: int, channels_last: bool) -> list[int]:
    """The axes, from the outermost in memory to the innermost."""
    return [0, *range(2, ndim), 1] if channels_last else [*range(ndim)]


def empty_in_order(like: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    order = axis_order(len(shape), channels_last)
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)


def as_dense(tensor: Tensor, channels_last: bool | None = None) -> Tensor:
    """`tensor` or a copy, in the given order or else its nearest.

    The result shows that order even in the strides of its axes of length one.
    """
    if channels_last is None:
        channels_last = prefers_channels_last(tensor)
    steps = dense_steps(tuple(tensor.shape), channels_last)
    axes = zip(tensor.shape, tensor.stride(), steps, strict=True)
    is_dense = all(size == 1 or given == step for size, given, step in axes)
    # Some gradients are zeros with no memory, and a view can be negated only by a flag.
    if not (is_dense and tensor.data_ptr()) or tensor.is_neg():
        return tensor.new_empty_strided(tensor.shape, steps).copy_(tensor)
    return tensor if tensor.stride() == steps else tensor.as_strided(tensor.shape, steps)


def run_on(device: torch.device, work: Callable[..., Result], *arguments: Any) -> Result:
    """`work(*arguments)`, with its kernels on PyTorch's threads or on its stream."""
    if device == CPU or device.type != "cuda":  # the first test is much quicker
        return on_team(_pytorchs_team(torch.get_num_threads()), work, *arguments)
    with _pytorchs_stream(device):
        return work(*arguments)


@cache
def _pytorchs_team(threads: int) -> Team:
    """PyTorch's threads spin while they wait for work, so any others would compete with them.

    `torchrun` and `DataLoader` share out the cores by lowering their count, so obey that too.
    """
    if sys.platform != "linux":
        return Team(NUMBAS_POOL, threads)
    return Team(openmp_runner(internals.extension_module()), threads)


@contextmanager
def _pytorchs_stream(device: torch.device) -> Iterator[None]:
    """With one stream in both libraries, DLPack adds no wait, and freed memory is safe to reuse."""
    find_device(str(device))  # says why, if CuPy or the compiler is missing
    cuda = sys.modules["cupy"].cuda

    def allocate(size: int) -> Any:
        """Scratch comes from PyTorch, whose cache may hold all the GPU's free memory."""
        owner = torch.empty(size, dtype=torch.uint8, device=device)
        memory = cuda.UnownedMemory(owner.data_ptr(), size, owner, device.index)
        return cuda.MemoryPointer(memory, 0)

    # PyTorch calls its default stream 0, which CuPy can be set to read as "one for each thread".
    handle = torch.cuda.current_stream(device).cuda_stream or LEGACY_STREAM
    with (
        torch.cuda.device(device),
        cuda.Device(device.index),
        cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle))),
        cuda.using_allocator(allocate),
    ):
        yield
