import gzip
import hashlib
import io
import struct
import tarfile
import tracemalloc
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from threading import Thread

import numpy as np
import pytest
from PIL import Image

from numbaconv.training import datasets, downloads, formats

IMAGES = np.random.default_rng(0).integers(0, 256, (20, 8, 8, 3), np.uint8)
GRAY = IMAGES[..., 0]
LABELS = np.arange(20, dtype=np.uint8) % 10
FASHION = Path("/usr/share/datasets/fashion-mnist")


def load(source, sizes=range(4, 1000), seed=0):
    return datasets.load(str(source), sizes, 16, seed)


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


def assert_refused(source, *expected):
    with pytest.raises(ValueError, match=r"\A.+\Z") as refusal:
        load(source)
    for words in expected:
        assert str(words) in str(refusal.value)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"images": GRAY}, "it holds ['images']"),
        ({"x_train": GRAY, "y_train": LABELS, "x_test": GRAY}, "not x_train, y_train, x_test and"),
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
