"""Choose the files of a run, and find out before training that they can be written."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

from numbaconv.training import signatures
from numbaconv.training.classifier import is_saved_by_train

SUFFIX = ".safetensors"


class Outputs(NamedTuple):
    weights: Path
    plot: Path


@contextmanager
def reserve(output: str, model: str) -> Iterator[Outputs]:
    """The files that `output` names or, if it is a folder, new ones inside it."""
    path = Path(output)
    try:
        if output.endswith(("/", os.sep)):  # a `Path` forgets that it ended so
            path.mkdir(parents=True, exist_ok=True)
        outputs = _new_in(path, model) if path.is_dir() else _named(path)
    except OSError as error:
        raise OSError(f"cannot write to {output}: {error.strerror}") from None
    try:
        yield outputs
    finally:
        with suppress(OSError):
            if outputs.plot.stat().st_size == 0:
                outputs.plot.unlink()


def _new_in(folder: Path, model: str) -> Outputs:
    numbers = count(2)
    outputs = _files(folder / model)
    while True:
        if not outputs.weights.exists():
            with suppress(FileExistsError):
                outputs.plot.touch(exist_ok=False)  # so that a run beside this one passes it over
                return outputs
        outputs = _files(folder / f"{model}-{next(numbers)}")


def _named(output: Path) -> Outputs:
    """Only an earlier run's files are replaced. If the plot's name is taken, it gets another."""
    stem = output.with_suffix("") if output.suffix == SUFFIX else output
    weights, plot = _files(stem)
    tempfile.TemporaryFile(dir=output.parent).close()
    if weights.exists() and not is_saved_by_train(weights):
        raise ValueError(
            f"{weights} exists, and `numbaconv train` did not write it; choose another --output"
        )
    plots = chain([plot], (Path(f"{stem}-plot{number}.png") for number in count(1)))
    outputs = Outputs(weights, next(each for each in plots if signatures.is_free(each, "train")))
    for path in filter(Path.exists, outputs):
        path.open("ab").close()
    return outputs


def _files(stem: Path) -> Outputs:
    return Outputs(Path(f"{stem}{SUFFIX}"), Path(f"{stem}.png"))
