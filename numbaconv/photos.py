"""Read a photograph as a network's input."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps


def sample_photo() -> Path:
    """The portrait of Grace Hopper that comes with Matplotlib."""
    import matplotlib  # slow to import, and only needed here

    return Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")


def read_photo(path: Path, size: int) -> np.ndarray:
    """The central square of an image, upright, as `(3, size, size)` float32 between 0 and 1."""
    try:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"cannot read the image {path}: {error}") from None
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits, not scale them
        values = np.asarray(image, np.float32)
        white = max(1 if image.mode == "F" else 65535, values.max())
        image = Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))
    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    square = ImageOps.fit(on_white.convert("RGB"), (size, size))
    return np.asarray(square, np.float32).transpose(2, 0, 1) / 255
