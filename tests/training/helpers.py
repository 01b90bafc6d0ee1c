"""Write small data sets in each format, and load them."""

import gzip
import io
import os
import struct
import tarfile
from functools import partial

import numpy as np
import pytest
from PIL import Image

from numbaconv.training import datasets

IMAGES = np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), np.uint8)
GRAY = IMAGES[..., 0]
LABELS = np.arange(20, dtype=np.uint8) % 10


def load(source, sizes=range(4, 1000), seed=0, note=print):
    return datasets.load(datasets.locate(str(source)), sizes, 16, seed, note)


def load_with_notes(source):
    notes = []
    return load(source, note=notes.append), "\n".join(notes).replace(os.sep, "/")


def assert_refused(source, *expected):
    with pytest.raises(ValueError, match=r"\A.+\Z") as refusal:
        load(source)
    for words in expected:
        assert str(words) in str(refusal.value)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_idx(folder, suffix=".gz"):
    pack = partial(gzip.compress, mtime=0) if suffix else bytes
    for part, chosen in (("train", slice(15)), ("t10k", slice(15, 20))):
        (folder / f"{part}-images-idx3-ubyte{suffix}").write_bytes(pack(idx(GRAY[chosen])))
        (folder / f"{part}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(LABELS[chosen])))
    return folder / f"train-images-idx3-ubyte{suffix}"


def write_cifar(folder, batches=("1", "2", "3", "4", "5"), extra=b""):
    """Each batch has an image of each class, whose red, green and blue are 10, 20 and 30."""
    records = b"".join(bytes([label, *np.repeat([10, 20, 30], 1024)]) for label in range(10))
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name in ("test_batch", *(f"data_batch_{number}" for number in batches)):
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}.bin")
            member.size = len(records + extra)
            archive.addfile(member, io.BytesIO(records + extra))
    path = folder / "cifar-10-binary.tar.gz"
    path.write_bytes(gzip.compress(packed.getvalue(), mtime=0))
    return path


def write_npz(folder, save=np.savez, **arrays):
    save(folder / "data.npz", **(arrays or {"x": GRAY, "y": LABELS}))
    return folder / "data.npz"


def keras(images, labels=LABELS):
    return {"x_train": images, "y_train": labels, "x_test": images[:5], "y_test": labels[:5]}


def write_images(folder, counts, mode="RGB", sides=(8, 8)):
    for name, count in counts.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            Image.new("L", sides, number).convert(mode).save(folder / name / f"{number}.PNG")
