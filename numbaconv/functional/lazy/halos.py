"""Cut one axis of a chunked array into stretches that can be computed apart."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from numbaconv.core.window import Window, ceil_div


class Piece(NamedTuple):
    """Some cells of one chunk, and their place in a stretch."""

    chunk: int
    cells: slice
    place: slice


class Stretch(NamedTuple):
    """A run of outputs, with the cells that they read: a chunk and its halo."""

    outputs: range
    cells: range  # on a circular axis, these may run past either end
    pieces: tuple[Piece, ...]
    window: Window  # padded for `cells` alone
    surplus: int = 0  # how many outputs that window gives ahead of the wanted ones

    @property
    def kept(self) -> slice:
        return slice(self.surplus, self.surplus + len(self.outputs))


def cut(window: Window, chunks: Sequence[int]) -> list[Stretch]:
    """One stretch for each chunk that has outputs. Output `o` goes with cell `o * stride`."""
    borders = [0, *accumulate(chunks)]
    length = borders[-1]
    if not length:
        return [Stretch(range(0), range(0), (Piece(0, slice(0, 0), slice(0, 0)),), window)]
    total = window.output_size(length)
    lead = max(window.before - window.span + 1, 0)  # padding that ends before any cell is read
    firsts = {ceil_div(border + lead, window.stride) for border in borders if 0 < border < length}
    cuts = [0, *sorted(first for first in firsts if first < total), total]
    return [_stretch(window, range(*pair), borders) for pair in pairwise(cuts)]


def _stretch(window: Window, outputs: range, borders: list[int]) -> Stretch:
    length = borders[-1]
    start = outputs[0] * window.stride - window.before
    stop = outputs[-1] * window.stride - window.before + window.span
    cells = _cells_read(start, stop, length, window.mode)
    # A mirror can need cells ahead of the first window. Whole strides keep the windows in step.
    surplus = max(ceil_div(start - cells.start, window.stride), 0)
    before = cells.start - start + surplus * window.stride
    # What `ceil_mode` lets hang over the end is not padding: an average must not count it.
    after = max(min(stop, length + window.after) - cells.stop, 0)
    mode = window.mode if before or after else "zeros"
    padded = window._replace(before=before, after=after, mode=mode)
    return Stretch(outputs, cells, tuple(_pieces(cells, borders)), padded, surplus)


def _cells_read(start: int, stop: int, length: int, mode: str) -> range:
    """The cells from which the kernel's own padding makes the positions in `range(start, stop)`."""
    if mode == "circular":
        return range(start, min(stop, start + length))
    if mode in ("reflect", "symmetric"):
        start, stop = min(start, 2 * length - 1 - stop), max(stop, 1 - start)
    # Windows that lie wholly in the padding still get the nearest cell.
    return range(min(max(start, 0), length - 1), max(min(stop, length), 1))


def _pieces(cells: range, borders: list[int]) -> Iterator[Piece]:
    done = 0
    while done < len(cells):
        cell = cells[done] % borders[-1]
        chunk = bisect_right(borders, cell) - 1  # never an empty one
        first, count = cell - borders[chunk], min(borders[chunk + 1] - cell, len(cells) - done)
        yield Piece(chunk, slice(first, first + count), slice(done, done + count))
        done += count
