"""Stride phases: the input gradient of a strided convolution, with no zeros inserted.

Along one axis, tap `t` of output `o` reads pixel `o * stride + t * dilation - before`. So pixels
that lie a stride apart are read by the same taps, and together they make a phase. The gradient of
a phase is a plain correlation of `dy` with just those taps, in reverse order:

    dx[pixels[i]] = sum over j of dy[origin + i + j * dilation] * weight[taps[j]]

This is also known as the polyphase, or sub-pixel, form of a transposed convolution.
"""

from math import gcd
from typing import NamedTuple

from numbaconv.core.window import Window


class StridePhase(NamedTuple):
    """One phase of one axis, in the terms of the formula above."""

    taps: range
    pixels: range  # empty, if the axis is too short to have any of this phase
    origin: int
    dilation: int


def count_phases(window: Window) -> int:
    """How many phases have a tap. The pixels of any other get no gradient."""
    return min(window.stride // gcd(window.stride, window.dilation), window.size)


def stride_phases(window: Window, length: int) -> list[StridePhase]:
    """The phases that have a tap, on an input axis of this length."""
    common = gcd(window.stride, window.dilation)
    phases = []
    for first_tap in range(count_phases(window)):
        taps = range(first_tap, window.size, window.stride // common)[::-1]
        first_pixel = (first_tap * window.dilation - window.before) % window.stride
        origin = (first_pixel + window.before - taps.start * window.dilation) // window.stride
        pixels = range(first_pixel, length, window.stride)
        phases.append(StridePhase(taps, pixels, origin, window.dilation // common))
    return phases
