"""View PyTorch's tensors as arrays, and run kernels where PyTorch would run its own."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numba
import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from numbaconv.core.arrays import Array, dense_steps
from numbaconv.cpu.runtime.threads import Result, at_most, thread_count
from numbaconv.dispatch import find_device

DTYPES = torch.float32, torch.float64, torch.float16, torch.bfloat16
LEGACY_STREAM = 1  # CUDA's own handle for PyTorch's default stream


def as_array(tensor: Tensor) -> Array:
    """A NumPy or CuPy array on the same memory. Call this inside `run_on`."""
    if tensor.dtype is torch.bfloat16:  # NumPy has no such type of its own
        return as_array(tensor.view(torch.int16)).view(ml_dtypes.bfloat16)
    tensor = tensor.detach()
    return sys.modules["cupy"].from_dlpack(tensor) if tensor.is_cuda else tensor.numpy()


def order_of(*tensors: Tensor) -> torch.memory_format:
    """The order that PyTorch gives a result of these: channels-last, if any of them is."""
    orders = map(suggest_memory_format, tensors)
    plain = torch.contiguous_format
    return next((order for order in orders if order != plain), plain)


def in_order(tensor: Tensor, order: torch.memory_format) -> Tensor:
    """A dense `tensor` that shows this order even in the strides of its axes of length one."""
    steps = dense_steps(tuple(tensor.shape), order != torch.contiguous_format)
    if tensor.stride() == steps:
        return tensor
    return tensor.contiguous(memory_format=order).as_strided(tensor.shape, steps)


def threads_compete() -> bool:
    """Only Numba's OpenMP layer shares PyTorch's threads, which spin while they wait for work."""
    several = min(thread_count(), torch.get_num_threads()) > 1
    return several and numba.threading_layer() != "omp"


def run_on(device: torch.device, work: Callable[[], Result]) -> Result:
    if device.type == "cuda":
        with _pytorchs_stream(device):
            return work()
    # `torchrun` and `DataLoader` share out the cores by lowering PyTorch's count, so obey it.
    return at_most(torch.get_num_threads(), work)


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
