"""Which thread touched which element, as a figure."""

from math import prod

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator

from numbaconv.core.figures import Figure
from numbaconv.core.window import ceil_div
from numbaconv.tracing.recording import Touches

VERBS = {"read": "read", "write": "written", "atomic": "updated"}
MOST_NUMBERS_ACROSS, MARGIN = 14, 2


def draw(found: list[Touches], threads: int, title: str) -> Figure:
    across = 2 if len(found) == 4 else min(max(len(found), 1), 3)
    down = ceil_div(len(found), across) or 1
    figure = Figure(figsize=(3.2 * across + 0.8, 2.9 * down + 0.3), layout="constrained")
    figure.suptitle(title)
    colours = ScalarMappable(
        Normalize(-0.5, threads - 0.5), colormaps["viridis"].with_extremes(bad="0.93")
    )
    for number, touches in enumerate(found, 1):
        axes = figure.add_subplot(down, across, number)
        axes.set_title(f"{touches.label.name} ({touches.space}), {VERBS[touches.kind]}", size=10)
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        (_image if len(touches.label.shape) > 1 else _pairs)(axes, touches, colours)
    if found:
        figure.colorbar(colours, ax=figure.axes, label="thread", ticks=MaxNLocator(integer=True))
    return figure


def _pairs(axes: Axes, touches: Touches, colours: ScalarMappable) -> None:
    """A dot for each thread and each element that it touched."""
    threads, elements = np.unique([touches.threads, touches.cells], axis=1)
    side = np.clip(130 / max(np.ptp(elements), np.ptp(threads), 1), 1.5, 7)
    axes.scatter(elements, threads, side**2, colours.to_rgba(threads), marker="s", linewidths=0)
    axes.set(xlabel="element", ylabel="thread")


def _image(axes: Axes, touches: Touches, colours: ScalarMappable) -> None:
    """The array around the touched elements, each in the colour of the first thread to touch it."""
    _, shape, _, order = touches.label
    elements, firsts = np.unique(touches.cells, return_index=True)
    *outer, columns = np.unravel_index(elements, shape, order)
    rows, threads = np.ravel_multi_index(outer, shape[:-1]), touches.threads[firsts]
    top, left = (max(each.min() - MARGIN, 0) for each in (rows, columns))
    bottom = min(rows.max() + 1 + MARGIN, prod(shape[:-1]))
    right = min(columns.max() + 1 + MARGIN, shape[-1])
    picture = np.full((bottom - top, right - left), np.nan)
    picture[rows - top, columns - left] = threads
    limits = colours.get_clim()
    extent = left - 0.5, right - 0.5, bottom - 0.5, top - 0.5
    axes.imshow(
        picture, colours.cmap, aspect="auto", interpolation="nearest", extent=extent, clim=limits
    )
    if max(picture.shape) <= MOST_NUMBERS_ACROSS:
        for row, column, thread in zip(rows, columns, threads, strict=True):
            ink = "white" if thread < 0.6 * limits[1] else "black"
            axes.text(column, row, thread, ha="center", va="center", size=7, color=ink)
    axes.set(xlabel="last index", ylabel="first index" if len(shape) == 2 else "other indices")
