"""A convolution's axes, with any padding mode, for the kernels that index in 64 bits.

A position counts along the padded input, from the start of its padding. With a mode other than
zeros, several positions are copies of one pixel.
"""

from typing import NamedTuple

from numbaconv.core import indexing
from numbaconv.core.indexing import CIRCULAR, REPLICATE, SYMMETRIC, ZEROS, ConvAxis
from numbaconv.core.problem import ConvProblem
from numbaconv.core.window import Window
from numbaconv.cuda.common.layout import with_three_axes
from numbaconv.cuda.runtime.compiler import device_function

source_index = device_function(indexing.source_index)


class ConvAxes(NamedTuple):
    depth: ConvAxis
    height: ConvAxis
    width: ConvAxis
    filters: int  # output channels in a group

    @classmethod
    def of(cls, problem: ConvProblem) -> "ConvAxes":
        lengths = with_three_axes(problem.input_shape)[2:]
        depth, height, width = map(ConvAxis.of, three_windows(problem), lengths)
        return cls(depth, height, width, problem.out_channels // problem.groups)


def three_windows(problem: ConvProblem) -> tuple[Window, ...]:
    return (Window(),) * (3 - len(problem.windows)) + problem.windows


@device_function
def pixel_at(axis: ConvAxis, position: int) -> int:
    """The pixel that a position stands for, or -1 for a zero."""
    return source_index(position - axis.before, axis.length, axis.mode)


@device_function
def copy_from(axis: ConvAxis, pixel: int, start: int) -> int:
    """The first position from `start` on that stands for `pixel`, or -1 if there is none."""
    here, last = start - axis.before, axis.length - 1
    if axis.mode == ZEROS:
        skip = pixel - here
    elif axis.mode == REPLICATE or last == 0:
        is_copy = (pixel == 0 and here < 0) or (pixel == last and here > last)
        skip = 0 if is_copy else pixel - here
    elif axis.mode == CIRCULAR:
        skip = (pixel - here) % axis.length
    else:
        repeats_end = 1 if axis.mode == SYMMETRIC else 0
        period = 2 * (last + repeats_end)
        skip = min((pixel - here) % period, (-repeats_end - pixel - here) % period)
    return start + skip if 0 <= skip < axis.length + axis.after - here else -1
