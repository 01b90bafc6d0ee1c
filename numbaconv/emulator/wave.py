"""The state of the blocks that run together: their registers and their memory."""

from math import prod

import numpy as np

from numbaconv.emulator.copies import Copies
from numbaconv.emulator.errors import Fault
from numbaconv.emulator.memory import Access, Counts, Global, Region, Shared
from numbaconv.emulator.ptx import Kernel
from numbaconv.window import ceil_div

Array = np.ndarray
Dimensions = tuple[int, int, int]

WARP = 32
# Every array sits alone in the middle of a window of addresses, so that a stray index cannot land
# in a neighbour. Shared and local addresses must fit 32 bits.
SMALL_WINDOW, GLOBAL_WINDOW = 2**24, 2**44


def global_address(number: int, array: Array) -> int:
    """As aligned as the array really is, up to the 16 bytes of the widest access."""
    return (2 * number + 3) * GLOBAL_WINDOW // 2 + array.ctypes.data % 16


def lanes_per_block(block: Dimensions) -> int:
    return ceil_div(prod(block), WARP) * WARP


class Wave:
    """A value that all threads have in common is kept as an array of length one."""

    def __init__(
        self,
        kernel: Kernel,
        grid: Dimensions,
        block: Dimensions,
        blocks: range,
        arguments: dict[str, Array],
        arrays: list[Global],
    ) -> None:
        self.grid, self.block, self.block_lanes = grid, block, lanes_per_block(block)
        self.every_lane = np.arange(blocks.start * self.block_lanes, blocks.stop * self.block_lanes)
        self.alive = self.every_lane % self.block_lanes < prod(block)
        self.activate(self.alive)
        self.counts: Counts | None = None
        self.copies = Copies(self.every_lane)

        self.registers = dict(arguments)
        block_number, thread = np.divmod(self.every_lane, self.block_lanes)
        for name, numbers, sizes in (("tid", thread, block), ("ctaid", block_number, grid)):
            for axis, size in zip("xyz", sizes, strict=True):
                numbers, coordinate = np.divmod(numbers, size)
                is_common = (coordinate == coordinate[0]).all()
                self.registers[f"%{name}.{axis}"] = coordinate[: 1 if is_common else None].astype(
                    np.uint32
                )
                self.registers[f"%n{name}.{axis}"] = np.array([size], np.uint32)

        self.variables: list[Region] = []
        for number, (space, name, alignment, size) in enumerate(kernel.variables):
            # No better aligned than it was declared, which is all that a GPU guarantees.
            address = (2 * number + 1) * SMALL_WINDOW // 2 + alignment
            kind, sharers = (Shared, self.block_lanes) if space == "shared" else (Region, 1)
            copies = np.full(
                (len(self.every_lane) // sharers, ceil_div(size, 16) * 16), 0xFF, np.uint8
            )
            self.variables.append(
                kind(f"a {space} array", address, copies, size, sharers, self.every_lane[0])
            )
            self.registers[name] = np.array([address], np.uint64)
        self.by_window = {_window(each.address): each for each in (*arrays, *self.variables)}

    def activate(self, mask: Array) -> None:
        self.mask, self.lanes = mask, self.every_lane[mask]
        self.others_wait = len(self.lanes) < np.count_nonzero(self.alive)

    def write(self, name: str, value: Array) -> None:
        """Set a register in the active lanes."""
        if self.others_wait and name in self.registers:
            value = np.where(self.mask, value, self.registers[name].view(value.dtype))
        self.registers[name] = value

    def active(self, value: Array) -> Array:
        """The value of each active lane."""
        if len(value) == 1:
            return value.repeat(len(self.lanes))
        return value if len(value) == len(self.lanes) else value[self.mask]

    def in_every_lane(self, value: Array) -> Array:
        """The inverse of `active`."""
        if len(value) == len(self.mask):
            return value
        spread = np.zeros(len(self.mask), value.dtype)
        spread[self.mask] = value
        return spread

    def accesses(self, addresses: Array, size: int) -> list[tuple[Region, Access, Array | slice]]:
        """Each array that the active lanes address, their access to it, and which they are."""
        whole = Access.of(addresses, self.lanes, size)
        if _window(whole.start) == _window(whole.stop):
            return [(self._region(whole), whole, slice(None))]
        windows = np.array([*map(_window, addresses.tolist())])
        choices = [np.flatnonzero(windows == window) for window in np.unique(windows)]
        parts = [Access.of(addresses[chosen], self.lanes[chosen], size) for chosen in choices]
        return [*zip(map(self._region, parts), parts, choices, strict=True)]

    def _region(self, access: Access) -> Region:
        if _window(access.start) not in self.by_window:
            message = f"out-of-bounds access at {access.start:#x}, which is in no array"
            raise Fault(message, access.lanes[access.addresses.argmin()])
        return self.by_window[_window(access.start)]

    def name_of(self, lane: int) -> str:
        block, thread = divmod(lane, self.block_lanes)
        return f"block {_coordinates(block, self.grid)}, thread {_coordinates(thread, self.block)}"


def _coordinates(number: int, sizes: Dimensions) -> tuple[int, ...]:
    return tuple(int(each) for each in np.unravel_index(number, sizes, order="F"))


def _window(address: int) -> int:
    return address & -(GLOBAL_WINDOW if address >= GLOBAL_WINDOW else SMALL_WINDOW)
