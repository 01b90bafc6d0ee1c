import gzip
import hashlib
import io
import os
import struct
import tarfile
import tracemalloc
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from numbaconv.training import datasets, downloads, formats

IMAGES = np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), np.uint8)
GRAY = IMAGES[..., 0]
LABELS = np.arange(20, dtype=np.uint8) % 10
FASHION = Path("/usr/share/datasets/fashion-mnist")


def load(source, sizes=range(4, 1000), seed=0, note=print):
    return datasets.load(datasets.locate(str(source)), sizes, 16, seed, note)


def load_with_notes(source):
    notes = []
    return load(source, note=notes.append), "\n".join(notes).replace(os.sep, "/")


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


def test_a_folder_of_images_has_a_seeded_share_of_each_class_held_out(tmp_path):
    write_images(tmp_path, {"car": 20, "rare": 1, "train": 5, ".hidden": 2, "empty": 0}, "L")
    for name in ("car/._0.PNG", "car/notes.txt", "README"):
        (tmp_path / name).write_text("no image")
    train, test, classes, _ = load(tmp_path)
    assert (classes, train.images.shape) == (["car", "rare", "train"], (21, 8, 8, 1))
    assert test.labels.tolist() == [0, 0, 0, 0, 2]
    cars = [*train.images[train.labels == 0, 0, 0, 0], *test.images[test.labels == 0, 0, 0, 0]]
    assert sorted(cars) == list(range(20))
    assert np.array_equal(load(tmp_path).test.images, test.images)
    assert not np.array_equal(load(tmp_path, seed=1).test.images, test.images)


@pytest.mark.parametrize("name", ["test", "val"])
def test_a_folder_of_images_with_its_own_split(name, tmp_path):
    write_images(tmp_path / "train", {"cat": 2, "dog/poodle": 3}, "L", (300, 200))
    write_images(tmp_path / name, {"dog": 1}, "P")
    train, test, classes, _ = load(tmp_path)
    assert (classes, test.labels.tolist()) == (["cat", "dog"], [1])
    assert train.images.shape == (5, 16, 16, 3)


def write_tree(folder, *names):
    write_images(folder, dict.fromkeys(names, 5), "L")


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Train", "Test"),
        ("training", "testing"),
        ("seg_train", "seg_test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train", "Test"),
        ("train", "testing"),
        ("TrainSet", "VALIDATION"),
        ("archive/data/training_set", "archive/data/test_set"),
    ],
)
def test_splits_under_their_usual_names(train, test, tmp_path):
    write_tree(tmp_path, f"{train}/a", f"{train}/b", f"{test}/b")
    data, notes = load_with_notes(tmp_path)
    assert (data.classes, len(data.train.labels), notes) == (["a", "b"], 10, "")
    assert data.test.labels.tolist() == [1] * 5


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train/steam", "train/diesel", "car"], "is the training set or a class beside"),
        (["train1/a", "train1/b", "train2/a", "train2/b", "test/a"], "which to train on"),
        (["Training", "Testing"], "these look like splits"),
        (["val/a", "val/b", "test/a", "test/b"], "these look like splits"),
    ],
)
def test_an_ambiguous_tree_is_refused(names, cause, tmp_path):
    write_tree(tmp_path, *names)
    assert_refused(tmp_path, cause)


@pytest.mark.parametrize(
    ("names", "classes", "said"),
    [
        (["train/a", "train/b", "test/a", "val/a"], "a b", "/val, which holds a"),
        (["Train/a", "Train/b", "Test"], "a b", "/Test, which holds 0.PNG"),
        (["a", "b", "a/.old"], "a b", "/a/.old"),
        (["one/a", "one/b", "two/a", "two/b"], "one two", "not the folders in each: a, b"),
        (["train", "test", "new"], "new test train", "so they are read as classes"),
    ],
)
def test_folders_that_are_left_out_or_in_doubt_are_named(names, classes, said, tmp_path):
    write_tree(tmp_path, *names)
    data, notes = load_with_notes(tmp_path)
    assert data.classes == classes.split()
    assert said in notes


