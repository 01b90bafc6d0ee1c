"""Sort an input gradient's weights by stride phase, so that one launch packs those of all phases.

    [outer, tap, inner]  becomes  [phase][outer, tap of the phase, inner]

Along an axis with P phases, phase p has the taps p, p + P, ..., in reverse (`core/phases.py`).
"""

from collections.abc import Sequence
from typing import NamedTuple

from numbaconv.core.phases import count_phases
from numbaconv.core.window import Window
from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod
from numbaconv.cuda.runtime.compiler import device_function, int32


class TapAxis(NamedTuple):
    taps: FastDivmod
    phases: FastDivmod
    fewest_taps: int  # of a phase
    longer_phases: int  # so many have one tap more, and they come first

    @classmethod
    def of(cls, window: Window) -> "TapAxis":
        phases = count_phases(window)
        return cls(FastDivmod.of(window.size), FastDivmod.of(phases), *divmod(window.size, phases))


class TapOrder(NamedTuple):
    is_by_phase: int
    outer: int  # the lengths of the axes around the taps
    inner: FastDivmod
    axes: tuple[TapAxis, ...]  # width, height and depth

    @classmethod
    def by_phase(cls, windows: Sequence[Window], outer: int, inner: int) -> "TapOrder":
        return cls(True, outer, FastDivmod.of(inner), tuple(map(TapAxis.of, windows[::-1])))


UNCHANGED = TapOrder.by_phase([Window()] * 3, 1, 1)._replace(is_by_phase=False)


class TapPlace(NamedTuple):
    """Where a tap goes, as far as the axes seen so far tell."""

    rest: int  # what they leave of its index
    taps: int  # of those axes
    earlier: int  # the taps of the phases before its own
    in_phase: int  # the taps of its own
    rank: int  # among those


@device_function
def take_axis(axis: TapAxis, inner: TapPlace) -> TapPlace:
    rest, tap = fast_divmod(inner.rest, axis.taps)
    number, phase = fast_divmod(tap, axis.phases)
    in_phase = int32(axis.fewest_taps + (phase < axis.longer_phases))
    earlier = int32(phase * axis.fewest_taps + min(phase, axis.longer_phases))
    return TapPlace(
        rest,
        int32(axis.taps.value * inner.taps),
        int32(earlier * inner.taps + in_phase * inner.earlier),
        int32(in_phase * inner.in_phase),
        int32((in_phase - 1 - number) * inner.in_phase + inner.rank),
    )


@device_function
def sorted_offset(order: TapOrder, offset: int) -> int:
    """Where the element at this offset of `[outer, tap, inner]` goes."""
    if not order.is_by_phase:
        return offset
    rest, inner = fast_divmod(offset, order.inner)
    place = TapPlace(rest, int32(1), int32(0), int32(1), int32(0))
    place = take_axis(order.axes[2], take_axis(order.axes[1], take_axis(order.axes[0], place)))
    line = place.earlier * order.outer + place.rest * place.in_phase + place.rank
    return int32(line * order.inner.value + inner)
