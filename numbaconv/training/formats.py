"""Read the arrays in IDX, CIFAR and NumPy files, whatever bytes those hold."""

import gzip
import io
import struct
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib.npyio import NpzFile

IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
GZIP_MAGIC = b"\x1f\x8b"
CIFAR_PARTS = ([f"data_batch_{number}.bin" for number in range(1, 6)], ["test_batch.bin"])
CIFAR_RECORD = np.dtype([("label", "u1"), ("image", "u1", (3, 32, 32))])
NPZ_LAYOUTS = (
    [("x_train", "y_train"), ("x_test", "y_test")],
    [("x_train", "y_train")],
    [("x", "y")],
)
CHUNK_BYTES = 2**20


class Part(NamedTuple):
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


def read_cifar(path: Path) -> list[Part]:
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
    return [Part(each["image"], each["label"]) for each in records]


def read_npz(path: Path) -> list[Part]:
    with reading(path), path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
        wanted = {key for layout in NPZ_LAYOUTS for pair in layout for key in pair}
        for layout in NPZ_LAYOUTS:
            if {key for pair in layout for key in pair} == wanted.intersection(archive):
                return [Part(np.asarray(archive[x]), np.asarray(archive[y])) for x, y in layout]
        raise ValueError(
            f"it holds {archive.files}, not x_train, y_train, x_test and y_test, or x and y"
        )


def _take(file: IO[bytes] | io.BufferedIOBase, count: int) -> bytearray:
    """Read in chunks, so that memory is spent on what is there and not on what a header claims."""
    taken = bytearray()
    while len(taken) < count:
        chunk = file.read(min(count - len(taken), CHUNK_BYTES))
        if not chunk:
            raise ValueError("it is cut short")
        taken += chunk
    return taken
