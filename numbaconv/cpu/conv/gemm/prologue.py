"""Apply a `Prologue` while the source is packed, which saves a pass over memory."""

from typing import NamedTuple

import numpy as np

from numbaconv.core.formulas.primitives import positive_part
from numbaconv.core.task import Prologue
from numbaconv.cpu import simd
from numbaconv.cpu.common.indirection import BlockView, clear_padding, list_pixels
from numbaconv.cpu.runtime.kernel import Flat, Table, compiled, inlined
from numbaconv.cpu.runtime.launch import flat_or_empty


class FlatPrologue(NamedTuple):
    """A `Prologue` as the kernel takes it. An array that it lacks is empty."""

    mean: Flat  # [channel]
    scale: Flat
    shift: Flat
    has_relu: bool
    gate: Flat  # [image, channel]


def flat_prologue(prologue: Prologue, dtype: np.dtype) -> FlatPrologue:
    mean, scale, shift = (flat_or_empty(each, dtype) for each in prologue.norm or [None] * 3)
    gate = flat_or_empty(prologue.gate, dtype)
    return FlatPrologue(mean, scale, shift, prologue.activation is not None, gate)


@inlined
def has_prologue(prologue: FlatPrologue) -> bool:
    return len(prologue.scale) + len(prologue.gate) > 0


@inlined
def prepared(
    vector: simd.Vector, prologue: FlatPrologue, gate: Flat, channel: int, count: int
) -> simd.Vector:
    if len(gate):
        return vector * simd.load(vector, gate, channel, count)
    vector = vector - simd.load(vector, prologue.mean, channel, count)
    vector = vector * simd.load(vector, prologue.scale, channel, count)
    vector = vector + simd.load(vector, prologue.shift, channel, count)
    return positive_part(vector) if prologue.has_relu else vector


@compiled
def pack_prepared(
    array: Flat,
    view: BlockView,
    block: int,
    offsets: Table,
    slots: Table,
    buffer: Flat,
    prologue: FlatPrologue,
) -> None:
    """`pack_block`, through the prologue, for an array with channels innermost."""
    simd.keep_small()
    channels, lanes = view.copy.values, simd.lanes_of(buffer)
    whole = channels // lanes * lanes
    pixels = list_pixels(view, block, offsets, slots)
    pixels = clear_padding(buffer, offsets, slots, pixels, channels)
    for pixel in range(pixels):
        offset, slot = simd.read(offsets, pixel), simd.read(slots, pixel)
        later = simd.read(offsets, min(pixel + 2, pixels - 1))
        gate = prologue.gate[offset // view.axes[0].array_step * channels :]
        for channel in range(0, whole, lanes):
            simd.prefetch(array, later + channel)
            vector = simd.load(buffer, array, offset + channel, lanes)
            vector = prepared(vector, prologue, gate, channel, lanes)
            simd.store(vector, buffer, slot + channel, lanes)
        if whole < channels:
            vector = simd.load(buffer, array, offset + whole, channels - whole)
            vector = prepared(vector, prologue, gate, whole, channels - whole)
            simd.store(vector, buffer, slot + whole, channels - whole)
