"""Read a photograph as a network's input."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image, ImageOps

from numbaconv import arrays

MODES = {1: "L", 3: "RGB"}  # by the number of channels
LONGEST_STRIP = 15  # in widths: enlarging a longer one whole, to keep its centre, could fill memory


@dataclass(frozen=True)
class Preparation:
    """How a network wants its images. `mean` and `std` are per channel, where white is 1."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop: float | None = None  # the share of the shorter side to keep; None stretches the whole
    resampling: Image.Resampling = Image.Resampling.BILINEAR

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

    def read(self, path: Path) -> np.ndarray:
        """A photograph as a batch of one."""
        image = read_image(path).convert(MODES[self.channels])
        if self.crop:
            short = min(image.size)
            image = _centre(image, *(min(side, LONGEST_STRIP * short) for side in image.size))
            width, height = (int(self.size / self.crop) * side // short for side in image.size)
            square = _centre(image.resize((width, height), self.resampling), self.size, self.size)
        else:
            square = image.resize((self.size, self.size), self.resampling)
        return self.normalise(np.asarray(square).reshape(1, self.size, self.size, -1))

    def normalise(self, pixels: np.ndarray) -> np.ndarray:
        """Make a float32 batch of `(count, height, width, channels)` pixels, where white is 255."""
        mean, std = np.array([self.mean, self.std], np.float32) * 255
        return arrays.channels_last(((pixels - mean) / std).transpose(0, 3, 1, 2))


def sample_photo() -> Path:
    """The portrait of Grace Hopper that comes with Matplotlib."""
    import matplotlib  # slow to import, and only needed here

    return Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")


def read_photo(path: Path, size: int) -> np.ndarray:
    """The central square of an image, upright, as `(3, size, size)` float32 between 0 and 1."""
    square = ImageOps.fit(read_image(path), (size, size))
    return np.asarray(square, np.float32).transpose(2, 0, 1) / 255


def read_image(path: Path) -> Image.Image:
    """An image of any mode as upright 8-bit RGB, with white behind whatever is transparent."""
    with open_image(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits, not scale them
            values = np.nan_to_num(np.asarray(image, np.float32), posinf=0).clip(0)
            white = max(1 if image.mode == "F" else 65535, values.max())
            image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image.convert("RGB")


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    """Open an image without decoding it yet. Any failure while it is open names the file."""
    try:
        # Pillow warns of odd EXIF tags and of large images, and reads both well.
        with warnings.catch_warnings(action="ignore"), Image.open(path) as stored:
            yield stored
    except Exception as error:  # on damaged bytes, the decoders raise errors of many kinds
        raise ValueError(f"cannot read the image {path}: {error}") from None


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return image.crop((left, top, left + width, top + height))
