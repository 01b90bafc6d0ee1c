"""Arrays in each kind of memory, and the checks on every access to them."""

from collections.abc import Callable
from contextlib import suppress
from math import gcd, prod
from typing import Any, Literal, NamedTuple

import numpy as np

from numbaconv.emulator.errors import Fault, Race
from numbaconv.emulator.lanes import Lanes
from numbaconv.emulator.races import Clock, History

Order = Literal["C", "F"]
MOST_RECENT_READS = 128
# The origin of a value: none, or one of those in `undefined.py`, or memory that was never written.
DEFINED, NEVER_WRITTEN = 0, np.iinfo(np.int32).max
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

    def load(
        self, access: LaneAccess, dtype: np.dtype, kind: str = "read"
    ) -> tuple[Lanes, Lanes | None]:
        """The values of each lane, as `[value, lane]`; their origins, if any is undefined."""
        indices = self._indices("read", access, dtype.itemsize)
        self._note(kind, indices, access, dtype.itemsize)
        return self._view(dtype).take(indices), self._origins_of(indices, dtype.itemsize)

    def store(
        self,
        access: LaneAccess,
        values: Lanes,
        origins: Lanes | int = DEFINED,
        excuse: Callable[[Race], None] | None = None,
    ) -> None:
        """With `excuse`, a race whose order cannot matter is given to that, and not raised."""
        indices = self._indices("write", access, values.itemsize)
        try:
            self._note("write", indices, access, values.itemsize)
        except Race as race:
            if not (excuse and self._is_harmless(race, indices, access, values)):
                raise
            excuse(race)
        self._set_origins(indices, values.itemsize, origins)
        self._view(values.dtype)[indices] = values

    def update(self, access: LaneAccess, function: Callable, *operands: Lanes) -> Lanes:
        """An atomic operation, lane after lane. Returns the value that each one found."""
        (indices,) = self._indices("write", access, access.size)
        self._note("atomic", indices[None], access, access.size)
        if (origins := self._origins_of(indices[None], access.size)) is not None:
            first = np.flatnonzero(origins)[0]
            raise Fault(self.uninitialised(access.addresses[first]), access.lanes[first])
        elements, found = self._view(operands[0].dtype), np.empty_like(operands[0])
        for lane, (index, *own) in enumerate(zip(indices.tolist(), *operands, strict=True)):
            found[lane] = old = elements[index]
            elements[index] = function(old, *own)
        return found

    def uninitialised(self, address: int) -> str:
        return f"uninitialised read at {self.label.place(address - self.address)}"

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
        """Constant arrays have no races."""

    def _is_harmless(self, race: Race, indices: Lanes, access: LaneAccess, values: Lanes) -> bool:
        return False

    def _origins_of(self, indices: Lanes, size: int) -> Lanes | None:
        """Global and constant arrays hold no undefined values."""

    def _set_origins(self, indices: Lanes, size: int, origins: Lanes | int) -> None: ...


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
                other = history.other_lane(element, lane, self.clock)
                if self.clock.has_left(other):
                    message += " (a thread has left without coming to the barrier)"
                race = Race(f"race: {message}", lane, other)
                race.is_simultaneous = bool(earlier_kinds)
                raise race

    def _is_harmless(self, race: Race, indices: Lanes, access: LaneAccess, values: Lanes) -> bool:
        """If a store's racing lanes write equal values, or what is there, it is entered as made."""
        bits, elements = (
            values.view(f"u{values.itemsize}"),
            self._elements(indices, values.itemsize),
        )
        places = indices.ravel().tolist()
        if len({*zip(places, bits.ravel().tolist(), strict=True)}) > len({*places}):
            return False
        if not race.is_simultaneous:
            changes = (self._view(bits.dtype)[indices] != bits).any(axis=0)
            for kind, history in self.histories.items():
                is_racing = ~history.is_ordered(elements, access.lanes, self.clock).all(axis=0)
                if (is_racing & (changes | (kind == "atomic"))).any():
                    return False
            with suppress(Race):
                self._enter("write", elements, access.lanes)
        return True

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


class Local(RaceChecked):
    """Memory that is undefined until it is written. Only its own thread can reach it."""

    origins = np.zeros(0, np.int32)  # of each element

    def forget(self, access: LaneAccess, size: int) -> None:
        """Make so many bytes from each address on undefined."""
        unit = gcd(4, size, int(np.bitwise_or.reduce(access.addresses)))
        first = self._indices("write", access._replace(size=unit), unit)
        self._set_origins(first + np.arange(size // unit)[:, None], unit, NEVER_WRITTEN)

    def _note(self, kind: str, indices: Lanes, access: LaneAccess, size: int) -> None:
        pass

    def _split_elements(self, parts: int) -> None:
        super()._split_elements(parts)
        self.origins = self.origins.repeat(parts)

    def _tracked_elements(self, indices: Lanes, size: int) -> Lanes:
        elements = self._elements(indices, size)
        if not len(self.origins):
            self.origins = np.full(len(self.bytes) // self.element_size, NEVER_WRITTEN, np.int32)
        return elements

    def _origins_of(self, indices: Lanes, size: int) -> Lanes | None:
        elements = self._tracked_elements(indices, size)
        origins = self.origins.take(elements)
        return origins.reshape(-1, *indices.shape).max(axis=0) if origins.any() else None

    def _set_origins(self, indices: Lanes, size: int, origins: Lanes | int) -> None:
        elements = self._tracked_elements(indices, size)
        self.origins[elements.reshape(-1, *indices.shape)] = origins


class Shared(Local):
    """Shared memory. A barrier orders all earlier accesses of the threads that come to it."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # Most reads never meet a write, so they enter the history only when one comes near.
        self.recent_reads: list[tuple[Lanes, LaneAccess, int]] = []

    def reserve(self, access: LaneAccess, itemsize: int) -> None:
        """A copy may arrive here at any time. Until it has, these count as uninitialised."""
        indices = self._indices("write", access, itemsize)
        self._note("write", indices, access, itemsize)
        self._set_origins(indices, itemsize, NEVER_WRITTEN)

    def pass_barrier(self) -> None:
        if self.clock.left_at is not None:  # it does not order what those who left have done
            self.enter_reads()
            return
        self.recent_reads.clear()
        self.histories.clear()

    def enter_reads(self) -> None:
        while self.recent_reads:
            indices, access, size = self.recent_reads.pop()
            self._enter("read", self._elements(indices, size), access.lanes)

    def _note(self, kind: str, indices: Lanes, access: LaneAccess, size: int) -> None:
        elements, lanes = self._elements(indices, size), access.lanes
        if kind != "read":
            earlier = (read for _, read, _ in self.recent_reads)
            if any(read.start < access.stop and access.start < read.stop for read in earlier):
                self.enter_reads()
        self._check(kind, elements, lanes)
        if kind != "read":
            self._enter(kind, elements, lanes)
        else:
            self.recent_reads.append((indices, access, size))
            if len(self.recent_reads) > MOST_RECENT_READS:
                self.enter_reads()
