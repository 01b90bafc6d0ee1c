"""Data sets that are folders of images: their classes, their splits, and what is left out."""

import numpy as np
import pytest
from PIL import Image

from tests.training.helpers import assert_refused, load, load_with_notes, write_images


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


def test_an_accent_is_the_same_however_it_is_written(tmp_path):
    composed, decomposed = "caf\u00e9", "cafe\u0301"
    write_images(tmp_path / "train", {composed: 2, "tea": 2}, "L")
    write_images(tmp_path / "test", {decomposed: 1, "tea": 1}, "L")
    _, test, classes, _ = load(tmp_path)
    assert (classes, test.labels.tolist()) == ([composed, "tea"], [0, 1])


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
