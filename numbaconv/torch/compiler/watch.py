"""Notice when weights change, without reading them.

A tensor's version misses writes through `.data`, and batch norm's to its statistics. But PyTorch
can mark a storage as copy-on-write, and clears that mark whenever anything gets ready to write.
With no other owner nothing is ever copied, so the mark is free.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from numbaconv.torch.tensors import as_array

STAMP = "numbaconv_stamp"  # of a storage: a new object for each time that it was marked


class Watch:
    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._copies = {
            number: bytes(_memory_of(weight))
            for number, weight in enumerate(weights)
            if not _mark(weight)
        }
        self._stamps = self._read_stamps(weights)

    def sees_change(self, weights: Sequence[Tensor]) -> bool:
        """Compared with the weights that it was made with, which had the same layouts."""
        return self._read_stamps(weights) != self._stamps or not all(
            copy.startswith(_memory_of(weights[number])) for number, copy in self._copies.items()
        )

    @staticmethod
    def _read_stamps(weights: Sequence[Tensor]) -> list[tuple | None]:
        return [
            (getattr(each.untyped_storage(), STAMP, None), each.storage_offset())
            if torch._C._is_cow_tensor(each)
            else None
            for each in weights
        ]


def _mark(weight: Tensor) -> bool:
    """False if NumPy, another process or a file may write to its memory, unseen by PyTorch."""
    storage = weight.untyped_storage()
    if not storage.resizable() or storage.is_shared():
        return False
    if not (torch._C._is_cow_tensor(weight) and hasattr(storage, STAMP)):
        try:
            torch._lazy_clone(weight.detach())
        except RuntimeError:  # its memory is not from PyTorch's own allocator
            return False
        setattr(storage, STAMP, object())
    return True


def _memory_of(weight: Tensor) -> memoryview:
    return as_array(weight).ravel("K").view("u1").data
