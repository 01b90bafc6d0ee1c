"""`numbaconv classify`."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.console import Console

from numbaconv import dispatch
from numbaconv.core import arrays
from numbaconv.models.pretrained import REPOSITORIES
from numbaconv.training.classifier import Classifier

DEFAULT_MODEL = "resnet18"
SHOWN = 5


def classify(
    photos: Annotated[list[Path], typer.Argument(help="Image files.", readable=False)],
    model: Annotated[
        str | None, typer.Option(help=f"{', '.join(REPOSITORIES)}  [default: {DEFAULT_MODEL}]")
    ] = None,
    device: Annotated[str, typer.Option(help="See `numbaconv devices`.")] = "cpu",
    weights: Annotated[Path | None, typer.Option(help="A file from `numbaconv train`.")] = None,
) -> None:
    """Print the five likeliest classes of each photograph."""
    dispatch.find_device(device)
    classifier = (
        Classifier.load(weights) if weights else Classifier.pretrained(model or DEFAULT_MODEL)
    )
    if model and model != classifier.name:
        raise ValueError(f"--model is {model}, but {weights} holds a {classifier.name}")
    classifier.model.to(device)
    frozen = classifier.model.freeze()
    console, failed = Console(stderr=True), False
    for photo in photos:
        try:
            x = classifier.preparation.read(photo, partial(_note, photo))
        except ValueError as error:
            print(f"Error: {error}", file=sys.stderr)
            failed = True
            continue
        with console.status("Classifying (the first run compiles the kernels)"):
            probabilities = _softmax(arrays.to_host(frozen(x))[0])
        print(typer.format_filename(photo))
        for label in np.argsort(-probabilities, kind="stable")[:SHOWN]:
            print(
                f"{probabilities[label]:8.1%}  {typer.format_filename(classifier.classes[label])}"
            )
    if failed:
        raise typer.Exit(1)


def _note(photo: Path, remark: str) -> None:
    print(f"Note: {photo}: {remark}", file=sys.stderr)


def _softmax(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise ValueError("the model's result is not finite, so its weights are damaged")
    odds = np.exp(logits - logits.max())
    return odds / odds.sum()
