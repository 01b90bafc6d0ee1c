"""Find the data in a folder: IDX files, or a folder of images for each class."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from numbaconv.photos.preparation import Note
from numbaconv.training.formats import TEST_WORDS, TRAIN_WORDS

IDX_NAME = re.compile(r"(train|t10k)-(images|labels)[-.]idx\d-ubyte(\.gz)?")
IMAGE_NAME = re.compile(r".*\.(avif|bmp|gif|jpe?g|jfif|png|p[bgnp]m|tiff?|webp)", re.IGNORECASE)
# What file managers leave behind, which is skipped without a note.
LITTER = re.compile(r"\._.*|\.DS_Store|__MACOSX|Thumbs\.db|desktop\.ini")
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # as in seg_train, TrainSet and TEST
MENTIONED = 3

Listing = dict[Path, str]  # each image's class


def idx_files(folder: Path, note: Note) -> list[tuple[Path, Path]]:
    """The files of images and labels for training, then those for testing; or none at all."""
    found = {
        match.group(1, 2): path
        for path in _entries(folder)
        if (match := IDX_NAME.fullmatch(path.name)) and not path.is_dir()
    }
    if not found:
        return []
    parts = sorted({"train", *(part for part, _ in found)}, reverse=True)
    for part in parts:
        for kind, rank in (("images", 3), ("labels", 1)):
            if (part, kind) not in found:
                raise ValueError(f"{folder} has no {part}-{kind}-idx{rank}-ubyte, gzipped or not")
    _note_unused(folder, found.values(), note)
    return [(found[part, "images"], found[part, "labels"]) for part in parts]


def list_images(folder: Path, note: Note) -> list[Listing]:
    """The images for training, then those for testing if the folder sets any apart."""
    top = folder
    # A lone folder of folders is no class: an archive wrapped it around the data.
    while len(inside := _folders(top)) == 1 and _folders(inside[0]) and not _is_loop(inside[0]):
        top = inside[0]
    splits = _splits(top)
    listings = splits or [_classes(top)]
    _note_unused(folder, [path for listing in listings for path in listing], note)
    if not listings[0]:
        raise ValueError(
            f"{folder} holds neither IDX files nor a folder of images for each class "
            "(AVIF, BMP, GIF, JPEG, PNG, PNM, TIFF or WebP)"
        )
    if not splits:
        _question_classes(top, listings[0], note)
    return [*map(_with_composed_names, listings)]


def _with_composed_names(listing: Listing) -> Listing:
    """macOS may write an accented letter as two characters, where others write one."""
    return {path: unicodedata.normalize("NFC", name) for path, name in listing.items()}


def mention(paths: Sequence[Path | str]) -> str:
    more = f" and {len(paths) - MENTIONED:,} more" if len(paths) > MENTIONED else ""
    return ", ".join(map(str, paths[:MENTIONED])) + more


def _splits(folder: Path) -> list[Listing]:
    """The training set and any test set, if `folder` has a folder of classes for each."""
    children = _folders(folder)
    # Images that lie directly in train/ make it a class, as among cars and planes.
    trains, tests = (
        {child: found for child in _named(children, words) if (found := _classes(_unwrap(child)))}
        for words in (TRAIN_WORDS, TEST_WORDS)
    )
    trains = {child: found for child, found in trains.items() if len(set(found.values())) > 1}
    if not trains:
        return []
    train, *rivals = trains
    tests = {child: found for child, found in tests.items() if child not in trains}
    others = [child for child in children if child != train and any(_images(child))]
    if others and not _named(others, TEST_WORDS):
        raise ValueError(
            f"cannot tell whether {train} is the training set or a class beside {mention(others)}; "
            "give it to --data if it is the training set, and rename it if it is a class"
        )
    if rivals and train.name.lower() not in TRAIN_WORDS:
        raise ValueError(f"cannot tell which to train on of {mention(list(trains))}; name it train")
    return [trains[train], *tests.values()][:2]


def _question_classes(folder: Path, listing: Listing, note: Note) -> None:
    """Raise or warn where the folders that were taken for classes look like splits."""
    classes = [folder / name for name in sorted(set(listing.values()))]
    trains, tests = _named(classes, TRAIN_WORDS), _named(classes, TEST_WORDS)
    # A word that all share, as in negative_test and positive_test, says nothing of splits.
    shared_words = set.intersection(*(set(_words(each.name)) for each in classes))
    if tests and {*trains, *tests} == set(classes) and shared_words.isdisjoint(TEST_WORDS):
        raise ValueError(
            f"{mention(classes)}: these look like splits, so {folder} needs a folder of images "
            "for each class inside train/"
        )
    inside = [{each.name for each in _folders(parent)} for parent in classes]
    if len(shared := sorted(set.intersection(*inside))) > 1:
        note(f"the classes are {mention(classes)}, not the folders in each: {mention(shared)}")
    elif trains and tests:
        note(f"{trains[0]} and {tests[0]} hold no folders of classes, so they are read as classes")


def _named(folders: list[Path], words: tuple[str, ...]) -> list[Path]:
    """Those with one of `words` in their names: first where it is the whole name."""
    whole = [each for word in words for each in folders if each.name.lower() == word]
    partly = [each for word in words for each in folders if word in _words(each.name)]
    return list(dict.fromkeys(whole + partly))


def _words(name: str) -> list[str]:
    return [word.lower().removesuffix("set") for word in WORD.findall(name)]


def _unwrap(folder: Path) -> Path:
    """Step into the folder that an archive wraps around its content: seg_train/seg_train."""
    inside = _folders(folder)
    is_wrapper = len(inside) == 1 and inside[0].name == folder.name and _folders(inside[0])
    return inside[0] if is_wrapper else folder


def _classes(folder: Path) -> Listing:
    return {path: each.name for each in _folders(folder) for path in _images(each)}


def _images(folder: Path) -> Iterator[Path]:
    """Those at any depth. Unlike `rglob`, it follows links, and fails on what it cannot list."""
    for path in _entries(folder):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            if not _is_loop(path):
                yield from _images(path)
        elif IMAGE_NAME.fullmatch(path.name):
            yield path


def _is_loop(folder: Path) -> bool:
    return folder.is_symlink() and any(map(folder.samefile, folder.parents))


def _folders(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir() and not path.name.startswith(".")]


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not LITTER.fullmatch(path.name))


def _note_unused(root: Path, used: Collection[Path], note: Note) -> None:
    """Name each folder of which nothing is used, and the other unused files by their suffix."""
    files = set(used)
    holders = {path.parent.relative_to(root) for path in files}
    entered = {root, *(root / each for holder in holders for each in (holder, *holder.parents))}
    by_suffix = defaultdict(list)
    for path in (path for folder in sorted(entered) for path in _entries(folder)):
        if path in entered or path in files:
            continue
        if path.is_dir():
            content = mention(sorted(each.name for each in path.glob("*"))) or "nothing"
            note(f"not using the folder {path}, which holds {content}")
        else:
            by_suffix[path.suffix.lower()].append(path)
    for paths in by_suffix.values():
        note(f"not using {mention(paths)}")
