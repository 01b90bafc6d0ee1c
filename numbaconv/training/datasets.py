"""Bring labelled images from any source into one checked form."""

from math import isqrt
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from numbaconv.photos import Preparation
from numbaconv.training import downloads, folders, formats
from numbaconv.training.formats import Part

HELD_OUT = 0.2
USUAL_WHITES = (1, 255, 65535)


class Dataset(NamedTuple):
    """Images are `(count, size, size, channels)`, where white is 255. Labels index `classes`."""

    train: Part
    test: Part
    classes: list[str]
    preparation: Preparation


def load(source: str, sizes: range, photo_size: int, seed: int) -> Dataset:
    """Read a data set, by name or path, at whichever of `sizes` is nearest to its own.

    Image files count as no larger than `photo_size`, since few want to train on megapixels.
    """
    path = downloads.fetch(source) if source in downloads.PUBLISHED else Path(source)
    parts = _read(path, sizes, photo_size)
    with formats.reading(path):
        values, parts = _number_classes(parts)
        parts = _scale(parts)
        shapes = [part.images.shape[1:] for part in parts]
        if shapes[0] != shapes[-1]:
            raise ValueError(f"its training images are {shapes[0]}, its test images {shapes[-1]}")
        size = _nearest(isqrt(shapes[0][0] * shapes[0][1]), sizes)
        parts = [Part(_resize(images, size), labels) for images, labels in parts]
        train, test = parts if len(parts) == 2 else _hold_out(parts[0], seed)
    return Dataset(train, test, _class_names(values, path), _measure(train.images))


def _read(path: Path, sizes: range, photo_size: int) -> list[Part]:
    if not path.exists():
        names = ", ".join(downloads.PUBLISHED)
        raise ValueError(f"--data takes {names} or a path, and {path} does not exist")
    if not path.is_dir():
        is_cifar = path.name.endswith((".tar.gz", ".tgz"))
        parts = formats.read_cifar(path) if is_cifar else formats.read_npz(path)
        return [_check(part, str(path)) for part in parts]
    if pairs := folders.idx_files(path):
        return [
            _check(Part(*map(formats.read_idx, pair)), f"{pair[0]} with {pair[1].name}")
            for pair in pairs
        ]
    listings = folders.image_files(path)
    side, channels = folders.survey(listings)
    size = _nearest(min(side, photo_size), sizes)
    return [folders.read_images(listing, size, channels) for listing in listings]


def _check(part: Part, source: str) -> Part:
    with formats.reading(source):
        images = _with_channels_last(part.images)
        if part.labels.shape[:1] != images.shape[:1]:
            raise ValueError(f"{len(images)} images have labels of shape {part.labels.shape}")
        return Part(images, _one_label_each(part.labels))


def _with_channels_last(images: np.ndarray) -> np.ndarray:
    if images.ndim not in (3, 4) or images.size == 0:
        raise ValueError(f"images must be NHW, NHWC or NCHW and not empty, got {images.shape}")
    if images.dtype.kind not in "fiub":
        raise ValueError(f"images must hold integers or floats, got {images.dtype}")
    if images.ndim == 3:
        return images[..., None]
    return np.moveaxis(images, 1, -1) if images.shape[1] < images.shape[3] else images


def _one_label_each(labels: np.ndarray) -> np.ndarray:
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.ndim == 1 and labels.dtype.kind in "SU":
        return np.char.decode(labels) if labels.dtype.kind == "S" else labels
    if labels.dtype.kind in "fiub":
        with np.errstate(invalid="ignore"):
            whole = labels.astype(np.int64)
        if (whole != labels).any():
            raise ValueError(f"a label is {labels[whole != labels][0]}, not a whole number")
        if labels.ndim == 1:
            return whole
        if labels.ndim == 2 and (whole.sum(1) == 1).all() and (whole >= 0).all():
            return whole.argmax(1)
    raise ValueError(
        f"labels must be integers, names or one-hot rows, got {labels.dtype} {labels.shape}"
    )


def _number_classes(parts: list[Part]) -> tuple[list[int | str], list[Part]]:
    """The distinct labels, and the parts with labels that count from zero."""
    values = np.unique(parts[0].labels)
    if len(values) < 2:
        raise ValueError(f"training needs two classes or more, got only {values.item()!r}")
    if unknown := set(parts[-1].labels.tolist()).difference(values.tolist()):
        raise ValueError(f"class {min(unknown)!r} has test images but none to train on")
    return values.tolist(), [Part(images, values.searchsorted(labels)) for images, labels in parts]


def _class_names(values: list[int | str], path: Path) -> list[str]:
    """The files of a published data set hold only numbers, so their path has to name it."""
    for name, published in downloads.PUBLISHED.items():
        is_named = path.name == name or list(published.md5) == [path.name]
        if is_named and values == list(range(len(published.classes))):
            return published.classes
    return list(map(str, values))


def _scale(parts: list[Part]) -> list[Part]:
    """Put white at 255, as in the photographs that the trained model will classify."""
    if all(images.dtype == np.uint8 for images, _ in parts):
        return parts
    with np.errstate(over="ignore", invalid="ignore"):
        parts = [Part(images.astype(np.float32), labels) for images, labels in parts]
    if not all(np.isfinite(images).all() for images, _ in parts):
        raise ValueError("its images hold a NaN or an infinity")
    black = min(0, *(float(images.min()) for images, _ in parts))
    white = max(1, *(float(images.max()) for images, _ in parts))
    if black == 0:
        white = next((usual for usual in USUAL_WHITES if usual >= white), white)
    gain = 255 / (white - black)
    return [Part(images * gain - black * gain, labels) for images, labels in parts]


def _nearest(side: int, sizes: range) -> int:
    return min(max(side, sizes[0]), sizes[-1])


def _resize(images: np.ndarray, size: int) -> np.ndarray:
    count, height, width, channels = images.shape
    if height == width == size:
        return np.ascontiguousarray(images)
    resized = np.empty((count, size, size, channels), images.dtype)
    for index, channel in np.ndindex(count, channels):
        plane = Image.fromarray(images[index, ..., channel])
        resized[index, ..., channel] = plane.resize((size, size), Preparation.resampling)
    return resized


def _hold_out(part: Part, seed: int) -> list[Part]:
    """Set the same share of each class aside for testing, and leave each an image to train on."""
    random = np.random.default_rng(seed)
    held = np.zeros(len(part.labels), bool)
    for label, count in enumerate(np.bincount(part.labels)):
        if count > 1:
            members = np.flatnonzero(part.labels == label)
            held[random.choice(members, max(1, round(count * HELD_OUT)), replace=False)] = True
    if not held.any():
        raise ValueError("each class has only one image, which leaves none to test on")
    return [Part(part.images[chosen], part.labels[chosen]) for chosen in (~held, held)]


def _measure(images: np.ndarray) -> Preparation:
    count = images[..., 0].size
    mean = images.mean((0, 1, 2), np.float64)
    # Unlike `std`, this makes no float64 copy of the whole data set.
    squares = np.einsum("nhwc,nhwc->c", images, images, dtype=np.float64) / count
    variance = squares - mean**2
    is_constant = variance <= 1e-12 * squares
    std = np.sqrt(np.where(is_constant, 255**2, variance))
    return Preparation(images.shape[1], tuple((mean / 255).tolist()), tuple((std / 255).tolist()))
