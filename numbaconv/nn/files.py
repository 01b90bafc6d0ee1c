"""Weight files: safetensors, with a model's state dictionary and a format version."""

import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from numbaconv.nn.layer import Layer
from numbaconv.nn.optimizers import Optimizer

VERSION_KEY, VERSION = "numbaconv_format", "1"
# Its tensors are stored alike, but a reader of format 1 would miss the scale in its metadata.
SCALED_VERSION = "2"
OTHER_FORMATS = {
    **dict.fromkeys((".pth", ".pt", ".ckpt"), "a PyTorch checkpoint"),
    **dict.fromkeys((".h5", ".keras"), "a Keras file"),
    **dict.fromkeys((".npy", ".npz"), "a NumPy file"),
    **dict.fromkeys((".pkl", ".pickle"), "a pickle"),
    ".onnx": "an ONNX model, which `load_onnx` opens",
}


def save(
    model: Layer | Optimizer, path: str | os.PathLike, metadata: Mapping[str, str] | None = None
) -> None:
    """Write a model's or an optimizer's state. The file is replaced whole, or not at all."""
    import safetensors.numpy

    _check_model(model)
    notes = {VERSION_KEY: VERSION, **(metadata or {})}
    if not all(isinstance(text, str) for pair in notes.items() for text in pair):
        raise TypeError(f"metadata must map text to text, got {metadata!r}")
    content = safetensors.numpy.save(model.state_dict(), notes)
    target = Path(path).resolve()
    draft = target.parent / f".{uuid.uuid4().hex}.partial"
    try:
        with draft.open("xb") as file:
            if target.is_file():
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror}") from None
    finally:
        if os.path.exists(draft):
            draft.unlink()


def load(model: Layer | Optimizer, path: str | os.PathLike) -> None:
    """Read a file into the model. If it is damaged or does not fit, raise and change nothing."""
    _check_model(model)
    state = read_state(path)
    try:
        model.load_state_dict(state)
    except (ValueError, TypeError) as error:
        owner = "model" if isinstance(model, Layer) else "optimizer"
        raise ValueError(f"{path} does not fit this {owner}: {error}") from None


def read_state(path: str | os.PathLike) -> dict[str, np.ndarray]:
    state = {}
    with _opened(path) as file:
        for key in file.keys():  # noqa: SIM118  (it is no dictionary)
            try:
                state[key] = file.get_tensor(key)
            except (TypeError, AttributeError):
                dtype = file.get_slice(key).get_dtype()
                raise ValueError(
                    f"{path}: {key!r} has the type {dtype}, which NumPy lacks"
                ) from None
    return state


def read_metadata(path: str | os.PathLike) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata() or {}


@contextmanager
def _opened(path: str | os.PathLike) -> Iterator[Any]:
    import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16)
    from safetensors import SafetensorError, safe_open

    with Path(path).open("rb") as stored:  # Python's errors name the file and the cause
        has_header = stored.read(9).endswith(b"{")  # JSON, after its length in 8 bytes
    if not has_header and (other := OTHER_FORMATS.get(Path(path).suffix.lower())):
        raise ValueError(
            f"{path} is {other}; weights must be a safetensors file, as `nn.save` and "
            "`numbaconv train` write"
        )
    try:
        with safe_open(path, "numpy") as file:
            version = (file.metadata() or {}).get(VERSION_KEY, VERSION)
            if version not in (VERSION, SCALED_VERSION):
                raise ValueError(f"{path} has format version {version}; upgrade numbaconv")
            yield file
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or no safetensors file: {error}") from None


def _check_model(model: object) -> None:
    if not isinstance(model, Layer | Optimizer):
        raise TypeError(
            f"model must be a numbaconv.nn layer or optimizer, got {type(model).__name__}"
        )
