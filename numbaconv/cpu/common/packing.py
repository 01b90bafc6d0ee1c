"""Move cells between an array in any memory order and a buffer that has channels innermost.

Channel `c` of cell `j` is `array[offsets[j] + c * channel_step]` and `buffer[slots[j] + c]`.
This pads and converts activations, packs weights, and writes results back.
"""

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.simd import read, write

# How many values ahead to prefetch: the hardware alone gets a third of the memory's bandwidth here.
LOOKAHEAD = 768


@compiled
def run_length(offsets: np.ndarray, first: int) -> int:
    """How many cells from `first` on are neighbours in the array."""
    stop = first + 1
    while stop < len(offsets) and read(offsets, stop) == read(offsets, stop - 1) + 1:
        stop += 1
    return stop - first


@compiled(forceinline=True)
def _onward(channel: int, channels: int, lanes: int, channel_step: int, cells: int) -> int:
    """How far ahead to prefetch: to the next channels or, after the last, to the next cells."""
    return lanes * channel_step if channel + lanes < channels else cells - channel * channel_step


@compiled
def gather(
    array: np.ndarray,
    offsets: np.ndarray,
    channel_step: int,
    buffer: np.ndarray,
    slots: np.ndarray,
    channels: int,
) -> None:
    simd.keep_small()
    lanes = simd.lanes_of(buffer)
    if channel_step == 1:
        lookahead = LOOKAHEAD // channels + 1
        for cell in range(len(offsets)):
            offset, slot = read(offsets, cell), read(slots, cell)
            later = read(offsets, min(cell + lookahead, len(offsets) - 1))
            for channel in range(0, channels, lanes):
                simd.prefetch(array, later + channel)
                count = min(lanes, channels - channel)
                simd.copy_vector(buffer, array, offset + channel, buffer, slot + channel, count)
        return
    for channel in range(0, channels, lanes):
        height = min(lanes, channels - channel)
        onward = _onward(channel, channels, lanes, channel_step, len(offsets))
        cell = 0
        while cell < len(offsets):
            width = run_length(offsets[: cell + lanes], cell)
            start = read(offsets, cell) + channel * channel_step
            for row in range(height):
                simd.prefetch(array, start + onward + row * channel_step)
            if width == 1:
                for row in range(height):
                    value = read(array, start + row * channel_step)
                    write(buffer, read(slots, cell) + channel + row, value)
            else:
                square = simd.load_square(buffer, array, start, channel_step, height, width)
                square = simd.transpose(square)
                simd.store_square(square, buffer, channel, slots[cell:], width, height)
            cell += width


@compiled
def scatter(
    array: np.ndarray,
    offsets: np.ndarray,
    channel_step: int,
    buffer: np.ndarray,
    slots: np.ndarray,
    channels: int,
) -> None:
    simd.keep_small()
    lanes = simd.lanes_of(buffer)
    if channel_step == 1:
        lookahead = LOOKAHEAD // channels + 1
        for cell in range(len(offsets)):
            offset, slot = read(offsets, cell), read(slots, cell)
            later = read(offsets, min(cell + lookahead, len(offsets) - 1))
            for channel in range(0, channels, lanes):
                simd.prefetch(array, later + channel)
                count = min(lanes, channels - channel)
                simd.copy_vector(buffer, buffer, slot + channel, array, offset + channel, count)
        return
    for channel in range(0, channels, lanes):
        height = min(lanes, channels - channel)
        onward = _onward(channel, channels, lanes, channel_step, len(offsets))
        cell = 0
        while cell < len(offsets):
            width = run_length(offsets[: cell + lanes], cell)
            start = read(offsets, cell) + channel * channel_step
            for row in range(height):
                simd.prefetch(array, start + onward + row * channel_step)
            square = simd.load_square(buffer, buffer, channel, slots[cell:], width, height)
            simd.store_square(simd.transpose(square), array, start, channel_step, height, width)
            cell += width


@compiled
def scatter_add(
    array: np.ndarray,
    offsets: np.ndarray,
    channel_step: int,
    buffer: np.ndarray,
    slots: np.ndarray,
    channels: int,
) -> None:
    simd.keep_small()
    for cell in range(len(offsets)):
        for channel in range(channels):
            index = offsets[cell] + channel * channel_step
            write(array, index, read(array, index) + read(buffer, slots[cell] + channel))
