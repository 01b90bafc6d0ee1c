"""The state of the blocks that run together: their registers and their memory."""

import re
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from numbaconv.core.window import ceil_div
from numbaconv.emulator.copies import Copies
from numbaconv.emulator.errors import Fault
from numbaconv.emulator.kernel import Instruction, Kernel, Location, Variable
from numbaconv.emulator.lanes import WARP, Lanes, Mask
from numbaconv.emulator.memory import Global, Label, LaneAccess, Local, Region, Shared
from numbaconv.emulator.races import Clock
from numbaconv.emulator.undefined import Undefined

Dimensions = tuple[int, int, int]
Notes = dict[tuple[str, Location | None], str]  # on what is suspect, by its kind and line

# Every array sits alone in the middle of a segment of addresses, so that a stray index cannot
# land in a neighbour. Shared and local addresses must fit 32 bits.
SMALL_SEGMENT, GLOBAL_SEGMENT = 2**24, 2**44


def global_address(number: int) -> int:
    return (2 * number + 3) * GLOBAL_SEGMENT // 2


def lanes_per_block(block: Dimensions) -> int:
    return ceil_div(prod(block), WARP) * WARP


class Observer:
    """Is called for each instruction, and then for what that does."""

    def executed(self, instruction: Instruction, mask: Mask) -> None: ...

    def branched(self, taken: Mask | None, passed: Mask | None) -> None: ...

    def accessed(self, region: Region, access: LaneAccess, kind: str) -> None: ...

    def passed_barrier(self) -> None: ...

    def printed(self, text: str) -> None:
        print(text, end="")


class LaunchState(NamedTuple):
    """What the waves of a launch have in common."""

    grid: Dimensions
    block: Dimensions
    dynamic_bytes: int
    arguments: dict[str, Lanes]
    arrays: list[Global]
    clock: Clock
    observer: Observer
    notes: Notes


