"""From a decoded image to a network's input. Training and classifying both go this way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image

from numbaconv.core import arrays
from numbaconv.photos import decoding, scales
from numbaconv.photos.decoding import Picture
from numbaconv.photos.scales import Scales

LONGEST_STRIP = 15  # in widths: enlarging a longer one whole, to keep its centre, could fill memory
LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)  # the weights that Pillow uses for bytes
FAR = 6  # standard deviations
DARK = 1 / 50  # of the training images' mean
NOT_FINITE = "its NaNs and infinities are read as black"

Note = Callable[[str], None]  # tells the user something that does not stop the work


@dataclass(frozen=True)
class Preparation:
    """How a network wants its images. `mean` and `std` are per channel, where white is 1."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float | None = None  # the share of the shorter side to keep; None stretches the whole
    resampling: Image.Resampling = Image.Resampling.BILINEAR
    # Those of the training images. Weights of format 1 have none, and see every image as bytes.
    scales: Scales = field(default_factory=lambda: {"uint8": scales.BYTES})

    @classmethod
    def from_timm(cls, config: Mapping[str, Any]) -> Self:
        """Follow the `config.json` of a timm model."""
        given = config["pretrained_cfg"]
        return cls(
            size=given["input_size"][-1],
            mean=tuple(given["mean"]),
            std=tuple(given["std"]),
            crop=given["crop_pct"],
            resampling=Image.Resampling[given["interpolation"].upper()],
        )

    @property
    def channels(self) -> int:
        return len(self.mean)

    def read(self, path: Path, note: Note = lambda _: None) -> np.ndarray:
        """An image file as a batch of one."""
        picture = decoding.read_picture(path)
        pixels = to_pixels(picture, self.scales, self.channels, note)
        if self.crop:
            short = min(pixels.shape[:2])
            strip = _centre(
                pixels, *(min(side, LONGEST_STRIP * short) for side in pixels.shape[:2])
            )
            height, width = (int(self.size / self.crop) * side // short for side in strip.shape[:2])
            square = _centre(resize(strip, height, width, self.resampling), self.size, self.size)
        else:
            square = resize(pixels, self.size, self.size, self.resampling)
        if self.is_foreign(square):
            note("its values are far from those of the training images; is it on another scale?")
        return self.normalise(square[None])

    def is_foreign(self, pixels: np.ndarray) -> bool:
        """Whether the pixels are so much brighter or darker that they must be on another scale."""
        mean, std = 255 * np.mean(self.mean), 255 * np.max(self.std)
        is_far = abs(pixels.mean(dtype=np.float64) - mean) > FAR * std
        return bool(is_far or np.abs(pixels).max() < DARK * mean)

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        """Make a float32 batch of `(count, height, width, channels)` pixels, where white is 255."""
        mean, std = np.array([self.mean, self.std], np.float32) * 255
        return arrays.channels_last(((pixels - mean) / std).transpose(0, 3, 1, 2))


def to_pixels(picture: Picture, known: Scales, channels: int, note: Note) -> np.ndarray:
    """`(height, width, channels)` with black at 0, and white at 255. Transparency is white."""
    for remark in picture.remarks:
        note(remark)
    pixels = _on_scale(picture, known, note) if known else _as_bytes(picture.values)
    if picture.opacity is not None:
        pixels = (pixels * picture.opacity + 255 * (1 - picture.opacity)).astype(np.float32)
    if pixels.shape[2] > channels:
        pixels = _grey(pixels)
    return np.broadcast_to(pixels, (*pixels.shape[:2], channels))


def extremes(picture: Picture) -> tuple[float, float]:
    """The least and the greatest value that can be seen."""
    values = picture.values
    if picture.opacity is not None:
        values = values[picture.opacity[..., 0] > 0]
    if values.dtype.kind == "f":
        values = values[np.isfinite(values)]
    return (float(values.min()), float(values.max())) if values.size else (0, 0)


def resize(
    pixels: np.ndarray, height: int, width: int, resampling: int = Preparation.resampling
) -> np.ndarray:
    """Resize `(height, width, channels)` bytes or float32, with any number of channels."""
    if pixels.dtype == np.uint8 and pixels.shape[2] == 3:  # the same result, sooner
        return np.asarray(Image.fromarray(pixels).resize((width, height), resampling))
    planes = (Image.fromarray(plane) for plane in np.moveaxis(pixels, 2, 0))
    return np.dstack([np.asarray(plane.resize((width, height), resampling)) for plane in planes])


def _on_scale(picture: Picture, known: Scales, note: Note) -> np.ndarray:
    type_name = scales.pixel_type(picture.values)
    scale = known.get(type_name)
    if scale is None:
        scale = scales.guess(known, picture.values, extremes(picture))
        if not {scale, *known.values()}.issubset(scales.STANDARD):
            note(f"no training image was {type_name}; its black to white is taken to be {scale}")
    pixels = scale.apply(picture.values)
    if picture.values.dtype.kind == "f" and not np.isfinite(pixels).all():
        note(NOT_FINITE)
        np.nan_to_num(pixels, copy=False, posinf=0, neginf=0)
    return pixels


def _grey(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return np.asarray(Image.fromarray(pixels).convert("L"))[..., None]
    return pixels @ LUMA


def _as_bytes(values: np.ndarray) -> np.ndarray:
    """The conversion that weights of format 1 were trained with."""
    if values.dtype == np.uint8:
        return values
    if values.dtype == np.uint16 and values.shape[2] == 3:
        return (values >> 8).astype(np.uint8)
    levels = np.nan_to_num(values.astype(np.float32), posinf=0).clip(0)
    white = max(1 if values.dtype.kind == "f" else 65535, levels.max())
    return (levels * (255 / white)).round().astype(np.uint8)


def _centre(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    top, left = round((pixels.shape[0] - height) / 2), round((pixels.shape[1] - width) / 2)
    return pixels[top : top + height, left : left + width]
