"""Read the listed image files into one array."""

from collections import defaultdict
from pathlib import Path

import numpy as np

from numbaconv.photos import decoding, preparation, scales
from numbaconv.photos.preparation import Note
from numbaconv.photos.scales import Scales
from numbaconv.training.folders import Listing, mention
from numbaconv.training.formats import Split


def survey(listings: list[Listing]) -> tuple[int, int, Scales]:
    """The images' median side, channels and scales. For 8-bit files, the header tells it all."""
    areas, channels = [], 1
    extremes: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for path in (path for listing in listings for path in listing):
        with decoding.open_image(path) as header:
            areas.append(header.area)
            channels = max(channels, header.channels)
            if header.is_8_bit:
                extremes["uint8"].append(scales.BYTES)
            else:
                picture = header.decode()
                extremes[scales.pixel_type(picture.values)].append(preparation.extremes(picture))
    known = {name: scales.measure(name, rows) for name, rows in extremes.items()}
    return round(np.median(areas) ** 0.5), channels, known


def read(listing: Listing, size: int, channels: int, known: Scales, note: Note) -> Split:
    dtype = np.uint8 if list(known) == ["uint8"] else np.float32
    images = np.empty((len(listing), size, size, channels), dtype)
    remarked: dict[str, list[Path]] = defaultdict(list)
    for index, path in enumerate(listing):
        remarks: list[str] = []
        pixels = preparation.to_pixels(decoding.read_picture(path), known, channels, remarks.append)
        images[index] = preparation.resize(pixels, size, size)
        for remark in remarks:
            remarked[remark].append(path)
    for remark, paths in remarked.items():
        note(f"{mention(paths)}: {remark}")
    return Split(images, np.array(list(listing.values())))
