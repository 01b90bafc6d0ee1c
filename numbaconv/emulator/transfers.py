"""The instructions that touch memory."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from numbaconv.emulator.arithmetic import TYPES, U32
from numbaconv.emulator.errors import Fault, Race
from numbaconv.emulator.kernel import Instruction, Kernel
from numbaconv.emulator.lanes import Lanes
from numbaconv.emulator.memory import DEFINED, NEVER_WRITTEN, LaneAccess, Local, Region, Shared
from numbaconv.emulator.operands import Action, addresser, listed, reader, writer
from numbaconv.emulator.undefined import Origin
from numbaconv.emulator.wave import Observer, Wave

ATOMICS: dict[str, Callable] = {
    "add": lambda old, value: old + value,
    "min": min,
    "max": max,
    "and": lambda old, value: old & value,
    "or": lambda old, value: old | value,
    "xor": lambda old, value: old ^ value,
    "inc": lambda old, limit: 0 if old >= limit else old + 1,
    "dec": lambda old, limit: limit if old == 0 or old > limit else old - 1,
    "exch": lambda old, value: value,
    "cas": lambda old, expected, value: value if old == expected else old,
}


class Uninitialised(NamedTuple):
    region: Region
    access: LaneAccess
    origins: Lanes  # [value, lane]


def read_memory(
    wave: Wave, addresses: Lanes, count: int, dtype: np.dtype, kind: str = "read"
) -> tuple[Lanes, list[Uninitialised]]:
    """So many values at each active lane's address, as `[value, lane]`; any that are undefined."""
    values, undefined = np.empty((count, len(addresses)), dtype), []
    for region, access, chosen in wave.accesses(addresses, count * dtype.itemsize, "read"):
        values[:, chosen], origins = region.load(access, dtype, kind)
        if origins is not None:
            undefined.append(Uninitialised(region, access, origins))
    return values, undefined


def read_defined(wave: Wave, addresses: Lanes) -> Lanes:
    """Four words for each lane, where undefined values are not followed any further."""
    values, undefined = read_memory(wave, addresses, 4, U32)
    for region, access, origins in undefined:
        first = np.flatnonzero(origins.any(axis=0))[0]
        raise Fault(region.uninitialised(access.addresses[first]), access.lanes[first])
    return values


def _mark_undefined(wave: Wave, instruction: Instruction, found: Uninitialised) -> None:
    region, access, origins = found
    size = access.size // len(origins)
    for number, (target, own) in enumerate(
        zip(listed(instruction.operands[0]), origins, strict=True)
    ):
        if (is_new := own == NEVER_WRITTEN).any():
            addresses, lanes = access.addresses[is_new] + number * size, access.lanes[is_new]
            origin = Origin(instruction, lanes, region.uninitialised, addresses)
            own[is_new] = wave.undefined.add(origin)
            wave.note("uninitialised", instruction, f"{origin.message(0)}, unused", lanes[0])
        wave.undefined.mark(target, access.lanes, own)


def load(instruction: Instruction, kernel: Kernel) -> Action:
    (targets, address), dtype = instruction.operands, TYPES[instruction.modifiers[-1]]
    writers = [writer(each, kernel) for each in listed(targets)]
    if "param" in instruction.modifiers:
        name, _, offset = address.strip("[]").partition("+")
        first = int(offset or 0) // dtype.itemsize

        def load_parameter(wave: Wave) -> None:
            for number, write in enumerate(writers, first):
                write(wave, wave.registers[name].view(dtype)[number : number + 1])

        return load_parameter
    # Numba builds some atomics from a volatile load and a loop of compare-and-swap.
    kind = "atomic" if "volatile" in instruction.modifiers else "read"
    find_addresses = addresser(address)

    def load_values(wave: Wave) -> None:
        values, undefined = read_memory(wave, find_addresses(wave), len(writers), dtype, kind)
        for found in undefined:
            _mark_undefined(wave, instruction, found)
        for write, value in zip(writers, values, strict=True):
            write(wave, wave.in_every_lane(value))

    return load_values


