"""Apply a layer's `Epilogue` while its result is still in the cache."""

from functools import cache
from typing import NamedTuple

import numpy as np

from numbaconv.core.formulas import activations
from numbaconv.core.formulas.primitives import clamp, where_positive
from numbaconv.core.task import Epilogue
from numbaconv.cpu import simd
from numbaconv.cpu.runtime.kernel import Flat, Table, compiled, inlined
from numbaconv.cpu.runtime.launch import flat_operand

LOOKAHEAD = 12  # pixels
# A kernel takes its activation as a number, so that one compilation serves them all.
ACTIVATIONS = (
    activations.relu,
    activations.relu6,
    activations.hardswish,
    activations.silu,
    activations.gelu,
    activations.tanh_gelu,
)
NO_ACTIVATION, RELU, RELU6, HARDSWISH, SILU, GELU, TANH_GELU = range(1 + len(ACTIVATIONS))
relu, relu6, hardswish, silu, gelu, tanh_gelu = map(inlined, ACTIVATIONS)


class FlatEpilogue(NamedTuple):
    """An `Epilogue` as kernels take it. Its arrays are laid out as the result is, or are empty."""

    addend: Flat
    activation: int
    gate: Flat


def flat_epilogue(epilogue: Epilogue, dtype: np.dtype) -> FlatEpilogue:
    addend = _absent(dtype) if epilogue.addend is None else flat_operand(epilogue.addend)
    gate = _absent(dtype) if epilogue.gate is None else flat_operand(epilogue.gate)
    return FlatEpilogue(addend, (None, *ACTIVATIONS).index(epilogue.activation), gate)


@cache
def _absent(dtype: np.dtype) -> np.ndarray:
    return flat_operand(np.empty(0, dtype))


@np.errstate(invalid="ignore", over="ignore")
def apply_with_numpy(epilogue: Epilogue, result: np.ndarray) -> None:
    values = result if epilogue.addend is None else result + epilogue.addend
    values = values if epilogue.activation is None else epilogue.activation(values)[0]
    result[...] = values if epilogue.gate is None else where_positive(values, epilogue.gate)


@inlined
def is_active(epilogue: FlatEpilogue) -> bool:
    return (
        epilogue.activation != NO_ACTIVATION or len(epilogue.addend) > 0 or len(epilogue.gate) > 0
    )


@inlined
def epilogue_from(epilogue: FlatEpilogue, start: int) -> FlatEpilogue:
    """The epilogue of `result[start:]`."""
    return FlatEpilogue(epilogue.addend[start:], epilogue.activation, epilogue.gate[start:])


@inlined
def activated(vector: simd.Vector, activation: int) -> tuple:
    if activation == RELU:
        return relu(vector)
    if activation == RELU6:
        return relu6(vector)
    if activation == HARDSWISH:
        return hardswish(vector)
    if activation == SILU:
        return silu(vector)
    return gelu(vector) if activation == GELU else tanh_gelu(vector)


@inlined
def finished(vector: simd.Vector, epilogue: FlatEpilogue, index: int, count: int) -> simd.Vector:
    """A vector of results that is about to be stored at `index`, after the epilogue."""
    if len(epilogue.addend):
        vector += simd.load(vector, epilogue.addend, index, count)
    if epilogue.activation != NO_ACTIVATION:
        (vector,) = activated(vector, epilogue.activation)
    if len(epilogue.gate):
        vector = where_positive(vector, simd.load(vector, epilogue.gate, index, count))
    return vector


@compiled
def scatter_clamped(
    array: Flat, offsets: Table, buffer: Flat, slots: Table, channels: int, high: float
) -> None:
    """The commonest epilogue, with no branch or mask. Beside a 1x1 product, those would show."""
    simd.keep_small()
    lanes = simd.lanes_of(buffer)
    for pixel in range(len(offsets)):
        offset, slot = simd.read(offsets, pixel), simd.read(slots, pixel)
        for channel in range(0, channels, lanes):
            vector = simd.load(buffer, buffer, slot + channel, lanes)
            simd.store(clamp(vector, 0, high), array, offset + channel, lanes)


@compiled
def scatter_finished(
    array: Flat, offsets: Table, buffer: Flat, slots: Table, channels: int, epilogue: FlatEpilogue
) -> None:
    """`scatter` to an array with channels innermost, after the epilogue."""
    simd.keep_small()
    lanes = simd.lanes_of(buffer)
    other = epilogue.addend if len(epilogue.addend) else epilogue.gate
    if epilogue.activation in (RELU, RELU6) and not len(other) and not channels % lanes:
        high = 6.0 if epilogue.activation == RELU6 else np.inf
        scatter_clamped(array, offsets, buffer, slots, channels, high)
        return
    for pixel in range(len(offsets)):
        offset, slot = simd.read(offsets, pixel), simd.read(slots, pixel)
        later = simd.read(offsets, min(pixel + LOOKAHEAD, len(offsets) - 1))
        for channel in range(0, channels, lanes):
            simd.prefetch(array, later + channel)
            simd.prefetch(other, later + channel if len(other) else 0)
            count = min(lanes, channels - channel)
            vector = simd.load(buffer, buffer, slot + channel, count)
            vector = finished(vector, epilogue, offset + channel, count)
            simd.store(vector, array, offset + channel, count)


@compiled
def finish_in_place(values: Flat, epilogue: FlatEpilogue, start: int) -> None:
    """Apply the epilogue to `values`, which are the consecutive results from `start` on."""
    simd.keep_small()
    lanes = simd.lanes_of(epilogue.addend)
    for index in range(0, len(values) if is_active(epilogue) else 0, lanes):
        count = min(lanes, len(values) - index)
        vector = simd.load(epilogue.addend, values, index, count)
        simd.store(finished(vector, epilogue, start + index, count), values, index, count)
