"""Arrays in each kind of memory, and the checks on every access to them."""

from collections.abc import Callable
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from numbaconv.emulator.errors import Fault
from numbaconv.emulator.lanes import Lanes
from numbaconv.emulator.races import Clock, History

Order = Literal["C", "F"]
MOST_RECENT_READS = 128
COUNTING = np.arange(4)[:, None]
# By the kind of an access, then of an earlier one by another thread with no barrier between.
RACES = {
    "read": {
        "write": "read of {} with no barrier since its write",
        "atomic": "read of {} with no barrier since its atomic update",
    },
    "write": {
        "write": "two threads write {} with no barrier between",
        "read": "write to {} with no barrier since it was read",
        "atomic": "write to {} with no barrier since its atomic update",
    },
    "atomic": {
        "write": "atomic update of {} with no barrier since its write",
        "read": "atomic update of {} with no barrier since it was read",
    },
}


class LaneAccess(NamedTuple):
    """What the lanes of one instruction read or write: `size` bytes each, all within a range."""

    addresses: Lanes
    lanes: Lanes
    size: int
    start: int
    stop: int

    @classmethod
    def of(cls, addresses: Lanes, lanes: Lanes, size: int) -> "LaneAccess":
        return cls(addresses, lanes, size, int(addresses.min()), int(addresses.max()) + size)


