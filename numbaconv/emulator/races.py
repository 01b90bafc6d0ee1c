"""Which accesses to an element a GPU might do in either order."""

import numpy as np

from numbaconv.emulator.lanes import WARP, Lanes, Mask

NOBODY = np.iinfo(np.int32).max


class Clock:
    """Counts barriers, which order the accesses within a block. Nothing orders two blocks."""

    def __init__(self, block_lanes: int) -> None:
        self.block_lanes, self.now, self.last_barrier = block_lanes, 0, 0
        self.start_wave(np.arange(1))

    def start_wave(self, lanes: Lanes) -> None:
        self.first_lane, self.last_warp_barriers = lanes[0], np.zeros(len(lanes), np.int32)
        # For each lane that has missed a barrier, when it passed its last one.
        self.left_at: Lanes | None = None

    def miss_barrier(self, absent: Mask) -> None:
        left_at = NOBODY if self.left_at is None else self.left_at
        self.left_at = np.minimum(left_at, np.where(absent, self.last_barrier, NOBODY))

    def has_left(self, lane: int) -> bool:
        return bool(self._last_barriers(np.array(lane)) < self.last_barrier)

    def _last_barriers(self, lanes: Lanes) -> Lanes | int:
        if self.left_at is None:
            return self.last_barrier
        return np.minimum(
            self.left_at.take(lanes - self.first_lane, mode="clip"), self.last_barrier
        )

    def pass_barrier(self) -> None:
        self.last_barrier = self.now = self.now + 1

    def pass_warp_barrier(self, mask: Mask) -> None:
        self.last_warp_barriers[mask] = self.now = self.now + 1

    def orders(self, lowest: Lanes, highest: Lanes, then: Lanes, lanes: Lanes) -> Lanes:
        """Whether an access by lanes `lowest` to `highest` at time `then` precedes `lanes`."""

        def all_within(size: int) -> Lanes:
            return (lowest // size == lanes // size) & (highest // size == lanes // size)

        is_ordered = (lowest == NOBODY) | (lowest == lanes) & (highest == lanes)
        if self.now and not is_ordered.all():
            last_barrier = np.minimum(self._last_barriers(lowest), self._last_barriers(highest))
            is_ordered |= all_within(self.block_lanes) & (then < last_barrier)
            last_warp_barrier = self.last_warp_barriers[lanes - self.first_lane]
            is_ordered |= all_within(WARP) & (then < last_warp_barrier)
        return is_ordered


class History:
    """For one kind of access: the range of lanes that last made it to each element, and when."""

    def __init__(self, elements: int) -> None:
        self.lowest = np.full(elements, NOBODY, np.int32)
        self.highest, self.times = np.zeros((2, elements), np.int32)

    def split_elements(self, parts: int) -> None:
        self.lowest, self.highest, self.times = (
            each.repeat(parts) for each in (self.lowest, self.highest, self.times)
        )

    def is_ordered(self, elements: Lanes, lanes: Lanes, clock: Clock) -> Lanes:
        then = (each.take(elements) for each in (self.lowest, self.highest, self.times))
        return clock.orders(*then, lanes)  # type: ignore[call-arg]

    def enter(self, elements: Lanes, lanes: Lanes, clock: Clock) -> None:
        """Forget accesses that precede this one: a race with them is a race with this too."""
        forgotten = elements[self.is_ordered(elements, lanes, clock)]
        self.lowest[forgotten], self.highest[forgotten] = NOBODY, 0
        every, lanes = elements.ravel(), np.tile(lanes.astype(np.int32), len(elements))
        np.minimum.at(self.lowest, every, lanes)
        np.maximum.at(self.highest, every, lanes)
        self.times[every] = clock.now

    def other_lane(self, element: int, lane: int, clock: Clock) -> int:
        """Of the two lanes on record, the one in another block, or else in another warp."""
        return max(
            (self.lowest[element], self.highest[element]),
            key=lambda other: [other // n != lane // n for n in (clock.block_lanes, WARP, 1)],
        )
