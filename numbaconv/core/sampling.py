"""Where the pixels of a resized axis lie among the old ones. The names are ONNX's."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda position: np.ceil(position - 0.5),
    "round_prefer_ceil": lambda position: np.floor(position + 0.5),
}
COORDINATES = "asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"


class Sampling(NamedTuple):
    length: int
    outputs: int
    scale: float  # about `outputs / length`, which may have been rounded down
    coordinates: str
    rounding: str | None  # to the nearest pixel; `None` interpolates between two

    @property
    def taps(self) -> int:
        return 1 if self.rounding else 2

    @property
    def changes_nothing(self) -> bool:
        return self.outputs == self.length and self.scale == 1

    def positions(self) -> np.ndarray:
        outputs = np.arange(self.outputs, dtype=np.float64)
        if self.coordinates == "align_corners":
            return outputs * (self.length - 1) / max(self.outputs - 1, 1)
        if self.coordinates == "pytorch_half_pixel" and self.outputs == 1:
            return outputs
        centre = 0 if self.coordinates == "asymmetric" else 0.5
        if self.scale == self.outputs / self.length:  # this way, whole numbers stay whole
            return (outputs + centre) * self.length / self.outputs - centre
        return (outputs + centre) / self.scale - centre

    def terms(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Resizing is a sparse matrix. These are its entries: an output, a pixel and a weight."""
        outputs, positions = np.arange(self.outputs), self.positions().clip(0, self.length - 1)
        if self.rounding:
            pixels = ROUNDINGS[self.rounding](positions)
            return outputs, pixels.astype(np.int64), np.ones(self.outputs)
        fractions, left = np.modf(positions)
        weights = np.concatenate([1 - fractions, fractions])
        pixels = np.concatenate([left, left + 1]).astype(np.int64)
        counts = weights > 0
        return np.tile(outputs, 2)[counts], pixels[counts], weights[counts]
