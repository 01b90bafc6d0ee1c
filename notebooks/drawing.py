"""Figures for the lessons, kept here so that their cells stay short."""

import warnings
from io import BytesIO

import numpy as np
from IPython import display
from matplotlib.figure import Figure
from PIL import Image

DOTS_PER_INCH = 90

# scikit-image and Hugging Face import tqdm, which asks for widgets that the lessons do not need.
warnings.filterwarnings("ignore", "IProgress not found")


def panels(rows=1, columns=1, size=(9, 3), **options):
    """A figure of so many inches, and its grid of axes."""
    figure = Figure(size, DOTS_PER_INCH, layout="constrained")
    return figure, figure.subplots(rows, columns, **options)


def show(figure, *, jpeg=False):
    """Display a figure. JPEG keeps a notebook with photographs small."""
    drawn, packed = BytesIO(), BytesIO()
    figure.savefig(drawn, format="png", bbox_inches="tight")
    image = Image.open(drawn).convert("RGB")
    if jpeg:
        image.save(packed, "jpeg", quality=75, optimize=True)
    else:
        image.save(packed, "png", optimize=True)
    display.display(display.Image(packed.getvalue()))


def picture(axes, values, title="", *, signed=False, limit=None):
    """An image. If it is signed, red is positive, white is zero and blue is negative."""
    if signed:
        limit = limit or np.abs(values).max() or 1
        drawn = axes.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit)
    else:
        drawn = axes.imshow(values, cmap="gray", vmin=0 if limit else None, vmax=limit)
    axes.set(xticks=[], yticks=[])
    axes.set_title(title, fontsize=10)
    return drawn


def numbers(axes, values, title="", *, limit=None, decimals=2):
    """A small array, with its value written on each element."""
    values = np.atleast_2d(values)
    limit = limit or np.abs(values).max()
    picture(axes, values, title, signed=True, limit=2 * limit)  # pale enough for black text
    for (row, column), value in np.ndenumerate(values):
        text = f"{round(float(value), decimals) + 0:g}"
        axes.text(column, row, text, ha="center", va="center", fontsize=9)


def wiring(axes, matrix, padding, title):
    """A line from each input to each output that reads it. `matrix` has the padding as columns."""
    outputs, inputs = matrix.shape
    for output, row in enumerate(matrix):
        sources = np.flatnonzero(row)
        colour = "C3" if output == 1 else "0.75"
        for source in sources:
            axes.plot([source, sources.mean()], [0, 1], colour, zorder=1 + (output == 1))
        axes.scatter(sources.mean(), 1, 130, "C1", edgecolors="black", zorder=3)
    fills = ["C0" if padding <= each < inputs - padding else "white" for each in range(inputs)]
    axes.scatter(range(inputs), [0] * inputs, 130, fills, "s", edgecolors="black", zorder=3)
    axes.set(xlim=(padding - 2, inputs - padding + 1), ylim=(-0.25, 1.25))
    axes.set_title(f"{title}: {outputs} outputs", fontsize=10)
    axes.set_axis_off()
