"""Arrays in each kind of memory, and the checks on every access to them."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from numbaconv.emulator.errors import Fault
from numbaconv.emulator.races import Clock, History

Array = np.ndarray

MOST_RECENT_READS = 128
COUNTING = np.arange(4)[:, None]
# What may not come after what, from another thread, with no barrier between.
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


class Access(NamedTuple):
    """What the lanes of one instruction read or write: `size` bytes each, all within a range."""

    addresses: Array
    lanes: Array
    size: int
    start: int
    stop: int

    @classmethod
    def of(cls, addresses: Array, lanes: Array, size: int) -> "Access":
        return cls(addresses, lanes, size, int(addresses.min()), int(addresses.max()) + size)


class Label(NamedTuple):
    """What the kernel's author calls an array. Without a shape, places in it are bytes."""

    name: str
    shape: tuple[int, ...] = ()
    itemsize: int = 1
    order: Any = "C"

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
        copies: Array,
        size: int,
        sharers: int | None = None,
        first_lane: int = 0,
    ) -> None:
        self.space, self.label, self.address, self.size = space, label, address, size
        self.bytes, self.pitch = copies.ravel(), copies.shape[1]
        self.sharers, self.first_lane = sharers, first_lane

    def load(self, access: Access, dtype: np.dtype, kind: str = "read") -> Array:
        """The values of each lane, as `[value, lane]`."""
        indices = self._indices("read", access, dtype.itemsize)
        self._note(kind, indices, access, dtype.itemsize)
        return self._view(dtype).take(indices)

    def store(self, access: Access, values: Array) -> None:
        indices = self._indices("write", access, values.itemsize)
        self._note("write", indices, access, values.itemsize)
        self._view(values.dtype)[indices] = values

    def update(self, access: Access, function: Callable, *operands: Array) -> Array:
        """An atomic operation, lane after lane. Returns the value that each one found."""
        (indices,) = self._indices("write", access, access.size)
        self._note("atomic", indices[None], access, access.size)
        cells, found = self._view(operands[0].dtype), np.empty_like(operands[0])
        for lane, (index, *own) in enumerate(zip(indices.tolist(), *operands, strict=True)):
            found[lane] = old = cells[index]
            cells[index] = function(old, *own)
        return found

    def _view(self, dtype: np.dtype) -> Array:
        return self.bytes[: len(self.bytes) - len(self.bytes) % dtype.itemsize].view(dtype)

    def _indices(self, verb: str, access: Access, itemsize: int) -> Array:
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

    def _note(self, kind: str, indices: Array, access: Access, size: int) -> None:
        """Local and constant arrays have no races."""


class Contested(Region):
    """An array that several threads can write. Its cells are as small as the smallest access."""

    def __init__(self, clock: Clock, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.clock, self.cell_size = clock, 0
        self.histories: dict[str, History] = {}

    def _cells(self, indices: Array, size: int) -> Array:
        """The cells under values of this size, as `[cell, lane]`."""
        if size < self.cell_size:
            self._split_cells(self.cell_size // size)
        self.cell_size = min(self.cell_size or size, size)
        parts = size // self.cell_size
        if parts == 1:
            return indices
        return np.concatenate([indices * parts + part for part in range(parts)])

    def _split_cells(self, parts: int) -> None:
        for history in self.histories.values():
            history.split_cells(parts)

    def _place(self, cell: int) -> str:
        return self.label.place(cell * self.cell_size % self.pitch)

    def _check(self, kind: str, cells: Array, lanes: Array, *earlier_kinds: str) -> None:
        for earlier in earlier_kinds or RACES[kind]:
            history = self.histories.get(earlier)
            if history and not (is_over := history.is_over(cells, lanes, self.clock)).all():
                row, column = np.argwhere(~is_over)[0]
                cell, lane = cells[row, column], lanes[column]
                message = RACES[kind][earlier].format(self._place(cell))
                raise Fault(f"race: {message}", lane, history.rival(cell, lane, self.clock))

    def _enter(self, kind: str, cells: Array, lanes: Array) -> None:
        if kind not in self.histories:
            self.histories[kind] = History(len(self.bytes) // self.cell_size + 1)
        self.histories[kind].enter(cells, lanes, self.clock)
        if kind == "write":  # a second look finds the lanes that wrote just now
            self._check(kind, cells, lanes, kind)


class Global(Contested):
    """Remembering every read is slow. Without that, a write after another's read goes unnoticed."""

    def __init__(
        self, clock: Clock, label: Label, address: int, array: Array, remembers_reads: bool
    ) -> None:
        memory = array.reshape(1, -1).view(np.uint8)
        super().__init__(clock, "global", label, address, memory, array.nbytes)
        self.remembers_reads = remembers_reads and array.flags.writeable

    def _note(self, kind: str, indices: Array, access: Access, size: int) -> None:
        is_remembered = kind != "read" or self.remembers_reads
        if is_remembered or self.histories:
            cells = self._cells(indices, size)
            self._check(kind, cells, access.lanes)
            if is_remembered:
                self._enter(kind, cells, access.lanes)


class Shared(Contested):
    """It holds nothing until it is written, and a barrier settles all that went before."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.is_written = np.zeros(0, bool)
        # Most reads never meet a write, so they enter the history only when one comes near.
        self.recent_reads: list[tuple[Array, Access, int]] = []

    def reserve(self, access: Access, itemsize: int) -> None:
        """A copy may land on these cells at any time from now: until it has, they hold nothing."""
        indices = self._indices("write", access, itemsize)
        self._note("write", indices, access, itemsize)
        self.is_written[self._cells(indices, itemsize)] = False

    def pass_barrier(self) -> None:
        self.recent_reads.clear()
        self.histories.clear()

    def enter_reads(self) -> None:
        while self.recent_reads:
            indices, access, size = self.recent_reads.pop()
            self._enter("read", self._cells(indices, size), access.lanes)

    def _split_cells(self, parts: int) -> None:
        super()._split_cells(parts)
        self.is_written = self.is_written.repeat(parts)

    def _note(self, kind: str, indices: Array, access: Access, size: int) -> None:
        cells, lanes = self._cells(indices, size), access.lanes
        if not len(self.is_written):
            self.is_written = np.zeros(len(self.bytes) // self.cell_size, bool)
        if kind != "read":
            earlier = (read for _, read, _ in self.recent_reads)
            if any(read.start < access.stop and access.start < read.stop for read in earlier):
                self.enter_reads()
        self._check(kind, cells, lanes)
        if kind == "write":
            self.is_written[cells] = True
        elif not (is_written := self.is_written.take(cells)).all():
            row, column = np.argwhere(~is_written)[0]
            raise Fault(f"uninitialised read at {self._place(cells[row, column])}", lanes[column])
        if kind != "read":
            self._enter(kind, cells, lanes)
        else:
            self.recent_reads.append((indices, access, size))
            if len(self.recent_reads) > MOST_RECENT_READS:
                self.enter_reads()
