"""`target[...] = source` for strided arrays of one dtype, as a kernel."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from numbaconv.core.problem import Shape
from numbaconv.cpu import simd
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.kernel import Flat, Part, parallel, share_of
from numbaconv.cpu.runtime.launch import Launch, table
from numbaconv.cpu.runtime.threads import thread_count

SHORT_LINE = 8


class CopyAxis(NamedTuple):
    length: int
    source_step: int
    target_step: int


@parallel
def copy(part: Part, source: Flat, target: Flat, axes: Sequence[CopyAxis], buffers: tuple) -> None:
    """The axes come innermost first, and there are at least two."""
    line, across, lines = axes[0], axes[1], 1
    for number in range(1, len(axes)):
        lines *= axes[number].length
    first, stop = share_of(part, lines)
    while first < stop:
        rest, start, place = first, 0, 0
        for number in range(1, len(axes)):
            rest, index = divmod(rest, axes[number].length)
            start, place = (
                start + index * axes[number].source_step,
                place + index * axes[number].target_step,
            )
        count = min(across.length - first % across.length, stop - first)
        for _ in range(count):
            if line.target_step == 1 and line.source_step == 1:
                for index in range(line.length):
                    simd.write(target, place + index, simd.read(source, start + index))
            elif line.target_step == 1 and line.source_step == 0:
                target[place : place + line.length] = simd.read(source, start)
            else:
                for index in range(line.length):
                    value = simd.read(source, start + index * line.source_step)
                    simd.write(target, place + index * line.target_step, value)
            start, place = start + across.source_step, place + across.target_step
        first += count


def copy_launch(shape: Shape, source_steps: Shape, target_steps: Shape) -> Launch:
    """No step may be negative."""
    axes: list[CopyAxis] = []
    for axis in sorted(map(CopyAxis, shape, source_steps, target_steps), key=lambda each: each[2]):
        if axes and axis[1:] == tuple(axes[-1].length * step for step in axes[-1][1:]):
            axes[-1] = axes[-1]._replace(length=axes[-1].length * axis.length)
        elif axis.length > 1:
            axes.append(axis)
    if len(axes) > 1 and axes[0].length < SHORT_LINE:  # such as the channels of a photograph
        axes[:2] = axes[1], axes[0]
    axes += [CopyAxis(1, 0, 0)] * (2 - len(axes))
    parts = limits.parts_for(prod(shape) * limits.MOVE_COST, thread_count())
    return Launch(copy, table(axes), parts)
