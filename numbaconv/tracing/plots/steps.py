"""A block's accesses in time: what it reads and writes between one barrier and the next."""

from collections import defaultdict
from math import prod

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import SubFigure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from numbaconv.core.figures import Figure
from numbaconv.emulator.memory import Label
from numbaconv.tracing.recording import Touches

COLOURS = {"untouched": "0.92", "read": "#4c9fd6", "written": "#e8743b", "both": "#6b3f98"}
BITS = {"read": 1, "write": 2, "atomic": 3}
MOST_LINES, MOST_IMAGES = 16, 6  # steps that fit a figure, for a 1-D array and for any other
LARGEST_WHOLE = 2**14  # elements; a larger array is drawn only around what was touched

History = dict[int, list[Touches]]  # of one array, by step


def draw(steps: list[list[Touches]], first: int, title: str) -> Figure:
    if not 0 <= first < len(steps):
        raise ValueError(f"first must be one of the block's {len(steps)} steps, got {first}")
    arrays: dict[tuple[str, Label], History] = defaultdict(lambda: defaultdict(list))
    for step, found in enumerate(steps):
        for touches in found:
            arrays[touches.space, touches.label][step].append(touches)
    are_lines = all(len(label.shape) < 2 for _, label in arrays)
    shown = range(len(steps))[first:][: MOST_LINES if are_lines else MOST_IMAGES]
    heights = [0.75 + 0.2 * len(shown) if len(label.shape) < 2 else 1.75 for _, label in arrays]
    figure = Figure(figsize=(9.5, sum(heights) + 0.7), layout="constrained")
    part = f", steps {shown[0]} to {shown[-1]} of {len(steps)}" * (len(shown) < len(steps))
    figure.suptitle(f"{title}{part}: a barrier ends each step", size=11)
    rows = figure.subfigures(len(arrays), squeeze=False, height_ratios=heights)[:, 0]
    for row, ((space, label), history) in zip(rows, arrays.items(), strict=True):
        row.supylabel(f"{label.name} ({space})", size=10)
        (_lines if len(label.shape) < 2 else _images)(row, label, history, shown)
    keys = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


def _pictures(label: Label, history: History, shown: range) -> tuple[np.ndarray, int, int]:
    """The kinds of access, as `[step, row, column]`; the first row and column."""
    shape = label.shape if len(label.shape) > 1 else (1, *(label.shape or [2**40]))

    def places(touches: Touches) -> np.ndarray:
        *outer, columns = np.unravel_index(touches.cells, shape, label.order)
        return np.array([np.ravel_multi_index(outer, shape[:-1]), columns])

    every = np.hstack([places(each) for own in history.values() for each in own])
    start, stop = every.min(axis=1), every.max(axis=1) + 1
    if shape[0] > 1 and prod(shape) <= LARGEST_WHOLE:
        start, stop = np.zeros(2, int), np.array([prod(shape[:-1]), shape[-1]])
    pictures = np.zeros((len(shown), *(stop - start)), np.uint8)
    for picture, step in zip(pictures, shown, strict=True):
        for touches in history.get(step, ()):
            picture[*(places(touches) - start[:, None])] |= BITS[touches.kind]
    return pictures, int(start[0]), int(start[1])


def _show(axes: Axes, picture: np.ndarray, top: int, left: int) -> None:
    extent = left - 0.5, left + picture.shape[1] - 0.5, top + len(picture) - 0.5, top - 0.5
    colours = ListedColormap([*COLOURS.values()])
    axes.imshow(
        picture, colours, aspect="auto", interpolation="nearest", extent=extent, clim=(0, 3)
    )
    axes.tick_params(labelsize=7)
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1, steps=[1, 2, 4, 8, 10]))


def _lines(row: SubFigure, label: Label, history: History, shown: range) -> None:
    """Time goes down, with the number of threads that take part in each step."""
    pictures, _, left = _pictures(label, history, shown)
    _show(axes := row.subplots(), pictures[:, 0], shown[0], left)
    axes.set_yticks(shown, [f"step {step}" for step in shown])
    for step in shown:
        axes.axhline(step + 0.5, color="white")
        if threads := len({x for each in history.get(step, ()) for x in each.threads.tolist()}):
            text, place = f"{threads} thread{'s' * (threads > 1)}", axes.get_yaxis_transform()
            axes.text(1.01, step, text, transform=place, va="center", size=7)
    axes.set_xlabel("element", size=8)


def _images(row: SubFigure, label: Label, history: History, shown: range) -> None:
    """Time goes to the right."""
    pictures, top, left = _pictures(label, history, shown)
    panels = row.subplots(1, len(shown), squeeze=False, sharey=True)[0]
    for axes, step, picture in zip(panels, shown, pictures, strict=True):
        _show(axes, picture, top, left)
        axes.set_title(f"step {step}", size=8)
