"""Copy a strided selection of an array into a dense one: this packs and unpacks weights."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from numbaconv.cuda.intrinsics import like, read, write, zero_for
from numbaconv.cuda.launch import Launch, as_int32
from numbaconv.cuda.quads import Divisor, divide, int32
from numbaconv.cuda.toolchain import cuda, device_function, kernel

AXES = 6


class Span(NamedTuple):
    """An axis of the copy. Its first `filled` entries lie `step` apart; the rest are zero."""

    length: Divisor
    filled: int
    step: int

    @classmethod
    def of(cls, filled: int, step: int, padded: Callable[[int], int] = int) -> "Span":
        return cls(Divisor.of(padded(filled)), filled, step)


@device_function
def peel(span: Span, state: tuple[int, int, bool]) -> tuple[int, int, bool]:
    """Take the innermost axis off an index, and add its part to the offset in the source."""
    index, offset, is_filled = state
    index, entry = divide(index, span.length)
    return index, int32(offset + entry * span.step), is_filled & (entry < span.filled)


@kernel
def rearrange(source: Any, target: Any, count: int, start: int, spans: tuple[Span, ...]) -> None:
    index, zero = cuda.grid(1), zero_for(target)
    if index < count:
        state = peel(spans[3], peel(spans[4], peel(spans[5], (int32(index), start, index >= 0))))
        _, offset, is_filled = peel(spans[0], peel(spans[1], peel(spans[2], state)))
        write(target, index, like(zero, read(source, offset)) if is_filled else zero)


def rearrangement(start: int, spans: Sequence[Span]) -> Launch:
    """The spans go from the copy's outermost axis to its innermost."""
    count = prod(span.length.value for span in spans)
    every = (Span.of(1, 0),) * (AXES - len(spans)) + tuple(spans)
    return Launch.for_each(count, rearrange, *as_int32((start, every)))
