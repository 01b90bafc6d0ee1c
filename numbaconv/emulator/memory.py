"""Arrays in global, shared and local memory, and the checks on every access to them."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from numbaconv.emulator.errors import Fault
from numbaconv.emulator.ptx import Location

Array = np.ndarray

NOBODY, UNWRITTEN, SEVERAL = -1, -2, -3
BANKS, SECTOR = 32, 32
MOST_RECENT_READS = 128
COUNTING = np.arange(4)[:, None]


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


class Region:
    """One array, or a copy of it for every `sharers` consecutive lanes.

    Who wrote and read what is tracked in cells as small as the smallest access so far.
    """

    def __init__(
        self,
        name: str,
        address: int,
        copies: Array,
        size: int,
        sharers: int | None = None,
        first_lane: int = 0,
    ) -> None:
        self.name, self.address, self.size, self.sharers = name, address, size, sharers
        self.bytes, self.pitch = copies.ravel(), copies.shape[1]
        self.first_lane, self.cell_size = first_lane, 0

    def load(self, access: Access, dtype: np.dtype) -> Array:
        """The values of each lane, as `[value, lane]`."""
        indices = self._indices("read", access, dtype.itemsize)
        self._note_read(indices, access, dtype.itemsize)
        return self._view(dtype).take(indices)

    def store(self, access: Access, values: Array) -> None:
        indices = self._indices("write", access, values.itemsize)
        if not self.bytes.flags.writeable:
            raise Fault(f"write to {self.name}, which is read-only", access.lanes[0])
        self._note_write(indices, access, values.itemsize)
        self._view(values.dtype)[indices] = values

    def _view(self, dtype: np.dtype) -> Array:
        return self.bytes[: len(self.bytes) - len(self.bytes) % dtype.itemsize].view(dtype)

    def _indices(self, verb: str, access: Access, itemsize: int) -> Array:
        addresses, lanes, size, start, stop = access
        offsets = addresses - self.address
        if start < self.address or stop > self.address + self.size:
            problem, is_bad = "out-of-bounds", (offsets < 0) | (offsets > self.size - size)
        elif np.bitwise_or.reduce(addresses) % size:
            problem, is_bad = "misaligned", addresses % size
        else:
            if self.sharers:
                offsets += (lanes - self.first_lane) // self.sharers * self.pitch
            offsets >>= itemsize.bit_length() - 1
            return offsets[None] if size == itemsize else offsets + COUNTING[: size // itemsize]
        first = np.flatnonzero(is_bad)[0]
        where = f"byte {offsets[first]} of {self.name}, which has {self.size}"
        raise Fault(f"{problem} {verb} of {size} bytes at {where}", lanes[first])

    def _cells(self, indices: Array, size: int) -> Array:
        """The tracked cells under values of this size, as `[cell, lane]`."""
        if not self.cell_size:
            self.cell_size = size
            self.writers = np.full(len(self.bytes) // size + 1, UNWRITTEN, np.int64)
            self.readers = np.full(len(self.writers) if self.sharers else 0, NOBODY, np.int64)
        elif size < self.cell_size:
            self.writers = self.writers.repeat(self.cell_size // size)
            self.readers = self.readers.repeat(self.cell_size // size)
            self.cell_size = size
        parts = size // self.cell_size
        return (
            indices
            if parts == 1
            else np.concatenate([indices * parts + part for part in range(parts)])
        )

    def _forbid(self, others: Array, cells: Array, lanes: Array, message: str) -> None:
        """Raise if another lane's name stands on one of a lane's cells."""
        is_other = (others != lanes) & (others != NOBODY) & (others != UNWRITTEN)
        if is_other.any():
            row, column = np.argwhere(is_other)[0]
            byte, other = cells[row, column] * self.cell_size % self.pitch, others[row, column]
            text = message.format(f"byte {byte} of {self.name}")
            raise Fault(text, lanes[column], None if other == SEVERAL else other)

    def _claim(self, cells: Array, lanes: Array, message: str) -> None:
        """Become the writer of these cells. The second look finds lanes that wrote just now."""
        self._forbid(self.writers[cells], cells, lanes, message)
        self.writers[cells] = lanes
        self._forbid(self.writers[cells], cells, lanes, message)

    def _note_read(self, indices: Array, access: Access, size: int) -> None:
        pass

    def _note_write(self, indices: Array, access: Access, size: int) -> None:
        pass


class Global(Region):
    """Threads may not rely on each other at all, so a cell can have only one writer."""

    def __init__(self, name: str, address: int, array: Array) -> None:
        super().__init__(name, address, array.view(np.uint8).reshape(1, -1), array.nbytes)

    def _note_write(self, indices: Array, access: Access, size: int) -> None:
        self._claim(self._cells(indices, size), access.lanes, "two threads write {}")


class Shared(Region):
    """Between two barriers, a cell that one thread writes is closed to all the others."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        # Most reads never meet a write, so they are entered in `readers` only when one comes near.
        self.recent_reads: list[tuple[Array, Access, int]] = []

    def reserve(self, access: Access, itemsize: int) -> None:
        """A copy may land on these cells at any time from now: until it has, they hold nothing."""
        indices = self._indices("write", access, itemsize)
        self._note_write(indices, access, itemsize)
        self.writers[self._cells(indices, itemsize)] = UNWRITTEN

    def pass_barrier(self) -> None:
        self.recent_reads.clear()
        if self.cell_size:
            np.minimum(self.writers, NOBODY, out=self.writers)
            self.readers.fill(NOBODY)

    def _note_read(self, indices: Array, access: Access, size: int) -> None:
        cells, lanes = self._cells(indices, size), access.lanes
        writers = self.writers.take(cells)
        if (writers != NOBODY).any():
            self._forbid(writers, cells, lanes, "race: read of {} with no barrier since its write")
            if (writers == UNWRITTEN).any():
                row, column = np.argwhere(writers == UNWRITTEN)[0]
                byte = cells[row, column] * self.cell_size % self.pitch
                raise Fault(f"uninitialised read at byte {byte} of {self.name}", lanes[column])
        self.recent_reads.append((indices, access, size))
        if len(self.recent_reads) > MOST_RECENT_READS:
            self._enter_reads()

    def _note_write(self, indices: Array, access: Access, size: int) -> None:
        earlier = (read for _, read, _ in self.recent_reads)
        if any(read.start < access.stop and access.start < read.stop for read in earlier):
            self._enter_reads()
        cells, message = (
            self._cells(indices, size),
            "race: write to {} with no barrier since it was read",
        )
        self._forbid(self.readers[cells], cells, access.lanes, message)
        self._claim(cells, access.lanes, "race: two threads write {} between barriers")

    def _enter_reads(self) -> None:
        while self.recent_reads:
            indices, (_, lanes, *_), size = self.recent_reads.pop()
            cells = self._cells(indices, size)
            earlier = self.readers[cells]
            self.readers[cells] = lanes
            is_shared = (self.readers[cells] != lanes) | ((earlier != NOBODY) & (earlier != lanes))
            self.readers[cells[is_shared]] = SEVERAL