def store(instruction: Instruction, kernel: Kernel) -> Action:
    address, sources = instruction.operands
    readers = [reader(source, TYPES[instruction.modifiers[-1]]) for source in listed(sources)]
    find_addresses = addresser(address)

    def note_race(wave: Wave, race: Race) -> None:
        wave.note("race", instruction, f"{race}; harmless with these values", race.lane or 0)

    def store_values(wave: Wave) -> None:
        values = np.array([wave.active(read(wave)) for read in readers])
        size = values[:, 0].nbytes
        # Only an observed launch remembers reads, and so can tell a lost update from equal writes.
        excuse = None if type(wave.observer) is Observer else partial(note_race, wave)
        for region, access, chosen in wave.accesses(find_addresses(wave), size, "write"):
            origins: Lanes | int = DEFINED
            if wave.undefined.registers:
                is_result = not isinstance(region, Local)
                origins = wave.undefined.stored(listed(sources), access.lanes, is_result)
            region.store(access, values[:, chosen], origins, excuse)

    return store_values


def atomic(instruction: Instruction, kernel: Kernel) -> Action:
    *_, operation, kind = instruction.modifiers
    target, address, *sources = instruction.operands
    readers = [reader(source, TYPES[kind]) for source in sources]
    find_addresses, write = addresser(address), writer(target, kernel)

    def update(wave: Wave) -> None:
        operands = np.array([wave.active(read(wave)) for read in readers])
        found = np.empty_like(operands[0])
        for region, access, chosen in wave.accesses(find_addresses(wave), found.itemsize, "atomic"):
            found[chosen] = region.update(access, ATOMICS[operation], *operands[:, chosen])
        write(wave, wave.in_every_lane(found))

    return update


def start_copy(instruction: Instruction, kernel: Kernel) -> Action:
    """Copy 16 bytes, or write zeros where the last operand is 0."""
    find_targets, find_sources = map(addresser, instruction.operands[:2])
    read_size = reader(instruction.operands[3], U32)

    def start(wave: Wave) -> None:
        sizes, mask = wave.active(read_size(wave)), wave.mask
        if not np.isin(sizes, (0, 16)).all():
            raise Fault("the emulator knows only copies of 16 bytes or none")
        values = np.zeros((4, len(sizes)), U32)
        if sizes.any():
            wave.activate(mask & wave.in_every_lane(sizes > 0))
            values[:, sizes > 0] = read_defined(wave, find_sources(wave))
            wave.activate(mask)
        for region, access, chosen in wave.accesses(find_targets(wave), 16, "write"):
            if not isinstance(region, Shared):
                raise Fault("the target of a copy is not in shared memory", access.lanes[0])
            wave.copies.start(region, access, values[:, chosen])

    return start


def print_values(instruction: Instruction, kernel: Kernel) -> Action:
    """Python's `print`. Numba passes a template and a list of values of eight bytes each."""
    readers = [reader(each, TYPES["s64"]) for each in instruction.operands[2:]]

    def show(wave: Wave) -> None:
        addresses = (wave.active(read(wave)) for read in readers)
        for lane, template, values in zip(wave.lanes, *addresses, strict=True):
            wave.observer.printed("".join(_formatted(wave, lane, template, values)))

    return show


def _formatted(wave: Wave, lane: int, template: int, values: int) -> Iterator[str]:
    def text_at(address: int) -> str:
        return wave.bytes_from(address, lane).partition(b"\0")[0].decode()

    for part in re.split(r"(%ll[du]|%[fs])", text_at(template)):
        if part.startswith("%"):
            dtype = {"d": "i8", "u": "u8", "f": "f8", "s": "i8"}[part[-1]]
            (value,) = np.frombuffer(wave.bytes_from(values, lane), dtype, 1)
            part = text_at(value) if part == "%s" else part.replace("ll", "") % value
            values += 8
        yield part
