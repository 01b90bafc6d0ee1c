"""Index arithmetic for kernels: plain functions, which each device compiles for itself."""

from math import prod
from typing import NamedTuple

from numbaconv.core.problem import PoolProblem
from numbaconv.core.window import PADDING_MODES, AdaptiveWindow, Window

ZEROS, REFLECT, REPLICATE, CIRCULAR, SYMMETRIC = range(5)
MODES = {mode: number for number, mode in enumerate(PADDING_MODES)}


class ConvAxis(NamedTuple):
    length: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    mode: int

    @classmethod
    def of(cls, window: Window, length: int) -> "ConvAxis":
        return cls(length, window.output_size(length), *window[:5], MODES[window.mode])


class PoolAxis(NamedTuple):
    length: int
    outputs: int
    is_adaptive: int
    span: int
    stride: int
    dilation: int
    before: int
    counted_start: int  # positions in this range count toward an average
    counted_stop: int

    @classmethod
    def identity(cls, length: int) -> "PoolAxis":
        return cls(length, length, False, 1, 1, 1, 0, 0, length)


def pool_axes(problem: PoolProblem) -> tuple[PoolAxis, ...]:
    """Depth, height and width; a lower rank has axes of length one in front."""
    lengths, windows = problem.lengths, problem.windows
    if set(windows) == {AdaptiveWindow(1)}:  # a global pool is one long line
        lengths, windows = (prod(lengths),), windows[:1]
    axes = [PoolAxis.identity(1)] * (3 - len(lengths))
    for length, given in zip(lengths, windows, strict=True):
        window = given if isinstance(given, Window) else Window()
        counted = (
            (-window.before, length + window.after) if problem.count_include_pad else (0, length)
        )
        geometry = window.span, window.stride, window.dilation, window.before
        axes.append(
            PoolAxis(length, given.output_size(length), window is not given, *geometry, *counted)
        )
    return tuple(axes)


def source_index(position: int, length: int, mode: int) -> int:
    """The pixel of an axis that `position` reads, or -1 if it reads a zero."""
    if 0 <= position < length:
        return position
    if mode == ZEROS:
        return -1
    if mode == REPLICATE or length == 1:
        return 0 if position < 0 else length - 1
    if mode == CIRCULAR:
        return position % length
    # The mirrors go there and back again; a symmetric one repeats the pixel at each end.
    repeats_end = 1 if mode == SYMMETRIC else 0
    period = 2 * (length - 1 + repeats_end)
    phase = position % period
    return phase if phase < length else period - repeats_end - phase


def window_within(axis: PoolAxis, output: int, start: int, stop: int) -> tuple[int, int]:
    """The first position of a window that lies in `range(start, stop)`, and how many do."""
    if axis.is_adaptive:
        first = output * axis.length // axis.outputs
        end = ((output + 1) * axis.length - 1) // axis.outputs + 1
    else:
        first = output * axis.stride - axis.before
        end = first + axis.span
    if axis.dilation == 1:  # spares two divisions
        first = max(first, start)
        return first, max(min(end, stop) - first, 0)
    if first < start:
        first = start + (first - start) % axis.dilation
    return first, max((min(end, stop) - 1 - first) // axis.dilation + 1, 0)


def outputs_reaching(axis: PoolAxis, pixels: tuple[int, int]) -> tuple[int, int]:
    """The range of outputs whose windows overlap a range of pixels."""
    start, stop = pixels
    if axis.is_adaptive:
        return start * axis.outputs // axis.length, (stop * axis.outputs - 1) // axis.length + 1
    first = (start + axis.before - axis.span) // axis.stride + 1
    return max(first, 0), min((stop - 1 + axis.before) // axis.stride + 1, axis.outputs)
