"""Which numbers stand for black and white.

A data set has one scale for each type of pixel in it, never one for each image. A scale only moves
and stretches the values: nothing is clipped or rounded.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np


class Scale(NamedTuple):
    black: float
    white: float

    @property
    def span(self) -> float:
        return self.white - self.black

    def __str__(self) -> str:
        return f"{self.black:g} to {self.white:g}"

    def apply(self, values: np.ndarray) -> np.ndarray:
        """The values with black at 0 and white at 255. Bytes that need no change stay bytes."""
        if values.dtype == np.uint8 and self == BYTES:
            return values
        levels = values.astype(np.result_type(values, np.float32))  # wide enough for every bit
        with np.errstate(over="ignore", invalid="ignore"):
            levels -= self.black
            levels *= 255 / self.span
            return levels.astype(np.float32, copy=False)


Scales = Mapping[str, Scale]  # by `pixel_type`

UNIT, BYTES, WORDS = Scale(0, 1), Scale(0, 255), Scale(0, 65535)
STANDARD = (UNIT, BYTES, WORDS)
# Each usual scale, with the least brightness that suggests it. Cameras give 10 or 12 bits.
USUAL = {UNIT: 1 / 64, BYTES: 32, Scale(0, 1023): 255, Scale(0, 4095): 1023, WORDS: 8192}
OVERSHOOT = 0.5  # of a scale's span: resampling and noise carry values past black and white


def pixel_type(values: np.ndarray) -> str:
    if values.dtype.name in ("uint8", "uint16"):
        return values.dtype.name
    return "float" if values.dtype.kind == "f" else "integer"


def measure(type_name: str, extremes: Sequence[tuple[float, float]]) -> Scale:
    """The scale of images of one type, from the least and greatest value of each."""
    if type_name == "uint8":
        return BYTES
    # Leave out the most extreme 1% of the images, so that a stray value decides nothing.
    lows, highs = np.transpose(extremes)
    low = float(np.quantile(lows, 0.01, method="higher"))
    high = float(np.quantile(highs, 0.99, method="lower"))
    if low >= -high / 3:  # further below zero, the values were centred or are logarithms
        for scale, least in USUAL.items():
            if least < high <= scale.white * (1 + OVERSHOOT):
                return scale
    return Scale(low, high if high > low else low + max(1, abs(low)))


def guess(known: Scales, values: np.ndarray, extremes: tuple[float, float]) -> Scale:
    """The scale of an image of another type than all those that a model was trained on."""
    own = measure(pixel_type(values), [extremes])
    for scale in known.values():
        margin = scale.span * OVERSHOOT
        lies_within = scale.black - margin <= extremes[0] and extremes[1] <= scale.white + margin
        if lies_within and _could_be_on(scale, values.dtype, own):
            return scale  # the training images' numbers, stored as another type
    return own


def _could_be_on(scale: Scale, dtype: np.dtype, own: Scale) -> bool:
    if own.black < 0 <= scale.black:
        return False
    is_fractional = scale.span <= 2
    if dtype.kind == "f":
        return is_fractional or own != UNIT
    limits = np.iinfo(dtype)
    return not is_fractional and limits.min <= scale.black and scale.white <= limits.max
