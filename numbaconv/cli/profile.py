"""`numbaconv profile`"""

import json
import pkgutil
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numba.core import event
from rich.console import Console

from numbaconv import dispatch, nn, photos, profiling
from numbaconv.core import arrays
from numbaconv.core.problem import Shape
from numbaconv.models import CATALOGUE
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
    shape: Annotated[str | None, typer.Option(help="Use random data, such as 8,3,224,224.")] = None,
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
    x: np.ndarray | Shape
    if shape is None:
        image = image or photos.sample_photo()
        size = size or (CATALOGUE[model].size if model in CATALOGUE else OWN_SIZE)
        x = _input_for(network, batch, size, image)
        source = f"{'x'.join(map(str, x.shape))} from {image.name}"
    elif (batch, size, image) != (1, None, None):
        raise ValueError("--shape is the whole input, so leave out --batch, --size and --image")
    else:
        x = _read_shape(shape)
        source = f"{'x'.join(map(str, x))}, random"
    console = Console(stderr=True, markup=False)
    notes = event.install_listener("numba:compile", _CompileNotes(console))
    with notes, console.status("Profiling", refresh_per_second=4), redirect_stdout(sys.stderr):
        report = profiling.profile(network, x, check=check, device=device)
    figures = report.to_dict()
    heading = f"{model} on {device}; input {source}"
    if device == "emulator":
        heading += f"\n{EMULATOR_NOTE}"
    finite = json.loads(json.dumps(figures), parse_constant=lambda _: None)  # JSON has no NaN
    print(json.dumps(finite, indent=2) if as_json else f"{heading}\n\n{report}")
    if plot is not None:
        signatures.save_signed(report.plot(), plot, "profile")
    dtypes = (str(each.data.dtype).removeprefix("torch.") for each in network.parameters())
    tolerance = max((SHORT_TOLERANCES.get(name, TOLERANCE) for name in dtypes), default=TOLERANCE)
    wrong = [layer["name"] for layer in figures["layers"] if (layer.get("error") or 0) > tolerance]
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


def _read_shape(text: str) -> Shape:
    sizes = re.split(r"[x,\s]+", text.strip("()[], "))
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise ValueError(f"--shape must be sizes such as 8,3,224,224, got {text!r}")
    return tuple(map(int, sizes))


def _own_model(name: str) -> Any:
    if ":" not in name:
        raise ValueError(f"MODEL must be one of {MODELS}, got {name!r}")
    sys.path.insert(0, "")  # as under `python -m`, modules in the current folder are found
    try:
        with redirect_stdout(sys.stderr):  # what it prints must not end up in the JSON
            model = pkgutil.resolve_name(name)()
    except Exception as error:  # the user's code can raise anything
        raise ValueError(f"cannot build {name}: {type(error).__name__}: {error}") from error
    if not (isinstance(model, nn.Layer) or profiling.is_module(model)):
        kind = type(model).__name__
        raise TypeError(f"{name} must return {profiling.KINDS_OF_MODEL}, got {kind}")
    return model


def _input_for(model: Any, batch: int, size: int, image: Path) -> np.ndarray:
    """The photograph, in the rank and the channels that the first convolution takes."""
    is_ours = isinstance(model, nn.Layer)
    layers = (each for _, each in model.walk()) if is_ours else model.modules()
    first = next((each for each in layers if _is_convolution(each)), None)
    channels, rank = (first.in_channels or 3, len(first.kernel_size)) if first else (3, 2)
    form = arrays.Format(np.dtype(np.float32), channels_last=is_ours)
    x = arrays.empty((batch, channels, *[size] * rank), form)
    photo = photos.read_photo(image, size)
    planes = photo if channels == 3 else photo.mean(axis=0, keepdims=True)
    x[:] = {1: planes[:, size // 2], 2: planes, 3: planes[:, None]}[rank]
    return x


def _is_convolution(layer: object) -> bool:
    """Of either library."""
    has_sizes = hasattr(layer, "in_channels") and hasattr(layer, "weight")
    return has_sizes and isinstance(getattr(layer, "kernel_size", None), tuple)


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
