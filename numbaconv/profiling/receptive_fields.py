"""Receptive fields: which pixels of the model's input each unit sees."""

from math import gcd, lcm
from typing import NamedTuple, Self

import numpy as np

from numbaconv.core.task import Pass, Task
from numbaconv.core.window import AdaptiveWindow, Window

NOWHERE = 2.0**62  # the first pixel of a unit that sees nothing; its last is the negative


class ReceptiveField(NamedTuple):
    """The first and last input pixel that each unit along one axis sees, ignoring the edges.

    After upsampling, neighbours see different amounts, but in a pattern that repeats: the tables
    cover one period, and each further period looks `shift` pixels further on.
    """

    first: np.ndarray
    last: np.ndarray
    shift: float

    @classmethod
    def of_input(cls) -> Self:
        return cls(np.zeros(1), np.zeros(1), 1)

    @property
    def size(self) -> int:
        """The most that any unit sees."""
        return int(max((self.last - self.first).max() + 1, 0))

    def at(self, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        periods, phases = np.divmod(units, len(self.first))
        return self.first[phases] + periods * self.shift, self.last[phases] + periods * self.shift

    def through(self, window: Window | AdaptiveWindow, length: int) -> Self:
        if isinstance(window, AdaptiveWindow):
            outputs = np.arange(window.outputs * self._repeats(length))[:, None]
            start = outputs * length // window.outputs
            last = ((outputs + 1) * length - 1) // window.outputs
            reads = np.minimum(start + np.arange((last - start).max() + 1), last)
            return self._gather(reads, True, length * self._repeats(length))
        outputs = np.arange(self._repeats(window.stride))[:, None]
        reads = outputs * window.stride + np.arange(window.size) * window.dilation - window.before
        return self._gather(reads, True, len(outputs) * window.stride)

    def back_through(self, window: Window) -> Self:
        """Through a transposed convolution."""
        outputs = np.arange(len(self.first) * window.stride)[:, None]
        distances = outputs + window.before - np.arange(window.size) * window.dilation
        reads, remainders = np.divmod(distances, window.stride)
        return self._gather(reads, remainders == 0, len(self.first))

    def resampled(self, length: int, outputs: int, is_linear: bool) -> Self:
        """Through nearest-neighbour or linear interpolation."""
        repeats = self._repeats(length)
        units = np.arange(outputs * repeats)[:, None]
        if not is_linear:
            return self._gather(units * length // outputs, True, length * repeats)
        centres = (units + 0.5) * length / outputs - 0.5
        reads = np.hstack([np.floor(centres), np.ceil(centres)]).astype(np.int64)
        return self._gather(reads, True, length * repeats)

    def joined(self, other: Self, length: int) -> Self:
        """What a unit sees through either of two branches."""
        period = lcm(len(self.first), len(other.first))
        if self.shift / len(self.first) != other.shift / len(other.first):
            period = length  # the branches drift apart, so only the real units count
        (first, last), (other_first, other_last) = (
            field.at(np.arange(period)) for field in (self, other)
        )
        shift = self.shift * period / len(self.first)
        return type(self)(np.minimum(first, other_first), np.maximum(last, other_last), shift)

    def _repeats(self, step: int) -> int:
        """After how many steps the pattern repeats."""
        return len(self.first) // gcd(len(self.first), step)

    def _gather(self, reads: np.ndarray, is_read: np.ndarray | bool, advance: int) -> Self:
        """The field of outputs that each read a row of units, and together `advance` so many."""
        first, last = self.at(reads)
        return type(self)(
            first.min(axis=1, initial=NOWHERE, where=is_read),
            last.max(axis=1, initial=-NOWHERE, where=is_read),
            self.shift * advance / len(self.first),
        )


# A field for each of an array's last axes. A weight has none, and `None` is the whole input.
Fields = tuple[ReceptiveField, ...] | None


def join_fields(several: list[Fields], shape: tuple[int, ...]) -> Fields:
    """The fields of an array that is computed elementwise from several."""
    joined: Fields = ()
    for fields in several:
        if fields is None or joined is None:
            return None
        if fields and joined:
            joined = tuple(map(ReceptiveField.joined, joined, fields, shape[-len(fields) :]))
        else:
            joined = joined or fields
    return joined


def after_step(task: Task, operands: list[Fields], shape: tuple[int, ...]) -> Fields:
    """The fields of a kernel's result. Those of gradients are of no interest."""
    if task.pass_ is Pass.APPLY:
        return join_fields(operands, shape)
    source, problem = operands[0], task.problem
    if task.pass_ not in (Pass.CONV, Pass.CONV_INPUT, Pass.MAX, Pass.AVERAGE) or not source:
        return source and None
    if len(source) != len(problem.windows) or set(problem.windows) == {AdaptiveWindow(1)}:
        return None
    if task.pass_ is Pass.CONV_INPUT:
        return tuple(map(ReceptiveField.back_through, source, problem.windows))
    return tuple(map(ReceptiveField.through, source, problem.windows, problem.lengths))
