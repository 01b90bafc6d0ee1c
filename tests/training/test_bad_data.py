"""Inconsistent, incomplete or damaged data is refused, in one line that names the cause."""

import gzip
import struct
import tracemalloc
from functools import partial

import numpy as np
import pytest

from numbaconv.training import formats
from tests.training.helpers import (
    GRAY,
    IMAGES,
    LABELS,
    assert_refused,
    idx,
    keras,
    load,
    write_cifar,
    write_idx,
    write_images,
    write_npz,
)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"images": GRAY}, "it holds ['images']"),
        ({"x_train": GRAY, "y_test": LABELS}, "not x_train and y_train"),
        ({"x": GRAY, "y": LABELS[1:]}, "20 images have labels of shape (19,)"),
        ({"x": GRAY[:, 0], "y": LABELS}, "NHW, NHWC or NCHW"),
        ({"x": GRAY[:0], "y": LABELS[:0]}, "not empty"),
        ({"x": GRAY * 1j, "y": LABELS}, "got complex128"),
        ({"x": GRAY * 1e300, "y": LABELS}, "a NaN or an infinity"),
        ({"x": GRAY, "y": LABELS.astype(object)}, "Object arrays"),
        ({"x": GRAY, "y": LABELS / 2}, "a label is 0.5"),
        ({"x": GRAY, "y": LABELS * np.nan}, "a label is nan"),
        ({"x": GRAY, "y": GRAY[:, 0]}, "one-hot"),
        ({"x": GRAY, "y": LABELS * 0}, "two classes"),
        ({"x": GRAY, "y": np.arange(20)}, "none to test on"),
        (keras(GRAY) | {"y_test": LABELS[:5] + 7}, "class 10 has test images but none to train"),
        (keras(GRAY) | {"x_test": IMAGES[:5]}, "its test images (8, 8, 3)"),
    ],
)
def test_inconsistent_arrays(arrays, cause, tmp_path):
    assert_refused(write_npz(tmp_path, **arrays), tmp_path / "data.npz", cause)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "cut short"),
        (b"<html>Not found</html>", "not an IDX file"),
        (idx(GRAY[:15])[:-1], "cut short"),
        (idx(GRAY[:15]) + b"\0", "longer than the shape in its header"),
        (idx(GRAY[:14]), "14 images have labels of shape (15,)"),
        (struct.pack(">4I", 0x803, 1000, 1000, 1000), "cut short"),
        (struct.pack(">4I", 0x803, *[2**32 - 1] * 3), "cut short"),
    ],
    ids=range(7),
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_bad_idx_files_cost_no_memory(content, cause, pack, tmp_path):
    path = write_idx(tmp_path)
    path.write_bytes(pack(content))
    tracemalloc.start()
    try:
        assert_refused(tmp_path, path, cause)
        assert tracemalloc.get_traced_memory()[1] < 8 * formats.CHUNK_BYTES
    finally:
        tracemalloc.stop()


def test_incomplete_sources(tmp_path):
    assert_refused(tmp_path / "mnsit", "mnist, fashion-mnist, cifar10", "mnsit does not exist")
    assert_refused(tmp_path, tmp_path, "neither IDX files nor")
    write_images(tmp_path / "flat", {"train": 2, "test": 2})
    assert_refused(tmp_path / "flat", "for each class inside train/")
    (tmp_path / "flat/train/0.PNG").write_text("no image")
    write_images(tmp_path / "flat", {"cat": 2})
    assert_refused(tmp_path / "flat", tmp_path / "flat/train/0.PNG", "cannot identify")
    assert_refused(write_cifar(tmp_path, batches="1245"), "has no data_batch_3.bin")
    assert_refused(write_cifar(tmp_path, extra=b"\0"), "whole number of images")
    write_idx(tmp_path)
    (tmp_path / "t10k-labels-idx1-ubyte.gz").unlink()
    assert_refused(tmp_path, "has no t10k-labels-idx1-ubyte")


@pytest.mark.parametrize(
    "write", [write_idx, write_cifar, write_npz, partial(write_npz, save=np.savez_compressed)]
)
def test_damaged_bytes_are_harmless_or_refused_by_name(write, random, tmp_path):
    path = write(tmp_path)
    source = tmp_path if write is write_idx else path
    whole, expected, messages = path.read_bytes(), load(source), []
    for place in random.integers(0, len(whole), 100):
        flipped = bytearray(whole)
        flipped[place] ^= random.integers(1, 256)
        for damaged in (flipped, whole[:place]):
            path.write_bytes(damaged)
            try:
                np.testing.assert_equal(load(source).train, expected.train)
            except ValueError as error:
                messages.append(str(error))
    assert len(messages) > 100
    assert all(str(path) in message and "\n" not in message for message in messages)
