"""The `numbaconv` command."""

import io
import sys

import typer

from numbaconv import dispatch
from numbaconv.cli import classify, profile, trace, train

app = typer.Typer(
    help="Convolution and pooling as hand-written Numba kernels.",
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,
)
for command in (profile.profile, train.train, classify.classify):
    app.command()(command)
app.command(context_settings=trace.SETTINGS)(trace.trace)


@app.command()
def devices() -> None:
    """List the devices, with the reason and the fix for any that cannot be used."""
    for device in dispatch.devices():
        print(device)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every console has every letter
    try:
        app()
    except (ValueError, TypeError, OSError, MemoryError, RuntimeError) as error:
        sys.exit(f"Error: {error}")
