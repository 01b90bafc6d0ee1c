"""Run kernels straight into PyTorch's memory, and record that for `functional/repeats.py`.

A recorded call allocates its results, and passes addresses to one compiled loop.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from numbaconv.core.arrays import Array
from numbaconv.cpu.runtime.replay import Unrecordable, record
from numbaconv.functional import repeats
from numbaconv.torch.tensors import CPU, PLAIN_TYPES, as_array, run_on

Tensors = Sequence[Tensor]
Outputs = Sequence[Tensor | None]  # `None` for one that was not asked for
Fill = Callable[[Sequence[Array]], None]  # writes the outputs that were


def _layout(x: Tensor) -> Hashable:
    return x.shape, x.stride(), x.dtype, x.device, x.is_neg(), x.requires_grad


repeats.LAYOUTS.update(dict.fromkeys(PLAIN_TYPES, _layout))


class TensorCall(ABC):
    """Some work on tensors. Its options are plain values, which say all else about it."""

    def __init__(self, options: Any, inputs: Tensors) -> None:
        self.inputs = inputs

    @abstractmethod
    def dense(self) -> Tensors:
        """The inputs, in the memory orders that the kernels are to get."""

    @abstractmethod
    def prepare(self, dense: Sequence[Array]) -> Fill:
        """Check the inputs, and plan."""

    @abstractmethod
    def allocate(self) -> Outputs:
        """By the same function that tells the compiler their strides."""

    @classmethod
    def run(cls, options: Any, inputs: Tensors, own: repeats.Histories | None = None) -> Outputs:
        device, args = inputs[0].device, (options, *inputs)
        return run_on(device, repeats.call, cls._run_afresh, args, {}, cls._make_repeat, own)

    @classmethod
    def _run_afresh(cls, options: Any, *inputs: Tensor) -> Outputs:
        call = cls(options, inputs)
        dense = call.dense()
        fill = call.prepare([*map(as_array, dense)])
        outputs = call.allocate()
        fill([as_array(each) for each in outputs if each is not None])
        return outputs

    @classmethod
    def _make_repeat(cls, _: object, args: tuple, __: dict, inputs: Tensors) -> repeats.Repeat:
        return cls(args[0], inputs).record()

    def record(self) -> repeats.Repeat:
        if not self.inputs[0].is_cpu:
            raise Unrecordable("a GPU's tensors")
        dense, outputs, count = self.dense(), self.allocate(), len(self.inputs)
        arrays = [as_array(each) for each in (*dense, *outputs) if each is not None]
        program = record(lambda both: self.prepare(both[:count])(both[count:]), arrays)
        copies = {
            number: _allocator(copy)
            for number, (original, copy) in enumerate(zip(self.inputs, dense, strict=True))
            if original.data_ptr() != copy.data_ptr()
        }
        allocators = [None if each is None else _allocator(each) for each in outputs]

        def replay(inputs: Tensors) -> Any:
            tensors = [*inputs]
            for number, allocate in copies.items():
                tensors[number] = allocate().copy_(tensors[number])
            outputs = [allocate and allocate() for allocate in allocators]
            addresses = [each.data_ptr() for each in tensors + outputs if each is not None]
            have_memory = 0 not in addresses  # autograd's zeros may have none
            return outputs if have_memory and program.run_at(*addresses) else NotImplemented

        return replay


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    return partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=CPU)
