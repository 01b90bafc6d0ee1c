"""Run kernels straight into PyTorch's memory, and make a repeated call cheap.

As in `functional/repeats.py`, the first call with some layouts runs as usual, and the second is
recorded. Every later one allocates its results, and passes addresses to one compiled loop.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial

import numba
import torch
from torch import Tensor

from numbaconv.core.arrays import Array
from numbaconv.cpu.runtime.replay import Program, Unrecordable, record
from numbaconv.cpu.runtime.threads import at_most, thread_count
from numbaconv.torch.tensors import as_array, run_on

Tensors = Sequence[Tensor]
Outputs = Sequence[Tensor | None]  # `None` for one that was not asked for
Fill = Callable[[Sequence[Array]], None]  # writes the outputs that were
CPU = torch.device("cpu")


def key_of(inputs: Sequence[Tensor | None]) -> Hashable:
    """What must be the same for one `TensorCall` to serve again."""
    key = [torch.get_num_threads(), thread_count()]
    for each in inputs:
        if each is not None:
            key += each.shape, each.stride(), each.dtype, each.is_cpu
    return tuple(key)


class TensorCall(ABC):
    """Some work on inputs that always have the same `key_of`."""

    _runs = 0
    _replay: "Replay | None" = None

    @abstractmethod
    def dense(self, inputs: Tensors) -> Tensors:
        """The inputs, in the memory orders that the kernels are to get."""

    @abstractmethod
    def prepare(self, inputs: Sequence[Array]) -> Fill:
        """Check the inputs, and plan."""

    @abstractmethod
    def allocate(self, inputs: Tensors) -> Outputs: ...

    def __call__(self, inputs: Tensors) -> Outputs:
        outputs = self._replay and self._replay.run(inputs)
        return outputs or run_on(inputs[0].device, partial(self._run, inputs))

    def _run(self, inputs: Tensors) -> Outputs:
        given = self.dense(inputs)
        operands = [*map(as_array, given)]
        fill = self.prepare(operands)
        outputs = self.allocate(given)
        targets = [as_array(each) for each in outputs if each is not None]
        fill(targets)
        self._runs += 1
        if self._runs == 2 and inputs[0].is_cpu:
            with suppress(Unrecordable):
                self._replay = Replay(self._record(operands, targets), inputs, given, outputs)
        return outputs

    def _record(self, operands: list[Array], targets: list[Array]) -> Program:
        count = len(operands)
        return record(lambda both: self.prepare(both[:count])(both[count:]), operands + targets)


class Replay:
    """A recorded call, with the copies that its inputs need and the layouts of its outputs."""

    def __init__(self, program: Program, inputs: Tensors, dense: Tensors, outputs: Outputs) -> None:
        self._run_at: Callable[..., bool] = program.run_at
        if (threads := torch.get_num_threads()) < numba.config.NUMBA_NUM_THREADS:
            self._run_at = lambda *given: at_most(threads, partial(program.run_at, *given))
        self._copies = {
            number: _allocator(copy)
            for number, (original, copy) in enumerate(zip(inputs, dense, strict=True))
            if original.data_ptr() != copy.data_ptr()
        }
        self._allocators = [None if each is None else _allocator(each) for each in outputs]

    def run(self, inputs: Tensors) -> Outputs | None:
        """`None` if an input is unaligned, or has no memory."""
        tensors = [*inputs]
        for number, allocate in self._copies.items():
            tensors[number] = allocate().copy_(tensors[number])
        outputs = [allocate and allocate() for allocate in self._allocators]
        addresses = [each.data_ptr() for each in tensors + outputs if each is not None]
        return outputs if 0 not in addresses and self._run_at(*addresses) else None


def _allocator(like: Tensor) -> Callable[[], Tensor]:
    return partial(torch.empty_strided, like.shape, like.stride(), dtype=like.dtype, device=CPU)
