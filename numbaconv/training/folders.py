"""Find the data in a folder: IDX files, or a folder of images for each class."""

import re
from pathlib import Path

import numpy as np
from PIL import Image

from numbaconv import photos
from numbaconv.training.formats import Part

IDX_NAME = re.compile(r"(train|t10k)-(images|labels)[-.]idx\d-ubyte(\.gz)?")
IMAGE_NAME = re.compile(r".*\.(avif|bmp|gif|jpe?g|jfif|png|p[bgnp]m|tiff?|webp)", re.IGNORECASE)
TEST_FOLDERS = ("test", "val", "valid", "validation")

Listing = dict[Path, str]  # each image's class


def idx_files(folder: Path) -> list[tuple[Path, Path]]:
    """The files of images and labels for training, then those for testing; or none at all."""
    found = {
        match.group(1, 2): path
        for path in sorted(folder.iterdir())
        if (match := IDX_NAME.fullmatch(path.name))
    }
    if not found:
        return []
    parts = sorted({"train", *(part for part, _ in found)}, reverse=True)
    for part in parts:
        for kind, rank in (("images", 3), ("labels", 1)):
            if (part, kind) not in found:
                raise ValueError(f"{folder} has no {part}-{kind}-idx{rank}-ubyte, gzipped or not")
    return [(found[part, "images"], found[part, "labels"]) for part in parts]


def image_files(folder: Path) -> list[Listing]:
    """The images for training, then those for testing if the folder sets any apart."""
    train, tests = _listing(folder / "train"), (_listing(folder / name) for name in TEST_FOLDERS)
    # Images that lie directly in train/ make it a class, as among cars and planes.
    listings = [train, *filter(None, tests)][:2] if train else [_listing(folder)]
    if not listings[0]:
        raise ValueError(f"{folder} holds neither IDX files nor a folder of images for each class")
    if not train and set(listings[0].values()) <= {"train", *TEST_FOLDERS}:
        raise ValueError(f"{folder} needs a folder of images for each class inside train/")
    return listings


def survey(listings: list[Listing]) -> tuple[int, int]:
    """The images' median side and their channels, from the headers alone."""
    areas, channels = [], 1
    for listing in listings:
        for path in listing:
            with photos.open_image(path) as image:
                areas.append(image.width * image.height)
                if Image.getmodebase(image.mode) != "L":
                    channels = 3
    return round(np.median(areas) ** 0.5), channels


def read_images(listing: Listing, size: int, channels: int) -> Part:
    images = np.empty((len(listing), size, size, channels), np.uint8)
    for pixels, path in zip(images, listing, strict=True):
        image = photos.read_image(path).convert(photos.MODES[channels])
        square = image.resize((size, size), photos.Preparation.resampling)
        pixels[:] = np.asarray(square).reshape(pixels.shape)
    return Part(images, np.array(list(listing.values())))


def _listing(folder: Path) -> Listing:
    classes = sorted(folder.iterdir()) if folder.is_dir() else []
    return {
        path: each.name
        for each in classes
        for path in sorted(each.rglob("*"))
        if IMAGE_NAME.fullmatch(path.name)
        and not any(name.startswith(".") for name in path.relative_to(folder).parts)
        and not path.is_dir()
    }
