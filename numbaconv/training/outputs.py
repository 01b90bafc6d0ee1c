"""Choose the files of a run, and find out before training that they can be written."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

SUFFIX = ".safetensors"


class Outputs(NamedTuple):
    weights: Path
    plot: Path


@contextmanager
def reserve(output: Path, model: str) -> Iterator[Outputs]:
    """The files that `output` names or, if it is a folder, new ones inside it."""
    try:
        outputs = _new_in(output, model) if output.is_dir() else _named(output)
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
    outputs = _files(output.with_suffix("") if output.suffix == SUFFIX else output)
    tempfile.TemporaryFile(dir=output.parent).close()
    for path in filter(Path.exists, outputs):
        path.open("ab").close()
    return outputs


def _files(stem: Path) -> Outputs:
    return Outputs(Path(f"{stem}{SUFFIX}"), Path(f"{stem}.png"))
