"""What is done to one window, for two vectors of channels.

Pixel numbers are kept as floats, so that they fit in the same vectors as the values.
"""

from typing import NamedTuple

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.common.channelwise.runs import PixelRun
from numbaconv.cpu.pooling.windows import PoolWindow, pixel_at
from numbaconv.cpu.runtime.kernel import Flat, inlined
from numbaconv.cpu.simd import Vector


class Channels(NamedTuple):
    """Some channels of a run: those of pixel `p` are `values[p * pitch + shift :][:size]`."""

    values: Flat
    pitch: int
    shift: int
    size: int


@inlined
def channels_of(run: PixelRun, first: int, size: int) -> Channels:
    return Channels(run.values, run.pitch, first - run.box.first * run.pitch, size)


@inlined
def load(like: Vector, channels: Channels, pixel: int) -> Vector:
    return simd.load(like, channels.values, pixel * channels.pitch + channels.shift, channels.size)


@inlined
def store(vector: Vector, channels: Channels, pixel: int) -> None:
    simd.store(vector, channels.values, pixel * channels.pitch + channels.shift, channels.size)


@inlined
def total(zero: Vector, x: Channels, window: PoolWindow) -> Vector:
    result = zero
    for layer in range(window.layers):
        for row in range(window.rows):
            for column in range(window.columns):
                pixel = pixel_at(window, layer, row, column)
                result += load(zero, x, pixel)
    return result


@inlined
def maximum(zero: Vector, x: Channels, window: PoolWindow) -> Vector:
    best = simd.splat(zero, -np.inf)
    for layer in range(window.layers):
        for row in range(window.rows):
            for column in range(window.columns):
                best = simd.larger(best, load(zero, x, pixel_at(window, layer, row, column)))
    return best


@inlined
def search(zero: Vector, x: Channels, window: PoolWindow) -> tuple[Vector, Vector]:
    """The maxima, and the pixels that hold them."""
    best, winner = simd.splat(zero, -np.inf), simd.splat(zero, window.corner)
    for layer in range(window.layers):
        for row in range(window.rows):
            for column in range(window.columns):
                pixel = pixel_at(window, layer, row, column)
                value = load(zero, x, pixel)
                wins = (value > best) | (value != value)  # a NaN beats everything
                best = simd.where(wins, value, best)
                winner = simd.where(wins, simd.splat(zero, pixel), winner)
    return best, winner


@inlined
def deliver(
    shares: Vector, winner: Vector, to_all: bool, adds: bool, dx: Channels, window: PoolWindow
) -> Vector:
    """Give each lane's share to all pixels, or to its winner. Return 1 where a winner was found."""
    found = zero = simd.splat(shares, 0)
    for layer in range(window.layers):
        for row in range(window.rows):
            for column in range(window.columns):
                pixel = pixel_at(window, layer, row, column)
                share = shares
                if not to_all:
                    is_winner = winner == pixel
                    share = simd.where(is_winner, shares, zero)
                    found = simd.where(is_winner, simd.splat(zero, 1), found)
                if adds:
                    share += load(zero, dx, pixel)
                store(share, dx, pixel)
    return simd.first_lanes(found, dx.size)