def bank_conflicts(access: Access) -> int:
    """How many extra passes an access to shared memory takes.

    A pass serves one 4-byte word from each bank. Wide accesses go by half or quarter warps.
    """
    addresses, lanes, size, *_ = access
    words_each = max(size // 4, 1)
    words = (addresses // 4 + np.arange(words_each)[:, None]) % 2**32
    requests = np.unique((lanes - lanes[0] // BANKS * BANKS) // (BANKS // words_each) << 32 | words)
    groups, words = np.divmod(requests, 2**32)
    loads = np.bincount(groups * BANKS + words % BANKS, minlength=(groups[-1] + 1) * BANKS)
    return int(np.maximum(loads.reshape(-1, BANKS).max(axis=1) - 1, 0).sum())


def traffic(access: Access) -> tuple[int, int]:
    """The bytes of global memory that each warp uses, and those of the sectors that hold them."""
    addresses, lanes, size, start, _ = access
    places = (
        lanes - lanes[0] // BANKS * BANKS
    ) // BANKS << 44 | addresses - start // SECTOR * SECTOR
    return len(np.unique(places)) * size, len(np.unique(places // SECTOR)) * SECTOR


@dataclass
class Counts:
    """What a launch did to memory, by line of Python."""

    conflicts: Counter[Location] = field(default_factory=Counter)  # extra passes of shared memory
    used_bytes: Counter[Location] = field(default_factory=Counter)  # of global memory
    moved_bytes: Counter[Location] = field(default_factory=Counter)

    def add(self, line: Location, region: Region, access: Access) -> None:
        if isinstance(region, Shared):
            self.conflicts[line] += bank_conflicts(access)
        elif isinstance(region, Global):
            used, moved = traffic(access)
            self.used_bytes[line] += used
            self.moved_bytes[line] += moved
