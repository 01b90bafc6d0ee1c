"""Which values are black and white, whatever type the pixels are stored as."""

import imagecodecs
import numpy as np
import pytest
import tifffile

from tests.training.helpers import GRAY, IMAGES, LABELS, keras, load, load_with_notes, write_npz


def test_a_test_set_on_another_scale_is_named(tmp_path):
    path = write_npz(tmp_path, **keras(GRAY / 255) | {"x_test": GRAY[:5] / 1})
    assert "test images' values are far from" in load_with_notes(path)[1]


def write_values(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    (tifffile if path.suffix == ".tif" else imagecodecs).imwrite(path, values)
    return path


def write_splits(folder, images, suffix):
    """The same images and labels as `keras` gives."""
    for split, count in (("test", 5), ("train", 20)):
        paths = [folder / f"{split}/{LABELS[n]}/{n:02}.{suffix}" for n in range(count)]
        for path, image in zip(paths, images, strict=False):
            write_values(path, image)
    return paths


@pytest.mark.parametrize(
    ("images", "suffix"),
    [
        pytest.param(GRAY * np.uint16(4), "png", id="10-bit"),
        pytest.param(IMAGES * np.uint16(4), "png", id="10-bit colour"),
        pytest.param(IMAGES * np.uint16(16), "tif", id="12-bit colour"),
        pytest.param(np.float32(GRAY / 10 - 30), "tif", id="decibels"),
        pytest.param(np.int32(GRAY % 101), "tif", id="0 to 100"),
        pytest.param(np.int32(GRAY) + 2**30, "tif", id="beyond float32"),
        pytest.param(GRAY * (LABELS[:, None, None] + 1.0), "tif", id="brightness"),
    ],
)
def test_files_train_and_classify_as_their_values_in_an_npz(images, suffix, tmp_path):
    paths = write_splits(tmp_path / "files", images, suffix)
    npz = write_npz(tmp_path, **keras(images))
    axes = (0, 1, 2)
    expected = np.reshape((images - images.mean(axes)) / images.std(axes), (20, 8, 8, -1))
    for source, order in ((npz, range(20)), (tmp_path / "files", LABELS.argsort(kind="stable"))):
        train, _, _, preparation = load(source)
        x = preparation.normalise(train.images)
        np.testing.assert_allclose(np.moveaxis(x, 1, 3), expected[order], atol=1e-5)
        np.testing.assert_array_equal([preparation.read(paths[n])[0] for n in order], x)


def stray(images, value):
    images = images.copy()
    images[7, 0, 0] = value
    return images


@pytest.mark.parametrize(
    ("trained_on", "given"),
    [
        (stray(GRAY / 255, 1.0000001), GRAY),
        (stray(GRAY / 255, -1e-7), GRAY),
        (stray(GRAY / 255, 40), GRAY),
        (stray(GRAY / 1, 255.001), GRAY),
        (GRAY / 255, GRAY * np.uint16(257)),
        (GRAY / 255, np.float32(GRAY / 255)),
        (GRAY / 127.5 - 1, GRAY),
        (GRAY, GRAY * np.uint16(257)),
        (GRAY, np.uint16(GRAY)),
        (GRAY, GRAY / 255),
        (GRAY, GRAY / 1),
        (np.int64(GRAY), GRAY * np.uint16(257)),
        (np.int64(GRAY), GRAY / 255),
        (GRAY * (1023 / 255), GRAY),
        (GRAY * 4.0, GRAY * np.uint16(4)),
        (GRAY // 16 / 1, GRAY // 16),
        (GRAY // 16 / 1, GRAY // 16 * 17),
        (np.int16(GRAY) * 8 - 1000, GRAY * 8.0 - 1000),
    ],
)
def test_a_file_of_another_type_is_put_on_the_trained_scale(trained_on, given, tmp_path):
    train, _, _, preparation = load(write_npz(tmp_path, **keras(trained_on)))
    x = preparation.read(write_values(tmp_path / "image.tif", given[3]))
    np.testing.assert_allclose(x, preparation.normalise(train.images[3:4]), atol=1e-4)


def test_a_folder_may_mix_bit_depths(tmp_path):
    forms = (GRAY, GRAY * np.uint16(257), np.float32(GRAY / 255))
    paths = write_splits(tmp_path, [forms[n % 3][n] for n in range(20)], "tif")
    (train, _, _, preparation), notes = load_with_notes(tmp_path)
    order = LABELS.argsort(kind="stable")
    np.testing.assert_allclose(train.images[..., 0], GRAY[order], atol=1e-4)
    x = [preparation.read(paths[n])[0] for n in order]
    np.testing.assert_array_equal(x, preparation.normalise(train.images))
    assert "0 to 65535 in uint16" in notes