@pytest.mark.parametrize("names", [["negative_test", "positive_test"], ["invalid", "valid"]])
def test_classes_may_have_a_splits_word(names, tmp_path):
    write_tree(tmp_path, *names)
    data, notes = load_with_notes(tmp_path)
    assert (data.classes, notes) == (names, "")


def test_files_that_are_not_used_are_named(tmp_path):
    write_tree(tmp_path, "a", "b")
    (tmp_path / "c").mkdir()
    for name in ("c/IMG_1.HEIC", "a/IMG_2.HEIC", "a/.DS_Store", "a/._0.PNG"):
        (tmp_path / name).write_text("no image")
    frames = [Image.new("L", (8, 8), level) for level in (0, 99)]
    frames[0].save(tmp_path / "b/stack.tif", save_all=True, append_images=frames[1:])
    folder, file, stack = load_with_notes(tmp_path)[1].splitlines()
    assert folder.endswith("/c, which holds IMG_1.HEIC")
    assert file.endswith("/a/IMG_2.HEIC")
    assert stack.endswith("/b/stack.tif: only the first of its frames is read")


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    write_tree(tmp_path, "data/a", "data/b", "elsewhere")
    (tmp_path / "data/a/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/b/up").symlink_to(tmp_path / "data")
    train, test, *_ = load(tmp_path / "data")
    assert np.bincount([*train.labels, *test.labels]).tolist() == [10, 5]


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


def assert_refused(source, *expected):
    with pytest.raises(ValueError, match=r"\A.+\Z") as refusal:
        load(source)
    for words in expected:
        assert str(words) in str(refusal.value)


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


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder of small data sets on a loopback server, which stands in for every address."""
    folder = tmp_path / "served"
    folder.mkdir()
    write_idx(folder)
    write_cifar(folder)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder))
    for name, published in downloads.PUBLISHED.items():
        md5 = {
            file: hashlib.md5((folder / file).read_bytes()).hexdigest() for file in published.md5
        }
        local = published._replace(address=f"http://127.0.0.1:{server.server_port}/", md5=md5)
        monkeypatch.setitem(downloads.PUBLISHED, name, local)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setattr("pooch.os_cache", lambda project: tmp_path / "cache")
    with server:
        Thread(target=server.serve_forever, args=(0.01,)).start()
        yield folder
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "last", "shape"),
    [
        ("mnist", "9", (15, 8, 8, 1)),
        ("fashion-mnist", "Ankle boot", (15, 8, 8, 1)),
        ("cifar10", "truck", (50, 32, 32, 3)),
    ],
)
def test_data_sets_are_downloaded_once(name, last, shape, served):
    load(name)
    for file in served.iterdir():
        file.unlink()
    data = load(name)
    assert (data.classes[-1], data.train.images.shape) == (last, shape)


def test_a_download_shows_progress_and_is_tried_again(served, monkeypatch, capsys):
    answers = [lambda handler: handler.send_error(503), SimpleHTTPRequestHandler.do_GET]
    monkeypatch.setattr(SimpleHTTPRequestHandler, "do_GET", lambda handler: answers.pop(0)(handler))
    assert load("cifar10").classes[-1] == "truck"
    assert not answers
    assert "100%" in capsys.readouterr().err


def test_a_damaged_download_is_replaced(served, tmp_path):
    load("cifar10")
    (tmp_path / "cache/cifar10/cifar-10-binary.tar.gz").write_bytes(b"damaged")
    test = load("cifar10").test
    assert (test.images == (10, 20, 30)).all()
    assert test.labels.tolist() == list(range(10))


@pytest.mark.parametrize(
    ("spoil", "cause"), [(Path.unlink, "404"), (lambda path: path.write_bytes(b"other"), "MD5")]
)
def test_a_failed_download_is_one_line_and_is_not_kept(spoil, cause, served, tmp_path):
    spoil(served / "cifar-10-binary.tar.gz")
    with pytest.raises(OSError, match=rf"\Acannot download \S+binary.tar.gz .*{cause}.*\Z"):
        load("cifar10")
    assert not any((tmp_path / "cache/cifar10").iterdir())
