"""Which accesses to a cell a GPU might do in either order."""

import numpy as np

Array = np.ndarray
WARP = 32
NOBODY = np.iinfo(np.int32).max


class Clock:
    """It ticks at each barrier. Nothing orders the threads of different blocks."""

    def __init__(self, block_lanes: int) -> None:
        self.block_lanes, self.now, self.last_barrier = block_lanes, 0, 0
        self.start_wave(np.arange(1))

    def start_wave(self, lanes: Array) -> None:
        self.first_lane, self.last_warp_barriers = lanes[0], np.zeros(len(lanes), np.int32)

    def pass_barrier(self) -> None:
        self.last_barrier = self.now = self.now + 1

    def pass_warp_barrier(self, mask: Array) -> None:
        self.last_warp_barriers[mask] = self.now = self.now + 1

    def orders(self, lowest: Array, highest: Array, then: Array, lanes: Array) -> Array:
        """Whether what the lanes from `lowest` to `highest` did `then` is over, for `lanes`."""

        def all_within(size: int) -> Array:
            return (lowest // size == lanes // size) & (highest // size == lanes // size)

        is_over = (lowest == NOBODY) | (lowest == lanes) & (highest == lanes)
        if self.now and not is_over.all():
            is_over |= all_within(self.block_lanes) & (then < self.last_barrier)
            is_over |= all_within(WARP) & (then < self.last_warp_barriers[lanes - self.first_lane])
        return is_over


class History:
    """For one kind of access: the range of lanes that last made it to each cell, and when."""

    def __init__(self, cells: int) -> None:
        self.lowest = np.full(cells, NOBODY, np.int32)
        self.highest, self.times = np.zeros((2, cells), np.int32)

    def split_cells(self, parts: int) -> None:
        self.lowest, self.highest, self.times = (
            each.repeat(parts) for each in (self.lowest, self.highest, self.times)
        )

    def is_over(self, cells: Array, lanes: Array, clock: Clock) -> Array:
        then = (each.take(cells) for each in (self.lowest, self.highest, self.times))
        return clock.orders(*then, lanes)  # type: ignore[call-arg]

    def enter(self, cells: Array, lanes: Array, clock: Clock) -> None:
        """An access that is over can be forgotten: what races with it races with this one too."""
        forgotten = cells[self.is_over(cells, lanes, clock)]
        self.lowest[forgotten], self.highest[forgotten] = NOBODY, 0
        every, lanes = cells.ravel(), np.tile(lanes.astype(np.int32), len(cells))
        np.minimum.at(self.lowest, every, lanes)
        np.maximum.at(self.highest, every, lanes)
        self.times[every] = clock.now

    def rival(self, cell: int, lane: int, clock: Clock) -> int:
        """Of the two lanes on record, the one that has less in common with `lane`."""
        return max(
            (self.lowest[cell], self.highest[cell]),
            key=lambda other: [other // n != lane // n for n in (clock.block_lanes, WARP, 1)],
        )
