"""Cut one axis of a chunked array into segments, each of which can be computed on its own."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from numbaconv.core.window import Window, ceil_div


class ChunkSlice(NamedTuple):
    """The part of one chunk that a segment needs."""

    chunk: int
    source: slice  # in the chunk
    target: slice  # in the segment's inputs


class Segment(NamedTuple):
    """Consecutive outputs, and the inputs that they read: a chunk and its halo."""

    outputs: range
    inputs: range  # on a circular axis, these may run past either end
    slices: tuple[ChunkSlice, ...]
    window: Window  # padded for `inputs` alone
    surplus: int = 0  # how many outputs that window gives ahead of the wanted ones

    @property
    def kept(self) -> slice:
        return slice(self.surplus, self.surplus + len(self.outputs))


def cut(window: Window, chunks: Sequence[int]) -> list[Segment]:
    """One segment for each chunk that has outputs. Output `o` goes with input `o * stride`."""
    borders = [0, *accumulate(chunks)]
    length = borders[-1]
    if not length:
        return [Segment(range(0), range(0), (ChunkSlice(0, slice(0, 0), slice(0, 0)),), window)]
    total = window.output_size(length)
    lead = max(window.before - window.span + 1, 0)  # padding that ends before any input is read
    firsts = {ceil_div(border + lead, window.stride) for border in borders if 0 < border < length}
    cuts = [0, *sorted(first for first in firsts if first < total), total]
    return [_segment(window, range(*pair), borders) for pair in pairwise(cuts)]


def _segment(window: Window, outputs: range, borders: list[int]) -> Segment:
    length = borders[-1]
    start = outputs[0] * window.stride - window.before
    stop = outputs[-1] * window.stride - window.before + window.span
    inputs = _inputs_read(start, stop, length, window.mode)
    # A mirror can need inputs ahead of the first window. Whole strides keep the windows in step.
    surplus = max(ceil_div(start - inputs.start, window.stride), 0)
    before = inputs.start - start + surplus * window.stride
    # What `ceil_mode` lets hang over the end is not padding: an average must not count it.
    after = max(min(stop, length + window.after) - inputs.stop, 0)
    mode = window.mode if before or after else "zeros"
    padded = window._replace(before=before, after=after, mode=mode)
    return Segment(outputs, inputs, tuple(_slices(inputs, borders)), padded, surplus)


def _inputs_read(start: int, stop: int, length: int, mode: str) -> range:
    """The inputs that the kernel needs, to make `range(start, stop)` by its own padding."""
    if mode == "circular":
        return range(start, min(stop, start + length))
    if mode in ("reflect", "symmetric"):
        start, stop = min(start, 2 * length - 1 - stop), max(stop, 1 - start)
    # Windows that lie wholly in the padding still get the nearest input.
    return range(min(max(start, 0), length - 1), max(min(stop, length), 1))


def _slices(inputs: range, borders: list[int]) -> Iterator[ChunkSlice]:
    done = 0
    while done < len(inputs):
        position = inputs[done] % borders[-1]
        chunk = bisect_right(borders, position) - 1  # never an empty one
        first = position - borders[chunk]
        count = min(borders[chunk + 1] - position, len(inputs) - done)
        yield ChunkSlice(chunk, slice(first, first + count), slice(done, done + count))
        done += count
