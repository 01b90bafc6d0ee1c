"""Open an ONNX file as an inference graph. The `onnx` package is imported only then.

reading.py      reads and checks the file, and brings it to one version of the operators
translation.py  walks its nodes, and tells values from arithmetic on sizes
rules.py        each of ONNX's operators as the graph's
source.py       a node of the file, as a rule reads it
"""

import os

from numbaconv import dispatch
from numbaconv.graph import FrozenModel, optimise


def load_onnx(path: str | os.PathLike, device: str | None = None) -> FrozenModel:
    """The convolutional network in an ONNX file, as a frozen model.

    A file with operators or attributes that the library lacks raises one `ValueError`, which names
    them all.
    """
    place = None if device is None else dispatch.find_device(device).name
    try:
        from numbaconv.onnx import reading, translation
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}; install numbaconv's extra `onnx`") from error
    graph = translation.translate(reading.read(path), place, source=os.fspath(path))
    return FrozenModel(translation.on_device(optimise(graph)))
