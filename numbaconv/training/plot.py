"""Draw the loss and the accuracy of a run."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from numbaconv.training import signatures
from numbaconv.training.loop import Epoch

POINTS_PER_EPOCH = 20


def save_loss_plot(history: Sequence[Epoch], title: str, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import, and only needed here
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(9, 3.6), dpi=120, layout="constrained")
    figure.suptitle(title, parse_math=False)
    loss, accuracy = figure.subplots(1, 2, sharex=True, width_ratios=(3, 2))

    # The loss of single batches is too noisy to read, so each point is the mean of several.
    points = min(POINTS_PER_EPOCH, len(history[0].losses))
    means = [run.mean() for epoch in history for run in np.array_split(epoch.losses, points)]
    numbers = range(1, len(history) + 1)
    loss.plot((np.arange(len(means)) + 0.5) / points, means, ".-", markersize=2, label="training")
    loss.plot(numbers, [epoch.test_loss for epoch in history], "o-", color="C1", label="test")
    loss.set(ylabel="cross-entropy loss", xlim=(0, len(history) * 1.04), ylim=(0, None))
    loss.legend()
    accuracy.plot(numbers, [100 * epoch.accuracy for epoch in history], "o-", color="C1")
    accuracy.set(ylabel="test accuracy (%)")
    for axes in (loss, accuracy):
        axes.set(xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)

    signatures.save_signed(figure, path, "train")
