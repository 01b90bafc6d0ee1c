"""Where an element lies in a dense `(outer, channels, *spatial)` array of either memory order."""

from math import prod
from typing import NamedTuple

from numbaconv.core.arrays import Format, dense_steps
from numbaconv.core.problem import Shape
from numbaconv.cuda.toolchain import device_function


class Layout(NamedTuple):
    """The spatial axes count as one, of `cells`."""

    channels: int
    cells: int
    outer_step: int
    channel_step: int
    cell_step: int

    @classmethod
    def of(cls, shape: Shape, form: Format) -> "Layout":
        steps = dense_steps(shape, form.channels_last)
        return cls(shape[1], prod(shape[2:]), steps[0], steps[1], steps[-1])


@device_function
def offset_of(layout: Layout, outer: int, channel: int, cell: int) -> int:
    return outer * layout.outer_step + channel * layout.channel_step + cell * layout.cell_step


@device_function
def element_at(layout: Layout, offset: int) -> tuple[int, int, int]:
    """The inverse. Giving thread `i` the element at offset `i` makes a warp's stores coalesce."""
    channel = offset // layout.channel_step % layout.channels
    return offset // layout.outer_step, channel, offset // layout.cell_step % layout.cells
