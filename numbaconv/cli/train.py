"""`numbaconv train`."""

import math
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from threading import Event
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from numbaconv import dispatch, models
from numbaconv.core import options
from numbaconv.training import datasets, outputs
from numbaconv.training.classifier import CLASSIFIERS, Classifier
from numbaconv.training.downloads import PUBLISHED
from numbaconv.training.loop import Diverged, Epoch, Trainer
from numbaconv.training.plot import save_loss_plot

DATA_HELP = f"{', '.join(PUBLISHED)}, a folder of IDX files or of images by class, or an .npz."
SIZE_HELP = "Height and width to resize the images to.  [default: the nearest that the model takes]"
OUTPUT_HELP = "A file for the weights, or a folder/ for a new one. The plot goes beside it."
NAMED_CLASSES = 10
INTERRUPTED = 128 + signal.SIGINT


def train(
    model: Annotated[str, typer.Argument(help=", ".join(CLASSIFIERS))],
    data: Annotated[str, typer.Option(help=DATA_HELP)],
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training images.")] = 10,
    batch: Annotated[int, typer.Option(min=1, help="Images in each step.")] = 64,
    learning_rate: Annotated[float, typer.Option(help="Adam's, at the first step.")] = 1e-3,
    size: Annotated[int | None, typer.Option(min=1, help=SIZE_HELP)] = None,
    seed: Annotated[int, typer.Option(min=0, help="For the weights, order and split.")] = 0,
    device: Annotated[str, typer.Option(help="See `numbaconv devices`.")] = "cpu",
    output: Annotated[str, typer.Option(metavar="PATH", help=OUTPUT_HELP)] = ".",
) -> None:
    """Train a classifier from scratch, and save its weights and a plot of its loss."""
    if model == "unet":
        raise ValueError(
            f"unet segments images; train takes a classifier: {', '.join(CLASSIFIERS)}"
        )
    entry = models.CATALOGUE[options.choice("MODEL", model, CLASSIFIERS)]
    if size and size not in entry.sizes:
        smallest, largest = entry.sizes[0], entry.sizes[-1]
        bound = f"at least {smallest}" if size < smallest else f"at most {largest}"
        raise ValueError(f"--size must be {bound} for {model}, got {size}")
    if not 0 < learning_rate < math.inf:
        raise ValueError(f"--learning-rate must be a positive number, got {learning_rate}")
    dispatch.find_device(device)

    with outputs.reserve(output, model) as files:
        path = datasets.locate(data)
        with Console(stderr=True).status("Reading the images"):
            sizes = range(size, size + 1) if size else entry.sizes
            dataset = datasets.load(path, sizes, entry.size, seed, _note)
        classes, wants = dataset.classes, dataset.preparation
        network = entry.build(in_channels=wants.channels, num_classes=len(classes), seed=seed)
        network.to(device)
        print(f"{model} on {device}: {_summary(dataset)}", flush=True)
        trainer = Trainer(network, dataset, epochs, batch, learning_rate, seed)
        _run(trainer, epochs, Classifier(model, network, classes, wants), files)


def _note(text: str) -> None:
    print(f"Note: {text}", file=sys.stderr)


def _summary(dataset: datasets.Dataset) -> str:
    train, test, classes, wants = dataset
    names = [*classes[:NAMED_CLASSES], *["..."] * (len(classes) > NAMED_CLASSES)]
    return (
        f"{len(train.labels):,} training and {len(test.labels):,} test images of "
        f"{wants.channels}x{wants.size}x{wants.size}, in {len(classes):,} classes: "
        f"{typer.format_filename(', '.join(names))}"
    )


def _run(trainer: Trainer, epochs: int, classifier: Classifier, files: outputs.Outputs) -> None:
    history: list[Epoch] = []
    saved = "No epoch finished, so nothing was saved."
    weights, plot = map(typer.format_filename, files)
    try:
        with _deferred_interrupt() as interrupt:
            for number in range(1, epochs + 1):
                label = f"Epoch {number:{len(str(epochs))}}/{epochs}"
                epoch = _run_epoch(trainer, label, interrupt)
                history.append(epoch)
                classifier.save(files.weights)
                saved = f"The weights of epoch {number} are in {weights}, and the plot in {plot}."
                save_loss_plot(history, classifier.name, files.plot)
                print(
                    f"{label}  loss {fmean(epoch.losses):.4f}  test loss {epoch.test_loss:.4f}  "
                    f"test accuracy {epoch.accuracy:.2%}  {epoch.seconds:.1f} s",
                    flush=True,
                )
    except KeyboardInterrupt:
        print(f"Interrupted. {saved}", file=sys.stderr)
        raise typer.Exit(INTERRUPTED) from None
    except Diverged as error:
        raise ValueError(f"{error}. {saved}") from None
    print(saved)


def _run_epoch(trainer: Trainer, label: str, interrupt: Event) -> Epoch:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(label, total=trainer.batches)

        def after_batch() -> None:
            progress.advance(task)
            if interrupt.is_set():
                raise KeyboardInterrupt

        return trainer.run_epoch(after_batch)


@contextmanager
def _deferred_interrupt() -> Iterator[Event]:
    """Only note the first Ctrl-C, so that it cannot land in the compiler or between two files."""
    interrupt = Event()

    def note(*_: object) -> None:
        interrupt.set()
        signal.signal(signal.SIGINT, previous)

    previous = signal.signal(signal.SIGINT, note)
    try:
        yield interrupt
    finally:
        signal.signal(signal.SIGINT, previous)
