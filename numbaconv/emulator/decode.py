"""Turn an instruction that is not a jump into a function that carries it out on a wave."""

import re
from collections.abc import Callable

import numpy as np

from numbaconv.emulator.arithmetic import TYPES, find_operation
from numbaconv.emulator.errors import Fault
from numbaconv.emulator.memory import Access, Region, Shared, bank_conflicts
from numbaconv.emulator.ptx import Instruction, Kernel
from numbaconv.emulator.wave import Wave

Array = np.ndarray
Action = Callable[[Wave], None]
Reader = Callable[[Wave], Array]

# These say where an address points or how to cache it. Addresses here speak for themselves.
ACCESS_HINTS = {"global", "shared", "local", "param", "nc", "volatile", "v2", "v4"}
ADDRESS = np.dtype(np.uint64)


def decode(instruction: Instruction, kernel: Kernel) -> Action:
    name, modifiers, operands, *_ = instruction
    if name in ("ld", "st") and modifiers[-1] in TYPES and ACCESS_HINTS.issuperset(modifiers[:-1]):
        return (_load if name == "ld" else _store)(instruction, kernel)
    if name == "mov" and "{" in "".join(operands):
        return _split_or_join(instruction, kernel)
    operation = find_operation(name, modifiers)
    if operation is None or len(operands) != 1 + len(operation.operand_types):
        raise Fault(f"the emulator does not know the instruction {instruction}")
    function, write = operation.function, _writer(operands[0], kernel)
    readers = [*map(reader, operands[1:], operation.operand_types)]
    match readers:  # spelled out, since this is the emulator's innermost loop
        case [first, second]:
            return lambda wave: write(wave, function(first(wave), second(wave)))
        case [first, second, third]:
            return lambda wave: write(wave, function(first(wave), second(wave), third(wave)))
    return lambda wave: write(wave, function(*[read(wave) for read in readers]))


def reader(operand: str, dtype: np.dtype) -> Reader:
    """Registers are just bits: the instruction says what they mean, and how many of them count."""
    if operand[0] in "-0123456789":
        constant = _constant(operand, dtype)
        return lambda wave: constant
    unsigned = np.dtype(f"u{dtype.itemsize}")
    unset = np.zeros(1, dtype)  # the compiler does read such registers, for results that it drops

    def read(wave: Wave) -> Array:
        value = wave.registers.get(operand)
        if value is None:
            if not operand[-1].isdigit():
                raise Fault(f"the emulator does not know the operand {operand}")
            return unset
        if value.dtype is dtype:
            return value
        if value.itemsize != dtype.itemsize:
            value = value.view(f"u{value.itemsize}").astype(unsigned)
        return value.view(dtype)

    return read


def _constant(text: str, dtype: np.dtype) -> Array:
    """`0f` and `0d` are followed by the bits of a float."""
    number = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
    if dtype.kind == "b":
        return np.array([number != 0])
    return np.array([number % 256**dtype.itemsize], f"u{dtype.itemsize}").view(dtype)


def _register_size(operand: str, kernel: Kernel) -> int:
    return kernel.register_bits.get(operand.rstrip("0123456789"), 8) // 8


def _writer(operand: str, kernel: Kernel) -> Callable[[Wave, Array], None]:
    size, is_temporary = _register_size(operand, kernel), operand in kernel.temporaries

    def write(wave: Wave, value: Array) -> None:
        if value.itemsize < size:
            value = value.astype(f"{value.dtype.kind}{size}")
        if is_temporary:  # no waiting lane will miss what it held
            wave.registers[operand] = value
        else:
            wave.write(operand, value)

    return write


def _listed(operand: str) -> list[str]:
    return re.findall(r"[^{},\s]+", operand)


def _split_or_join(instruction: Instruction, kernel: Kernel) -> Action:
    """`mov {low, high}, whole` and `mov whole, {low, high}`."""
    targets, sources = map(_listed, instruction.operands)
    size = TYPES[instruction.modifiers[0]].itemsize
    readers = [reader(source, np.dtype(f"u{size // len(sources)}")) for source in sources]

    def move(wave: Wave) -> None:
        parts = np.stack(np.broadcast_arrays(*[read(wave) for read in readers]), axis=1)
        for target, value in zip(targets, parts.view(f"u{size // len(targets)}").T, strict=True):
            wave.write(target, value.copy())

    return move


def _addresser(operand: str) -> Reader:
    base, _, offset = operand.strip("[]").partition("+")
    read, shift = reader(base, ADDRESS), np.int64(offset or 0)

    def addresses(wave: Wave) -> Array:
        if base in wave.registers and wave.registers[base].itemsize == 4:  # wraps in 32 bits
            return wave.active(read(wave).view(np.int64) + shift & 2**32 - 1)
        return wave.active(read(wave).view(np.int64) + shift)

    return addresses


def _count_conflicts(wave: Wave, instruction: Instruction, region: Region, access: Access) -> None:
    if wave.conflicts is not None and isinstance(region, Shared):
        wave.conflicts[instruction.source[0]] += bank_conflicts(access)


def _load(instruction: Instruction, kernel: Kernel) -> Action:
    targets, address = instruction.operands
    dtype, writers = (
        TYPES[instruction.modifiers[-1]],
        [_writer(each, kernel) for each in _listed(targets)],
    )
    if "param" in instruction.modifiers:
        name, _, offset = address.strip("[]").partition("+")
        first = int(offset or 0) // dtype.itemsize

        def load_parameter(wave: Wave) -> None:
            for number, write in enumerate(writers, first):
                write(wave, wave.registers[name].view(dtype)[number : number + 1])

        return load_parameter
    find_addresses = _addresser(address)

    def load(wave: Wave) -> None:
        addresses = find_addresses(wave)
        values = np.empty((len(writers), len(addresses)), dtype)
        for region, access, chosen in wave.accesses(addresses, len(writers) * dtype.itemsize):
            values[:, chosen] = region.load(access, dtype)
            _count_conflicts(wave, instruction, region, access)
        for write, value in zip(writers, values, strict=True):
            write(wave, wave.in_every_lane(value))

    return load


def _store(instruction: Instruction, kernel: Kernel) -> Action:
    address, sources = instruction.operands
    readers = [reader(source, TYPES[instruction.modifiers[-1]]) for source in _listed(sources)]
    find_addresses = _addresser(address)

    def store(wave: Wave) -> None:
        values = np.array([wave.active(read(wave)) for read in readers])
        for region, access, chosen in wave.accesses(find_addresses(wave), values[:, 0].nbytes):
            region.store(access, values[:, chosen])
            _count_conflicts(wave, instruction, region, access)

    return store
