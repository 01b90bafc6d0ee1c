"""Turn an instruction that is not a jump into a function that carries it out on a wave."""

import re
from collections.abc import Callable

import numpy as np

from numbaconv.emulator import matrices
from numbaconv.emulator.arithmetic import TYPES, U32, find_operation
from numbaconv.emulator.errors import Fault
from numbaconv.emulator.memory import Access, Region, Shared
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
    if str(instruction).removeprefix("mma.sync.aligned.") in matrices.PRODUCTS:
        return _multiply_matrices(instruction, kernel)
    if str(instruction).replace(".trans", "") == "ldmatrix.sync.aligned.m8n8.x4.shared.b16":
        return _load_matrices(instruction, kernel)
    if str(instruction) == "cp.async.cg.shared.global" and len(operands) == 4:
        return _start_copy(instruction)
    if str(instruction) == "cp.async.commit_group":
        return lambda wave: wave.copies.commit(wave.mask)
    if str(instruction) == "cp.async.wait_group":
        return lambda wave: wave.copies.wait(wave.mask, int(operands[0]))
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


def _count(wave: Wave, instruction: Instruction, region: Region, access: Access) -> None:
    if wave.counts is not None:
        wave.counts.add(instruction.source[0], region, access)


def _read(
    wave: Wave, instruction: Instruction, addresses: Array, count: int, dtype: np.dtype
) -> Array:
    """So many values at each active lane's address, as `[value, lane]`."""
    values = np.empty((count, len(addresses)), dtype)
    for region, access, chosen in wave.accesses(addresses, count * dtype.itemsize):
        values[:, chosen] = region.load(access, dtype)
        _count(wave, instruction, region, access)
    return values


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
        values = _read(wave, instruction, find_addresses(wave), len(writers), dtype)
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
            _count(wave, instruction, region, access)

    return store


def _multiply_matrices(instruction: Instruction, kernel: Kernel) -> Action:
    kind, (targets, *sources) = (
        ".".join(instruction.modifiers[2:]),
        map(_listed, instruction.operands),
    )
    writers = [_writer(target, kernel) for target in targets]
    readers = [
        [reader(source, dtype) for source in listed]
        for listed, dtype in zip(sources, (U32, U32, TYPES["f32"]), strict=True)
    ]

    def multiply(wave: Wave) -> None:
        matrices.check_whole_warps(wave)
        operands = [np.stack([wave.active(read(wave)) for read in own], axis=1) for own in readers]
        for write, sums in zip(writers, matrices.multiply_add(kind, *operands).T, strict=True):
            write(wave, wave.in_every_lane(sums.copy()))

    return multiply


def _load_matrices(instruction: Instruction, kernel: Kernel) -> Action:
    writers = [_writer(target, kernel) for target in _listed(instruction.operands[0])]
    find_addresses = _addresser(instruction.operands[1])

    def load(wave: Wave) -> None:
        matrices.check_whole_warps(wave)
        rows = _read(wave, instruction, find_addresses(wave), 4, U32).T
        registers = matrices.distribute(rows, "trans" in instruction.modifiers)
        for write, words in zip(writers, registers.T, strict=True):
            write(wave, wave.in_every_lane(words.copy()))

    return load


def _start_copy(instruction: Instruction) -> Action:
    """Copy 16 bytes, or write zeros where the last operand is 0."""
    (find_targets, find_sources), read_size = (
        map(_addresser, instruction.operands[:2]),
        reader(instruction.operands[3], U32),
    )

    def start(wave: Wave) -> None:
        sizes, mask = wave.active(read_size(wave)), wave.mask
        if not np.isin(sizes, (0, 16)).all():
            raise Fault("the emulator knows only copies of 16 bytes or none")
        values = np.zeros((4, len(sizes)), U32)
        if sizes.any():
            wave.activate(mask & wave.in_every_lane(sizes > 0))
            values[:, sizes > 0] = _read(wave, instruction, find_sources(wave), 4, U32)
            wave.activate(mask)
        for region, access, chosen in wave.accesses(find_targets(wave), 16):
            if not isinstance(region, Shared):
                raise Fault("the target of a copy is not in shared memory", access.lanes[0])
            wave.copies.start(region, access, values[:, chosen])
            _count(wave, instruction, region, access)

    return start
