"""Apply an `Epilogue` while a result is still in the cache."""

from functools import cache
from typing import Any

import numpy as np

from numbaconv.core.formulas.primitives import positive_part, where_positive
from numbaconv.core.task import Epilogue
from numbaconv.cpu import simd
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.threads import flat_operand

LOOKAHEAD = 12  # cells


def unpack(epilogue: Epilogue, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray, bool]:
    """`addend, gate, relu` as kernels take them: an array that is not given is empty."""
    addend, relu, gate = epilogue
    return (
        _absent(dtype) if addend is None else flat_operand(addend),
        _absent(dtype) if gate is None else flat_operand(gate),
        relu,
    )


@cache
def _absent(dtype: np.dtype) -> np.ndarray:
    return flat_operand(np.empty(0, dtype))


@compiled(forceinline=True)
def finished(vector: Any, epilogue: tuple, index: int, count: int) -> Any:
    """A vector of results that is about to be stored at `index`, after the epilogue."""
    addend, gate, relu = epilogue
    if len(addend):
        vector += simd.load(addend, addend, index, count)
    if relu:
        vector = positive_part(vector)
    if len(gate):
        vector = where_positive(vector, simd.load(gate, gate, index, count))
    return vector


@compiled
def finish(
    array: np.ndarray,
    offsets: np.ndarray,
    buffer: np.ndarray,
    slots: np.ndarray,
    channels: int,
    epilogue: tuple,
) -> None:
    """`array[offsets[j]:][:channels] = buffer[slots[j]:][:channels]`, after the epilogue."""
    simd.keep_small()
    lanes = simd.lanes_of(buffer)
    other = epilogue[0] if len(epilogue[0]) else epilogue[1]
    for cell in range(len(offsets)):
        offset, slot = simd.read(offsets, cell), simd.read(slots, cell)
        later = simd.read(offsets, min(cell + LOOKAHEAD, len(offsets) - 1))
        for channel in range(0, channels, lanes):
            simd.prefetch(array, later + channel)
            simd.prefetch(other, later + channel if len(other) else 0)
            count = min(lanes, channels - channel)
            vector = simd.load(buffer, buffer, slot + channel, count)
            vector = finished(vector, epilogue, offset + channel, count)
            simd.store(vector, array, offset + channel, count)


@compiled
def finish_run(values: np.ndarray, epilogue: tuple, start: int) -> None:
    """Apply the epilogue in place, to consecutive results from `start` on."""
    simd.keep_small()
    addend, gate, relu = epilogue
    lanes = simd.lanes_of(addend)
    for index in range(0, len(values) if relu or len(addend) or len(gate) else 0, lanes):
        count = min(lanes, len(values) - index)
        vector = finished(simd.load(addend, values, index, count), epilogue, start + index, count)
        simd.store(vector, values, index, count)
