"""Read an image file as a network's input."""

from pathlib import Path

import numpy as np
from PIL import Image

from numbaconv.photos.preparation import Preparation


def sample_photo() -> Path:
    """The portrait of Grace Hopper that comes with Matplotlib."""
    import matplotlib  # slow to import, and only needed here

    return Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")


def read_photo(path: Path, size: int) -> np.ndarray:
    """The central square of an image, upright, as `(3, size, size)` float32 where white is 1."""
    plain = Preparation(size, (0, 0, 0), (1, 1, 1), crop=1, resampling=Image.Resampling.BICUBIC)
    return plain.read(path)[0]
