"""Bring labelled images from any source into one checked form."""

from collections import defaultdict
from math import isqrt
from pathlib import Path
from typing import NamedTuple

import numpy as np

from numbaconv.photos import Preparation, scales
from numbaconv.photos.preparation import Note, resize
from numbaconv.photos.scales import Scales
from numbaconv.training import downloads, folders, formats, image_files
from numbaconv.training.formats import Split

HELD_OUT = 0.2
SOURCES = "a folder of images by class or of IDX files, an .npz, or CIFAR-10's .tar.gz"


class Dataset(NamedTuple):
    """Images are `(count, size, size, channels)`, where white is 255. Labels index `classes`."""

    train: Split
    test: Split
    classes: list[str]
    preparation: Preparation


def locate(source: str) -> Path:
    """The path of a data set. One that is known by name is downloaded first."""
    if source in downloads.PUBLISHED:
        return downloads.fetch(source)
    if not Path(source).exists():
        names = ", ".join(downloads.PUBLISHED)
        raise ValueError(f"--data takes {names} or a path, and {source} does not exist")
    return Path(source)


def load(path: Path, sizes: range, photo_size: int, seed: int, note: Note) -> Dataset:
    """Read a data set at whichever of `sizes` is nearest to its own, noting what is not used.

    Image files count as no larger than `photo_size`, since few want to train on megapixels.
    """
    parts, known = _read(path, sizes, photo_size, note)
    with formats.reading(path):
        values, parts = _number_classes(parts)
        shapes = [part.images.shape[1:] for part in parts]
        if shapes[0] != shapes[-1]:
            raise ValueError(f"its training images are {shapes[0]}, its test images {shapes[-1]}")
        size = _nearest(isqrt(shapes[0][0] * shapes[0][1]), sizes)
        parts = [Split(_resize(images, size), labels) for images, labels in parts]
        train, test = parts if len(parts) == 2 else _hold_out(parts[0], seed)
    preparation = _measure(train.images, known)
    if len(known) > 1:
        each = ", ".join(f"{scale} in {type_name}" for type_name, scale in known.items())
        note(f"{path} mixes types of pixel; black to white is taken to be {each}")
    if preparation.is_foreign(test.images):
        note(f"{path}: the test images' values are far from the training images'")
    if preparation.channels not in (1, 3):
        note(f"{path} has {preparation.channels} channels, and `classify` reads only 1 or 3")
    return Dataset(train, test, _class_names(values, path), preparation)


def _read(path: Path, sizes: range, photo_size: int, note: Note) -> tuple[list[Split], Scales]:
    """The parts with white at 255, and the scales that they were stored on."""
    if not path.is_dir():
        parts = [_check(part, str(path)) for part in _read_file(path, note)]
    elif pairs := folders.idx_files(path, note):
        parts = [
            _check(Split(*map(formats.read_idx, pair)), f"{pair[0]} with {pair[1].name}")
            for pair in pairs
        ]
    else:
        listings = folders.list_images(path, note)
        side, channels, known = image_files.survey(listings)
        size = _nearest(min(side, photo_size), sizes)
        return [image_files.read(each, size, channels, known, note) for each in listings], known
    with formats.reading(path):
        return _scale(parts)


def _read_file(path: Path, note: Note) -> list[Split]:
    if path.name.lower().endswith((".tar.gz", ".tgz")):
        return formats.read_cifar(path)
    if formats.is_npz(path):
        return formats.read_npz(path, note)
    what = f"a {path.suffix} file" if path.suffix else "a file of an unknown format"
    raise ValueError(f"{path} is {what}; --data takes {SOURCES}")


def _check(part: Split, source: str) -> Split:
    with formats.reading(source):
        images = _with_channels_last(part.images)
        if part.labels.shape[:1] != images.shape[:1]:
            raise ValueError(f"{len(images)} images have labels of shape {part.labels.shape}")
        return Split(images, _one_label_each(part.labels))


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


def _number_classes(parts: list[Split]) -> tuple[list[int | str], list[Split]]:
    """The distinct labels, and the parts with labels that count from zero."""
    values = np.unique(parts[0].labels)
    if len(values) < 2:
        raise ValueError(f"training needs two classes or more, got only {values.item()!r}")
    if unknown := set(parts[-1].labels.tolist()).difference(values.tolist()):
        raise ValueError(f"class {min(unknown)!r} has test images but none to train on")
    return values.tolist(), [Split(images, values.searchsorted(labels)) for images, labels in parts]


def _class_names(values: list[int | str], path: Path) -> list[str]:
    """The files of a published data set hold only numbers, so their path has to name it."""
    for name, published in downloads.PUBLISHED.items():
        is_named = path.name == name or list(published.md5) == [path.name]
        if is_named and values == list(range(len(published.classes))):
            return published.classes
    return list(map(str, values))


def _scale(parts: list[Split]) -> tuple[list[Split], Scales]:
    extremes = defaultdict(list)
    for images, _ in parts:
        rows = np.column_stack([images.min((1, 2, 3)), images.max((1, 2, 3))]).astype(float)
        if not (np.abs(rows) <= np.finfo(np.float32).max).all():
            raise ValueError("its images hold a NaN or an infinity")
        extremes[scales.pixel_type(images)].extend(rows.tolist())
    known = {name: scales.measure(name, rows) for name, rows in extremes.items()}
    return [Split(known[scales.pixel_type(x)].apply(x), labels) for x, labels in parts], known


def _nearest(side: int, sizes: range) -> int:
    return min(max(side, sizes[0]), sizes[-1])


def _resize(images: np.ndarray, size: int) -> np.ndarray:
    if images.shape[1:3] == (size, size):
        return np.ascontiguousarray(images)
    resized = np.empty((len(images), size, size, images.shape[3]), images.dtype)
    for index, image in enumerate(images):
        resized[index] = resize(image, size, size)
    return resized


def _hold_out(part: Split, seed: int) -> list[Split]:
    """Set the same share of each class aside for testing, and leave each an image to train on."""
    random = np.random.default_rng(seed)
    held = np.zeros(len(part.labels), bool)
    for label, count in enumerate(np.bincount(part.labels)):
        if count > 1:
            members = np.flatnonzero(part.labels == label)
            held[random.choice(members, max(1, round(count * HELD_OUT)), replace=False)] = True
    if not held.any():
        raise ValueError("each class has only one image, which leaves none to test on")
    return [Split(part.images[chosen], part.labels[chosen]) for chosen in (~held, held)]


def _measure(images: np.ndarray, known: Scales) -> Preparation:
    count = images[..., 0].size
    mean = images.mean((0, 1, 2), np.float64)
    # Unlike `std`, this makes no float64 copy of the whole data set.
    squares = np.einsum("nhwc,nhwc->c", images, images, dtype=np.float64) / count
    variance = squares - mean**2
    is_constant = variance <= 1e-12 * squares
    std = np.sqrt(np.where(is_constant, 255**2, variance))
    means, stds = (tuple((each / 255).tolist()) for each in (mean, std))
    return Preparation(images.shape[1], means, stds, scales=known)
