"""Read the arrays in IDX, CIFAR and NumPy files, whatever bytes those hold."""

import gzip
import io
import re
import struct
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from math import prod
from pathlib import Path
from typing import IO, NamedTuple
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib.npyio import NpzFile

from numbaconv.photos.preparation import Note

TRAIN_WORDS = ("train", "training")
TEST_WORDS = ("test", "testing", "val", "valid", "validation", "eval", "dev")  # the best first
IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
GZIP_MAGIC = b"\x1f\x8b"
CIFAR_PARTS = ([f"data_batch_{number}.bin" for number in range(1, 6)], ["test_batch.bin"])
CIFAR_RECORD = np.dtype([("label", "u1"), ("image", "u1", (3, 32, 32))])
NPZ_IMAGES = ("x", "images", "image", "imgs", "data")
NPZ_LABELS = ("y", "labels", "label", "targets", "target")
CHUNK_BYTES = 2**20


class Split(NamedTuple):
    """Images and their labels. A reader gives the training part, then the test part if any."""

    images: np.ndarray
    labels: np.ndarray


@contextmanager
def reading(source: object) -> Iterator[None]:
    """Turn any failure into one line that names `source`."""
    try:
        yield
    except Exception as error:  # on damaged bytes, the decoders raise errors of many kinds
        cause = " ".join(str(error).split()) or "it is damaged"
        raise ValueError(f"cannot read {source}: {cause}") from None


def read_idx(path: Path) -> np.ndarray:
    """The array in a file of MNIST's format, gzipped or not."""
    with reading(path), path.open("rb") as stored:
        file = gzip.GzipFile(fileobj=stored) if stored.peek().startswith(GZIP_MAGIC) else stored
        zeros, code, rank = struct.unpack(">HBB", _take(file, 4))
        if zeros or code not in IDX_TYPES:
            raise ValueError("it is not an IDX file")
        shape = struct.unpack(f">{rank}I", _take(file, 4 * rank))
        dtype = np.dtype(IDX_TYPES[code])
        values = _take(file, prod(shape) * dtype.itemsize)
        if file.read(1):  # reading to the end also makes gzip verify its checksum
            raise ValueError(f"it is longer than the shape in its header, {shape}")
        return np.frombuffer(values, dtype).reshape(shape)


def read_cifar(path: Path) -> list[Split]:
    """The archive of CIFAR-10's binary version."""
    batches = {}
    with reading(path), gzip.open(path) as file, tarfile.open(fileobj=file, mode="r|") as archive:
        for member in archive:
            name = Path(member.name).name
            if any(name in names for names in CIFAR_PARTS) and (
                batch := archive.extractfile(member)
            ):
                if member.size % CIFAR_RECORD.itemsize:
                    raise ValueError(f"its {name} does not hold a whole number of images")
                batches[name] = np.frombuffer(_take(batch, member.size), CIFAR_RECORD)
        file.seek(0, io.SEEK_END)  # makes gzip verify its checksum
        if missing := [name for names in CIFAR_PARTS for name in names if name not in batches]:
            raise ValueError(f"it has no {missing[0]}, so it is not CIFAR-10's binary version")
    records = [np.concatenate([batches[name] for name in names]) for names in CIFAR_PARTS]
    return [Split(each["image"], each["label"]) for each in records]


def is_npz(path: Path) -> bool:
    """By its suffix, or else by its content: other formats are zip archives too."""
    if path.suffix.lower() == ".npz":
        return True
    with suppress(BadZipFile), ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())
    return False


def read_npz(path: Path, note: Note) -> list[Split]:
    with reading(path), path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
        train = _npz_pair(archive.files, (*TRAIN_WORDS, ""))
        if not train:
            raise ValueError(
                f"it holds {archive.files}, not x_train and y_train, train_images and "
                "train_labels, or x and y"
            )
        pairs = [train, *filter(None, [_npz_pair(archive.files, TEST_WORDS)])]
        if unused := [key for key in archive.files if not any(key in pair for pair in pairs)]:
            used = ", ".join(key for pair in pairs for key in pair)
            note(f"{path}: not using {', '.join(unused)}; only {used}")
        return [Split(np.asarray(archive[x]), np.asarray(archive[y])) for x, y in pairs]


def _npz_pair(keys: list[str], splits: tuple[str, ...]) -> tuple[str, str] | None:
    """The keys of the images and the labels of the first of `splits` that has both."""
    # Of `X` and `x` together, the one in lower case is taken.
    spelled = {re.sub(r"[-_ ]", "", key.lower()): key for key in sorted(keys)}

    def find(split: str, words: tuple[str, ...]) -> str | None:
        names = (name for word in words for name in (word + split, split + word))
        return next((spelled[name] for name in names if name in spelled), None)

    for split in splits:
        if (images := find(split, NPZ_IMAGES)) and (labels := find(split, NPZ_LABELS)):
            return images, labels
    return None


def _take(file: IO[bytes] | io.BufferedIOBase, count: int) -> bytearray:
    """Read in chunks, so that memory is spent on what is there and not on what a header claims."""
    taken = bytearray()
    while len(taken) < count:
        chunk = file.read(min(count - len(taken), CHUNK_BYTES))
        if not chunk:
            raise ValueError("it is cut short")
        taken += chunk
    return taken
