"""The `numbaconv` command."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from numba.core import event
from rich.console import Console

from numbaconv import arrays, dispatch, models, options, photos, profiling

TOLERANCE = 1e-5
EMULATOR_NOTE = "The emulator checks results. Its speed says nothing of a GPU, so nothing is timed."
GPU_NOTE = "Times include copying each layer's arrays to the GPU and back."

app = typer.Typer(
    help="Convolution and pooling as hand-written Numba kernels.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command()
def profile(
    model: Annotated[str, typer.Argument(help=", ".join(models.__all__))] = "simple_cnn",
    batch: Annotated[int, typer.Option(min=1, help="Copies of the image in the batch.")] = 1,
    size: Annotated[int, typer.Option(min=1, help="Height and width of the input.")] = 32,
    image: Annotated[Path | None, typer.Option(help="Use this photograph.")] = None,
    device: Annotated[str, typer.Option(help="See `numbaconv devices`.")] = "cpu",
    check: Annotated[bool, typer.Option("--check", help="Compare with the reference.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
) -> None:
    """Count and time each layer of a model, forward and backward, on a photograph."""
    network = getattr(models, options.choice("MODEL", model, tuple(models.__all__)))()
    dispatch.find_device(device)
    image = image or photos.sample_photo()
    x = arrays.empty((batch, 3, size, size), arrays.Format(np.dtype(np.float32), True))
    x[:] = photos.read_photo(image, size)
    console = Console(stderr=True)
    notes = event.install_listener("numba:compile", _CompileNotes(console))
    with notes, console.status(f"Profiling {model}", refresh_per_second=4):
        report = profiling.profile(network, x, check=check, device=device)
    figures = report.to_dict()
    heading = f"{model} on {device}; input {'x'.join(map(str, x.shape))} from {image.name}"
    if device != "cpu":
        heading += "\n" + (EMULATOR_NOTE if device == "emulator" else GPU_NOTE)
    print(json.dumps(figures, indent=2) if as_json else f"{heading}\n\n{report}")
    wrong = [layer["name"] for layer in figures["layers"] if layer.get("error", 0) > TOLERANCE]
    if wrong:
        raise ValueError(f"the error is over {TOLERANCE} in layer {', '.join(wrong)}")


@app.command()
def devices() -> None:
    """List the devices, with the reason and the fix for any that cannot be used."""
    for device in dispatch.devices():
        print(device)


class _CompileNotes(event.Listener):
    """Prints a line for each kernel that is not in the cache yet."""

    def __init__(self, console: Console) -> None:
        self.console = console

    def on_start(self, compilation: Any) -> None:
        name = compilation.data["dispatcher"].py_func.__qualname__
        if name.endswith("_kernel"):
            self.console.print(f"Compiling {name} (first run only)", highlight=False)

    def on_end(self, compilation: Any) -> None:
        pass


def main() -> None:
    try:
        app()
    except (ValueError, TypeError, OSError, MemoryError) as error:
        sys.exit(f"Error: {error}")