class Wave:
    """A value that all threads have in common is kept as an array of length one."""

    def __init__(self, kernel: Kernel, launch: LaunchState, blocks: range) -> None:
        self.grid, self.block, dynamic_bytes = launch.grid, launch.block, launch.dynamic_bytes
        self.clock, self.observer, self.notes = launch.clock, launch.observer, launch.notes
        self.block_lanes = lanes_per_block(self.block)
        self.every_lane = np.arange(blocks.start * self.block_lanes, blocks.stop * self.block_lanes)
        self.alive = self.every_lane % self.block_lanes < prod(self.block)
        self.activate(self.alive)
        self.clock.start_wave(self.every_lane)
        self.copies, self.undefined = Copies(self.every_lane), Undefined(self.every_lane)
        self.registers = launch.arguments | self._special_registers(dynamic_bytes)

        variables: dict[str, Region] = {}
        for variable in kernel.variables:
            key = variable.name if variable.size else "dynamic"  # all of those start at one place
            if key not in variables:
                variables[key] = self._allocate(variable, len(variables), dynamic_bytes)
            self.registers[variable.name] = np.array([variables[key].address], np.uint64)
        self.shared = [each for each in variables.values() if isinstance(each, Shared)]
        regions = *launch.arrays, *variables.values()
        self.by_segment = {_segment(each.address): each for each in regions}

    def _special_registers(self, dynamic_bytes: int) -> dict[str, Lanes]:
        lane = self.every_lane % WARP
        values = {"%laneid": lane, "%lanemask_lt": (1 << lane) - 1}
        values |= {"WARP_SZ": np.array([WARP]), "%dynamic_smem_size": np.array([dynamic_bytes])}
        block, thread = np.divmod(self.every_lane, self.block_lanes)
        for name, numbers, sizes in (("tid", thread, self.block), ("ctaid", block, self.grid)):
            for axis, size in zip("xyz", sizes, strict=True):
                numbers, coordinate = np.divmod(numbers, size)
                is_common = (coordinate == coordinate[0]).all()
                values[f"%{name}.{axis}"] = coordinate[:1] if is_common else coordinate
                values[f"%n{name}.{axis}"] = np.array([size])
        return {name: value.astype(np.uint32) for name, value in values.items()}

    def _allocate(self, variable: Variable, number: int, dynamic_bytes: int) -> Region:
        space, size = variable.space, variable.size or dynamic_bytes
        # No better aligned than a GPU guarantees. Numba declares no alignment for records.
        label = _label(variable, size)
        alignment = max(variable.alignment, gcd(label.itemsize, 8)) if variable.size else 16
        place = space, label, (2 * number + 1) * SMALL_SEGMENT // 2 + alignment
        if space == "constant":
            contents = np.frombuffer(variable.contents.ljust(size, b"\0"), np.uint8)
            return Region(*place, contents[None], size)
        sharers = self.block_lanes if space == "shared" else 1
        shape = len(self.every_lane) // sharers, ceil_div(size, 16) * 16
        memory: tuple = np.full(shape, 0xFF, np.uint8), size, sharers, self.every_lane[0]
        return (Shared if space == "shared" else Local)(self.clock, *place, *memory)

    def activate(self, mask: Mask) -> None:
        self.mask, self.lanes = mask, self.every_lane[mask]
        self.others_wait = len(self.lanes) < np.count_nonzero(self.alive)

    def write(self, name: str, value: Lanes) -> None:
        """Set a register in the active lanes."""
        if self.others_wait and name in self.registers:
            value = np.where(self.mask, value, self.registers[name].view(value.dtype))
        self.registers[name] = value

    def active(self, value: Lanes) -> Lanes:
        """The value of each active lane."""
        if len(value) == 1:
            return value.repeat(len(self.lanes))
        return value if len(value) == len(self.lanes) else value[self.mask]

    def in_every_lane(self, value: Lanes) -> Lanes:
        """The inverse of `active`."""
        if len(value) == len(self.mask):
            return value
        spread = np.zeros(len(self.mask), value.dtype)
        spread[self.mask] = value
        return spread

    def pass_barrier(self) -> None:
        self.clock.pass_barrier()
        self.observer.passed_barrier()
        for region in self.shared:
            region.pass_barrier()

    def pass_warp_barrier(self) -> None:
        for region in self.shared:
            region.enter_reads()
        self.clock.pass_warp_barrier(self.mask)

    def accesses(
        self, addresses: Lanes, size: int, kind: str
    ) -> list[tuple[Region, LaneAccess, Lanes | slice]]:
        """Each array that the active lanes address, their access to it, and which they are."""
        whole = LaneAccess.of(addresses, self.lanes, size)
        parts: list[tuple[LaneAccess, Lanes | slice]] = [(whole, slice(None))]
        if _segment(whole.start) != _segment(whole.stop):
            segments = np.array([*map(_segment, addresses.tolist())])
            choices = [np.flatnonzero(segments == segment) for segment in np.unique(segments)]
            parts = [(LaneAccess.of(addresses[own], self.lanes[own], size), own) for own in choices]
        found = [(self._region(access), access, chosen) for access, chosen in parts]
        for region, access, _ in found:
            self.observer.accessed(region, access, kind)
        return found

    def bytes_from(self, address: int, lane: int) -> bytes:
        """The rest of the array at this address, as one lane sees it."""
        region = self.by_segment[_segment(address)]
        copy = (lane - region.first_lane) // region.sharers if region.sharers else 0
        return region.bytes.reshape(-1, region.pitch)[copy, address - region.address :].tobytes()

    def _region(self, access: LaneAccess) -> Region:
        if _segment(access.start) not in self.by_segment:
            message = f"out-of-bounds access at {access.start:#x}, which is in no array"
            raise Fault(message, access.lanes[access.addresses.argmin()])
        return self.by_segment[_segment(access.start)]

    def note(self, kind: str, instruction: Instruction, text: str, lane: int) -> None:
        line = instruction.lines[-1] if instruction.lines else None
        if (kind, line) not in self.notes:
            place = f"line {line.number}, " if line else ""
            self.notes[kind, line] = f"{place}{self.name_of(lane)}: {text}"

    def name_of(self, lane: int) -> str:
        block, thread = divmod(lane, self.block_lanes)
        return f"block {_coordinates(block, self.grid)}, thread {_coordinates(thread, self.block)}"


def _label(variable: Variable, size: int) -> Label:
    """A symbol such as `tile__16x16_of_4__` gives an array's name, shape and item size."""
    match = re.match(r"(\w+)__(\d+(?:x\d+)*)_of_([1-9]\d*)__", variable.name)
    if match is None:
        return Label(f"a {variable.space} array")
    itemsize = int(match[3])
    shape = tuple(int(length) or size // itemsize for length in match[2].split("x"))
    return Label(match[1], shape, itemsize)


def _coordinates(number: int, sizes: Dimensions) -> tuple[int, ...]:
    return tuple(int(each) for each in np.unravel_index(number, sizes, order="F"))


def _segment(address: int) -> int:
    return address & -(GLOBAL_SEGMENT if address >= GLOBAL_SEGMENT else SMALL_SEGMENT)
