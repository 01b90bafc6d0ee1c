"""The adjoint of padding: add each padded position to the pixel that it copies."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numbaconv.core.indexing import MODES, source_index
from numbaconv.core.task import Pass, Task
from numbaconv.core.window import Window, ceil_div
from numbaconv.cpu.common.microkernel import KC


def margin_dtype(task: Task) -> type | None:
    """Margins are added up in the result itself. A wider type, if its own would lose accuracy."""
    if task.pass_ is not Pass.CONV_INPUT:
        return None
    copies = 1  # the most padded pixels that stand for one input pixel
    for window, length in zip(task.problem.windows, task.problem.lengths, strict=True):
        if window.mode != "zeros":
            margin = window.before + max(window.after, 0)
            copies *= 1 + (margin if window.mode == "replicate" else ceil_div(2 * margin, length))
    dtype = task.results[0].dtype
    if copies > KC and dtype != np.float64:
        return np.float64
    return np.float32 if copies > 1 and dtype.itemsize == 2 else None


class Run(NamedTuple):
    """Consecutive positions on a padded axis, and the pixels that they copy.

    With "reflect", positions -2 and -1 copy pixels 2 and 1. With "replicate", both copy pixel 0.
    """

    positions: range
    pixels: range


def runs_onto(pixels: range, window: Window, length: int) -> Iterator[Run]:
    """Every position that copies one of these pixels, in runs of at most `len(pixels)`."""
    period, end = length - (window.mode == "reflect"), length + max(window.after, 0)
    # Within a period, the pixels that are copied go up by one, go down by one, or stay the same.
    for start in range(-window.before // period * period, end, period):
        positions = range(max(start, -window.before), min(start + period, end))
        first, last = (source_index(positions[at], length, MODES[window.mode]) for at in (0, -1))
        wanted = range(max(min(first, last), pixels.start), min(max(first, last) + 1, pixels.stop))
        if wanted and first == last:
            for skipped in range(0, len(positions), len(pixels)):
                yield Run(positions[skipped:][: len(pixels)], wanted)
        elif wanted:
            wanted = wanted if first < last else wanted[::-1]
            yield Run(positions[abs(wanted[0] - first) :][: len(wanted)], wanted)


def fold(values: np.ndarray, runs: Sequence[Run], totals: np.ndarray, box: Sequence[range]) -> None:
    """Add the `values` at the runs' positions to the `totals` of a box, along their last axes."""
    index = [slice(None)] * (totals.ndim - len(box))
    for axis, ((positions, pixels), held) in enumerate(zip(runs, box, strict=True), -len(box)):
        if len(pixels) < len(positions):
            values = values.sum(axis, totals.dtype, keepdims=True)
        elif pixels.step < 0:
            values, pixels = np.flip(values, axis), pixels[::-1]
        index.append(slice(pixels[0] - held.start, pixels[-1] + 1 - held.start))
    totals[tuple(index)] += values
