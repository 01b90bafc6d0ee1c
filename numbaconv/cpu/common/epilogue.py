"""Apply a layer's `Epilogue` while its result is still in the cache."""

from typing import NamedTuple

import numpy as np

from numbaconv.core.formulas import activations
from numbaconv.core.formulas.primitives import clamp, where_positive
from numbaconv.core.task import Epilogue
from numbaconv.cpu import simd
from numbaconv.cpu.runtime.kernel import Flat, Table, compiled, inlined
from numbaconv.cpu.runtime.launch import flat_or_empty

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
    """An `Epilogue` as kernels take it. An array that it lacks is empty."""

    scale: Flat  # [channel]
    shift: Flat  # [channel]
    addend: Flat  # laid out as the result is
    activation: int
    gate: Flat  # likewise


def flat_epilogue(epilogue: Epilogue, dtype: np.dtype) -> FlatEpilogue:
    arrays = *(epilogue.norm or (None, None)), epilogue.addend, epilogue.gate
    scale, shift, addend, gate = (flat_or_empty(each, dtype) for each in arrays)
    activation = (None, *ACTIVATIONS).index(epilogue.activation)
    return FlatEpilogue(scale, shift, addend, activation, gate)


@np.errstate(invalid="ignore", over="ignore")
def apply_with_numpy(epilogue: Epilogue, result: np.ndarray) -> None:
    values = result
    if epilogue.norm is not None:
        scale, shift = (each.reshape(-1, *[1] * (result.ndim - 2)) for each in epilogue.norm)
        values = values * scale + shift
    values = values if epilogue.addend is None else values + epilogue.addend
    values = values if epilogue.activation is None else epilogue.activation(values)[0]
    result[...] = values if epilogue.gate is None else where_positive(values, epilogue.gate)


@inlined
def is_active(epilogue: FlatEpilogue) -> bool:
    has_arrays = len(epilogue.scale) + len(epilogue.addend) + len(epilogue.gate) > 0
    return has_arrays or epilogue.activation != NO_ACTIVATION


@inlined
def fits_registers(epilogue: FlatEpilogue) -> bool:
    """Whether it is no more than a sum and a ReLU, which a kernel can do before it stores."""
    return len(epilogue.scale) + len(epilogue.gate) == 0 and epilogue.activation <= RELU6


@inlined
def ceiling_of(epilogue: FlatEpilogue) -> float:
    """Of its ReLU, or zero if it has none."""
    if epilogue.activation == RELU6:
        return 6.0
    return np.inf if epilogue.activation == RELU else 0.0


@inlined
def epilogue_from(epilogue: FlatEpilogue, pixel_start: int, channel: int) -> FlatEpilogue:
    """The epilogue of `result[pixel_start + channel :]`."""
    scale, shift, addend, activation, gate = epilogue
    start = pixel_start + channel
    return FlatEpilogue(scale[channel:], shift[channel:], addend[start:], activation, gate[start:])


@inlined
def no_epilogue(like: FlatEpilogue) -> FlatEpilogue:
    empty = like.addend[:0]
    return FlatEpilogue(empty, empty, empty, NO_ACTIVATION, empty)


@inlined
def normalised(
    vector: simd.Vector, epilogue: FlatEpilogue, channel: int, count: int
) -> simd.Vector:
    if not len(epilogue.scale):
        return vector
    scale = simd.load(vector, epilogue.scale, channel, count)
    return vector * scale + simd.load(vector, epilogue.shift, channel, count)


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
def finished(
    vector: simd.Vector, epilogue: FlatEpilogue, pixel_start: int, channel: int, count: int
) -> simd.Vector:
    """A vector of a pixel's results, from `channel` on, after the epilogue."""
    vector, index = normalised(vector, epilogue, channel, count), pixel_start + channel
    if len(epilogue.addend):
        vector += simd.load(vector, epilogue.addend, index, count)
    if epilogue.activation != NO_ACTIVATION:
        (vector,) = activated(vector, epilogue.activation)
    if len(epilogue.gate):
        vector = where_positive(vector, simd.load(vector, epilogue.gate, index, count))
    return vector


@inlined
def is_light(epilogue: FlatEpilogue, channels: int, lanes: int) -> bool:
    """Whether it has whole vectors, reads no other result, and takes a few instructions."""
    has_others = len(epilogue.addend) + len(epilogue.gate) > 0
    return not has_others and epilogue.activation <= HARDSWISH and channels % lanes == 0


@inlined
def finish_light(
    array: Flat, offset: int, buffer: Flat, slot: int, channels: int, epilogue: FlatEpilogue
) -> None:
    """One pixel, with no mask or prefetch. Beside a 1x1 or a depthwise filter, those would show."""
    like, activation = epilogue.scale, epilogue.activation
    lanes = simd.lanes_of(like)
    high = 6.0 if activation == RELU6 else np.inf
    for channel in range(0, channels, lanes):
        vector = simd.load(like, buffer, slot + channel, lanes)
        vector = normalised(vector, epilogue, channel, lanes)
        if activation == HARDSWISH:
            (vector,) = hardswish(vector)
        elif activation != NO_ACTIVATION:
            vector = clamp(vector, 0, high)
        simd.store(vector, array, offset + channel, lanes)


@compiled
def scatter_light(
    array: Flat, offsets: Table, buffer: Flat, slots: Table, channels: int, epilogue: FlatEpilogue
) -> None:
    simd.keep_small()
    for pixel in range(len(offsets)):
        offset, slot = simd.read(offsets, pixel), simd.read(slots, pixel)
        finish_light(array, offset, buffer, slot, channels, epilogue)


@compiled
def scatter_finished(
    array: Flat, offsets: Table, buffer: Flat, slots: Table, channels: int, epilogue: FlatEpilogue
) -> None:
    """`scatter` to an array with channels innermost, after the epilogue."""
    simd.keep_small()
    lanes = simd.lanes_of(buffer)
    other = epilogue.addend if len(epilogue.addend) else epilogue.gate
    if is_light(epilogue, channels, lanes):
        scatter_light(array, offsets, buffer, slots, channels, epilogue)
        return
    for pixel in range(len(offsets)):
        offset, slot = simd.read(offsets, pixel), simd.read(slots, pixel)
        later = simd.read(offsets, min(pixel + LOOKAHEAD, len(offsets) - 1))
        for channel in range(0, channels, lanes):
            simd.prefetch(array, later + channel)
            simd.prefetch(other, later + channel if len(other) else 0)
            count = min(lanes, channels - channel)
            vector = simd.load(buffer, buffer, slot + channel, count)
            vector = finished(vector, epilogue, offset, channel, count)
            simd.store(vector, array, offset + channel, count)


@compiled
def finish_in_place(values: Flat, epilogue: FlatEpilogue, start: int) -> None:
    """Apply the epilogue to `values`, which are the results of whole pixels from `start` on."""
    if not (is_active(epilogue) and len(values)):
        return
    lanes = simd.lanes_of(epilogue.addend)
    channels = len(epilogue.scale) or len(values)  # with no norm, all can pass for one pixel
    if is_light(epilogue, channels, lanes):
        for offset in range(0, len(values), channels):
            finish_light(values, offset, values, offset, channels, epilogue)
        return
    for offset in range(0, len(values), channels):
        for channel in range(0, channels, lanes):
            count = min(lanes, channels - channel)
            vector = simd.load(epilogue.addend, values, offset + channel, count)
            vector = finished(vector, epilogue, start + offset, channel, count)
            simd.store(vector, values, offset + channel, count)