class Label(NamedTuple):
    """What the kernel's author calls an array. Without a shape, places in it are bytes."""

    name: str
    shape: tuple[int, ...] = ()
    itemsize: int = 1
    order: Order = "C"

    def place(self, byte: int) -> str:
        if not self.shape:
            return f"byte {byte} of {self.name}"
        step = 1 if self.order == "C" else -1
        inner = self.shape[::step][1:]  # the outermost index may be out of range
        outer, rest = divmod(byte // self.itemsize, prod(inner) or 1)
        index = [outer, *np.unravel_index(rest, [size or 1 for size in inner] or [1])[: len(inner)]]
        return f"{self.name}[{', '.join(map(str, index[::step]))}]"


class Region:
    """One array, or a copy of it for every `sharers` consecutive lanes."""

    def __init__(
        self,
        space: str,
        label: Label,
        address: int,
        copies: np.ndarray,
        size: int,
        sharers: int | None = None,
        first_lane: int = 0,
    ) -> None:
        self.space, self.label, self.address, self.size = space, label, address, size
        self.bytes, self.pitch = copies.ravel(), copies.shape[1]
        self.sharers, self.first_lane = sharers, first_lane

    def load(self, access: LaneAccess, dtype: np.dtype, kind: str = "read") -> Lanes:
        """The values of each lane, as `[value, lane]`."""
        indices = self._indices("read", access, dtype.itemsize)
        self._note(kind, indices, access, dtype.itemsize)
        return self._view(dtype).take(indices)

    def store(self, access: LaneAccess, values: Lanes) -> None:
        indices = self._indices("write", access, values.itemsize)
        self._note("write", indices, access, values.itemsize)
        self._view(values.dtype)[indices] = values

    def update(self, access: LaneAccess, function: Callable, *operands: Lanes) -> Lanes:
        """An atomic operation, lane after lane. Returns the value that each one found."""
        (indices,) = self._indices("write", access, access.size)
        self._note("atomic", indices[None], access, access.size)
        elements, found = self._view(operands[0].dtype), np.empty_like(operands[0])
        for lane, (index, *own) in enumerate(zip(indices.tolist(), *operands, strict=True)):
            found[lane] = old = elements[index]
            elements[index] = function(old, *own)
        return found

    def _view(self, dtype: np.dtype) -> np.ndarray:
        return self.bytes[: len(self.bytes) - len(self.bytes) % dtype.itemsize].view(dtype)

    def _indices(self, verb: str, access: LaneAccess, itemsize: int) -> Lanes:
        addresses, lanes, size, start, stop = access
        offsets, label = addresses - self.address, self.label
        if start < self.address or stop > self.address + self.size:
            problem, is_bad = "out-of-bounds", (offsets < 0) | (offsets > self.size - size)
        elif np.bitwise_or.reduce(addresses) % size:
            problem, is_bad = "misaligned", addresses % size
        elif verb == "write" and not self.bytes.flags.writeable:
            raise Fault(f"write to {label.name}, which is read-only", lanes[0])
        else:
            if self.sharers:
                offsets += (lanes - self.first_lane) // self.sharers * self.pitch
            offsets >>= itemsize.bit_length() - 1
            return offsets[None] if size == itemsize else offsets + COUNTING[: size // itemsize]
        first = np.flatnonzero(is_bad)[0]
        extent = f"the shape {label.shape}" if label.shape else self.size
        where = f"{label.place(offsets[first])}, which has {extent}"
        raise Fault(f"{problem} {verb} of {size} bytes at {where}", lanes[first])

    def _note(self, kind: str, indices: Lanes, access: LaneAccess, size: int) -> None:
        """Local and constant arrays have no races."""


class RaceChecked(Region):
    """An array that several threads can write. Races are tracked for each element of the
    smallest size that has been accessed.
    """

    def __init__(self, clock: Clock, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.clock, self.element_size = clock, 0
        self.histories: dict[str, History] = {}

    def _elements(self, indices: Lanes, size: int) -> Lanes:
        """The elements under values of this size, as `[element, lane]`."""
        if size < self.element_size:
            self._split_elements(self.element_size // size)
        self.element_size = min(self.element_size or size, size)
        parts = size // self.element_size
        if parts == 1:
            return indices
        return np.concatenate([indices * parts + part for part in range(parts)])

    def _split_elements(self, parts: int) -> None:
        for history in self.histories.values():
            history.split_elements(parts)

    def _place(self, element: int) -> str:
        return self.label.place(element * self.element_size % self.pitch)

    def _check(self, kind: str, elements: Lanes, lanes: Lanes, *earlier_kinds: str) -> None:
        for earlier in earlier_kinds or RACES[kind]:
            history = self.histories.get(earlier)
            if history and not (is_safe := history.is_ordered(elements, lanes, self.clock)).all():
                row, column = np.argwhere(~is_safe)[0]
                element, lane = elements[row, column], lanes[column]
                message = RACES[kind][earlier].format(self._place(element))
                raise Fault(f"race: {message}", lane, history.other_lane(element, lane, self.clock))

    def _enter(self, kind: str, elements: Lanes, lanes: Lanes) -> None:
        if kind not in self.histories:
            self.histories[kind] = History(len(self.bytes) // self.element_size + 1)
        self.histories[kind].enter(elements, lanes, self.clock)
        if kind == "write":  # a second look finds the lanes that wrote just now
            self._check(kind, elements, lanes, kind)


class Global(RaceChecked):
    """Global memory. `remembers_reads` is slow, but notices a write after another's read."""

    def __init__(
        self, clock: Clock, label: Label, address: int, array: np.ndarray, remembers_reads: bool
    ) -> None:
        memory = array.reshape(1, -1).view(np.uint8)
        super().__init__(clock, "global", label, address, memory, array.nbytes)
        self.remembers_reads = remembers_reads and array.flags.writeable

    def _note(self, kind: str, indices: Lanes, access: LaneAccess, size: int) -> None:
        is_remembered = kind != "read" or self.remembers_reads
        if is_remembered or self.histories:
            elements = self._elements(indices, size)
            self._check(kind, elements, access.lanes)
            if is_remembered:
                self._enter(kind, elements, access.lanes)


class Shared(RaceChecked):
    """Shared memory: uninitialised until written. A barrier orders all earlier accesses."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.is_written = np.zeros(0, bool)
        # Most reads never meet a write, so they enter the history only when one comes near.
        self.recent_reads: list[tuple[Lanes, LaneAccess, int]] = []

    def reserve(self, access: LaneAccess, itemsize: int) -> None:
        """A copy may arrive here at any time. Until it has, these count as uninitialised."""
        indices = self._indices("write", access, itemsize)
        self._note("write", indices, access, itemsize)
        self.is_written[self._elements(indices, itemsize)] = False

    def pass_barrier(self) -> None:
        self.recent_reads.clear()
        self.histories.clear()

    def enter_reads(self) -> None:
        while self.recent_reads:
            indices, access, size = self.recent_reads.pop()
            self._enter("read", self._elements(indices, size), access.lanes)

    def _split_elements(self, parts: int) -> None:
        super()._split_elements(parts)
        self.is_written = self.is_written.repeat(parts)

    def _note(self, kind: str, indices: Lanes, access: LaneAccess, size: int) -> None:
        elements, lanes = self._elements(indices, size), access.lanes
        if not len(self.is_written):
            self.is_written = np.zeros(len(self.bytes) // self.element_size, bool)
        if kind != "read":
            earlier = (read for _, read, _ in self.recent_reads)
            if any(read.start < access.stop and access.start < read.stop for read in earlier):
                self.enter_reads()
        self._check(kind, elements, lanes)
        if kind == "write":
            self.is_written[elements] = True
        elif not (is_written := self.is_written.take(elements)).all():
            row, column = np.argwhere(~is_written)[0]
            place = self._place(elements[row, column])
            raise Fault(f"uninitialised read at {place}", lanes[column])
        if kind != "read":
            self._enter(kind, elements, lanes)
        else:
            self.recent_reads.append((indices, access, size))
            if len(self.recent_reads) > MOST_RECENT_READS:
                self.enter_reads()
