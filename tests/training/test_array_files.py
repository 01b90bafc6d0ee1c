"""Data sets that are stored as arrays: IDX files and `.npz`."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.training.helpers import (
    GRAY,
    IMAGES,
    LABELS,
    keras,
    load,
    load_with_notes,
    write_idx,
    write_npz,
)

FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files(suffix, tmp_path):
    write_idx(tmp_path, suffix)
    train, test, classes, preparation = load(tmp_path)
    np.testing.assert_array_equal(train.images[..., 0], GRAY[:15])
    np.testing.assert_array_equal(test.labels, LABELS[15:])
    assert classes == list("0123456789")
    assert preparation.mean == pytest.approx([GRAY[:15].mean() / 255])
    assert preparation.std == pytest.approx([GRAY[:15].std() / 255])


@pytest.mark.skipif(not FASHION.exists(), reason="install Debian's dataset-fashion-mnist")
def test_the_real_fashion_mnist():
    train, test, classes, preparation = load(FASHION)
    assert (train.images.shape, len(test.images)) == ((60_000, 28, 28, 1), 10_000)
    assert classes[train.labels[0]] == "Ankle boot"
    assert (*preparation.mean, *preparation.std) == pytest.approx((0.286, 0.353), abs=1e-3)


@pytest.mark.parametrize(
    "images",
    [
        IMAGES,
        IMAGES.transpose(0, 3, 1, 2),
        IMAGES.astype(">i8"),
        IMAGES.astype(np.uint16) * 257,
        IMAGES / 255,
        IMAGES / 127.5 - 1,
        np.float16(IMAGES),
    ],
    ids=["NHWC", "NCHW", "int64", "16-bit", "0 to 1", "-1 to 1", "float16"],
)
def test_npz_images_in_any_form(images, tmp_path):
    data = load(write_npz(tmp_path, **keras(images)))
    np.testing.assert_allclose(data.train.images, IMAGES, atol=1e-4)
    x = data.preparation.normalise(data.train.images)
    assert (x.shape, x.dtype) == ((20, 3, 8, 8), np.float32)
    np.testing.assert_allclose([x.mean((0, 2, 3)) + 1, x.std((0, 2, 3))], 1, atol=1e-4)


@pytest.mark.parametrize(
    ("labels", "first"),
    [
        (LABELS[:, None], "0"),
        (np.eye(10)[LABELS], "0"),
        (LABELS * 10.0**9 - 1, "-1"),
        (np.array(list("abcdefghij"))[LABELS], "a"),
        (np.array(list("abcdefghij"), "S")[LABELS], "a"),
    ],
)
def test_npz_labels_in_any_form(labels, first, tmp_path):
    data = load(write_npz(tmp_path, **keras(GRAY, labels)))
    np.testing.assert_array_equal(data.train.labels, LABELS)
    assert (data.classes[0], len(data.classes)) == (first, 10)


def test_a_constant_channel_is_not_divided_by_zero(tmp_path):
    data = load(write_npz(tmp_path, **keras(np.full((20, 8, 8), 0.3))))
    np.testing.assert_allclose(data.preparation.normalise(data.test.images), 0, atol=1e-6)


@pytest.mark.parametrize(("sizes", "size"), [(range(32, 36), 32), (range(2, 6), 5)])
def test_images_are_resized_as_a_photo_of_them_would_be(sizes, size, tmp_path):
    data = load(write_npz(tmp_path, **keras(IMAGES[:, :6])), sizes)
    Image.fromarray(IMAGES[3, :6]).save(tmp_path / "photo.png")
    x = data.preparation.read(tmp_path / "photo.png")
    assert x.shape == (1, 3, size, size)
    np.testing.assert_array_equal(x, data.preparation.normalise(data.train.images[3:4]))


@pytest.mark.parametrize(
    ("keys", "unused"),
    [
        ("X_train y_train X_test y_test", ""),
        ("trainX trainY testX testY", ""),
        ("x_train y_train x_val y_val", ""),
        ("x y x_test y_test", ""),
        ("x_train y_train x_test y_test x_val y_val", "x_val, y_val"),
        ("train_images train_labels test_images test_labels val_images", "val_images"),
    ],
)
def test_npz_keys_are_used_or_named(keys, unused, tmp_path):
    arrays = (GRAY, LABELS[:, None], GRAY[:5], LABELS[:5, None], GRAY[:3], LABELS[:3])
    path = write_npz(tmp_path, **dict(zip(keys.split(), arrays, strict=False)))
    data, notes = load_with_notes(path)
    np.testing.assert_array_equal(data.test.images[..., 0], GRAY[:5])
    assert f"not using {unused};" in notes if unused else not notes
