"""`numbaconv profile`"""

import json
import pkgutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numba.core import event
from rich.console import Console

from numbaconv import dispatch, nn, photos, profiling
from numbaconv.core import arrays
from numbaconv.models import CATALOGUE
from numbaconv.nn.convolution import Convolution
from numbaconv.training import signatures

TOLERANCE = 1e-5
SHORT_TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2}
OWN_SIZE = 32
EMULATOR_NOTE = "The emulator checks results. Its speed says nothing of a GPU, so nothing is timed."
MODELS = f"{', '.join(CATALOGUE)}, or package.module:function"


def profile(
    model: Annotated[str, typer.Argument(help=MODELS)] = "simple_cnn",
    batch: Annotated[int, typer.Option(min=1, help="Copies of the image in the batch.")] = 1,
    size: Annotated[int | None, typer.Option(min=1, help="The input's side.")] = None,
    image: Annotated[Path | None, typer.Option(help="Use this photograph.")] = None,
    device: Annotated[str, typer.Option(help="See `numbaconv devices`.")] = "cpu",
    check: Annotated[bool, typer.Option("--check", help="Compare with the reference.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Draw the figures into this file.")] = None,
) -> None:
    """Count and time each layer of a model, forward and backward, on a photograph."""
    dispatch.find_device(device)
    if plot is not None:
        plot = _plot_file(plot)
    network = CATALOGUE[model].build() if model in CATALOGUE else _own_model(model)
    image = image or photos.sample_photo()
    size = size or (CATALOGUE[model].size if model in CATALOGUE else OWN_SIZE)
    x = _input_for(network, batch, size, image)
    console = Console(stderr=True, markup=False)
    notes = event.install_listener("numba:compile", _CompileNotes(console))
    with notes, console.status("Profiling", refresh_per_second=4), redirect_stdout(sys.stderr):
        report = profiling.profile(network, x, check=check, device=device)
    figures = report.to_dict()
    heading = f"{model} on {device}; input {'x'.join(map(str, x.shape))} from {image.name}"
    if device == "emulator":
        heading += f"\n{EMULATOR_NOTE}"
    finite = json.loads(json.dumps(figures), parse_constant=lambda _: None)  # JSON has no NaN
    print(json.dumps(finite, indent=2) if as_json else f"{heading}\n\n{report}")
    if plot is not None:
        signatures.save_signed(report.plot(), plot, "profile")
    dtypes = (parameter.data.dtype.name for parameter in network.parameters())
    tolerance = max((SHORT_TOLERANCES.get(name, TOLERANCE) for name in dtypes), default=TOLERANCE)
    wrong = [layer["name"] for layer in figures["layers"] if layer.get("error", 0) > tolerance]
    if wrong:
        raise ValueError(f"the error is over {tolerance} in layer {', '.join(wrong)}")


def _plot_file(given: Path) -> Path:
    path = given if given.suffix else given.with_suffix(".png")
    if not path.resolve().parent.is_dir():
        raise ValueError(f"cannot write {path}: its folder does not exist")
    if not signatures.is_free(path, "profile"):
        raise ValueError(
            f"{path} exists, and `numbaconv profile` did not draw it; choose another --plot"
        )
    return path


def _own_model(name: str) -> nn.Layer:
    if ":" not in name:
        raise ValueError(f"MODEL must be one of {MODELS}, got {name!r}")
    sys.path.insert(0, "")  # as under `python -m`, modules in the current folder are found
    try:
        with redirect_stdout(sys.stderr):  # what it prints must not end up in the JSON
            model = pkgutil.resolve_name(name)()
    except Exception as error:  # the user's code can raise anything
        raise ValueError(f"cannot build {name}: {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Layer):
        raise TypeError(f"{name} must return a numbaconv.nn layer, got {type(model).__name__}")
    return model


def _input_for(model: nn.Layer, batch: int, size: int, image: Path) -> np.ndarray:
    """The photograph, in the rank and the channels that the first convolution takes."""
    first = next((each for _, each in model.walk() if isinstance(each, Convolution)), None)
    channels, rank = (first.in_channels, first.rank) if first else (3, 2)
    x = arrays.empty((batch, channels, *[size] * rank), arrays.Format(np.dtype(np.float32), True))
    photo = photos.read_photo(image, size)
    planes = photo if channels == 3 else photo.mean(axis=0, keepdims=True)
    x[:] = {1: planes[:, size // 2], 2: planes, 3: planes[:, None]}[rank]
    return x


class _CompileNotes(event.Listener):
    """Prints a line for each kernel that is not in the cache yet."""

    def __init__(self, console: Console) -> None:
        self.console = console

    def on_start(self, compilation: event.Event) -> None:
        name = compilation.data["dispatcher"].py_func.__qualname__
        if name.endswith("_kernel"):
            self.console.print(f"Compiling {name} (first run only)", highlight=False)

    def on_end(self, compilation: event.Event) -> None:
        pass
