"""Turn an instruction that is not a jump into a function that carries it out on a wave."""

import re
from collections.abc import Callable

import numpy as np

from numbaconv.emulator import checks, matrices, transfers, warps
from numbaconv.emulator.arithmetic import TYPES, U32, find_operation
from numbaconv.emulator.errors import Fault
from numbaconv.emulator.kernel import Instruction, Kernel
from numbaconv.emulator.operands import Action, addresser, listed, reader, writer
from numbaconv.emulator.wave import Wave

# These say where an address points or how to cache it. The emulator needs only the address.
HINTS = r"(\.(global|shared|local|const|param|nc|ca|cg|cs|cv|lu|wb|wt|volatile|v2|v4))*"
TYPE = rf"\.({'|'.join(TYPES)})"


def decode(instruction: Instruction, kernel: Kernel) -> Action:
    name, modifiers, operands = instruction.name, instruction.modifiers, instruction.operands
    for pattern, decoder in DECODERS.items():
        if re.fullmatch(pattern, str(instruction)):
            return decoder(instruction, kernel)
    if name == "mov" and "{" in "".join(operands):
        return _split_or_join(instruction, kernel)
    operation = find_operation(name, modifiers)
    if operation is None or len(operands) != 1 + len(operation.operand_types):
        raise Fault(f"the emulator does not know the instruction {instruction}")
    function, write = operation.function, writer(operands[0], kernel)
    readers = [*map(reader, operands[1:], operation.operand_types)]
    match readers:  # spelled out, since this is the emulator's innermost loop
        case [first, second]:
            return lambda wave: write(wave, function(first(wave), second(wave)))
        case [first, second, third]:
            return lambda wave: write(wave, function(first(wave), second(wave), third(wave)))
    return lambda wave: write(wave, function(*[read(wave) for read in readers]))


def _split_or_join(instruction: Instruction, kernel: Kernel) -> Action:
    """`mov {low, high}, whole` and `mov whole, {low, high}`."""
    targets, sources = map(listed, instruction.operands)
    size = TYPES[instruction.modifiers[0]].itemsize
    readers = [reader(source, np.dtype(f"u{size // len(sources)}")) for source in sources]

    def move(wave: Wave) -> None:
        parts = np.stack(np.broadcast_arrays(*[read(wave) for read in readers]), axis=1)
        for target, value in zip(targets, parts.view(f"u{size // len(targets)}").T, strict=True):
            wave.write(target, value.copy())

    return move


def _with_carry(instruction: Instruction, kernel: Kernel) -> Action:
    """Arithmetic on numbers of several words, with which `math.sin` reduces a huge angle."""
    name, modifiers = instruction.name, instruction.modifiers
    target, *sources = instruction.operands
    readers, write = [reader(source, U32) for source in sources], writer(target, kernel)
    sign = -1 if name.startswith("sub") else 1

    def run(wave: Wave) -> None:
        *factors, last = (read(wave).astype(np.uint64) for read in readers)
        product = factors[0] * factors[1] if name.startswith("mad") else factors[0]
        first = product >> 32 if "hi" in modifiers else product & 0xFFFFFFFF
        carry = wave.registers["carry"] if name.endswith("c") else False
        total = first.view(np.int64) + sign * (last.view(np.int64) + carry)
        write(wave, total.astype(U32))
        if "cc" in modifiers:
            wave.write("carry", total >> 32 != 0)

    return run


def _multiply_matrices(instruction: Instruction, kernel: Kernel) -> Action:
    kind, (targets, *sources) = ".".join(instruction.modifiers[2:]), instruction.operands
    writers = [writer(target, kernel) for target in listed(targets)]
    readers = [
        [reader(source, dtype) for source in listed(operand)]
        for operand, dtype in zip(sources, (U32, U32, TYPES["f32"]), strict=True)
    ]

    def multiply(wave: Wave) -> None:
        matrices.check_whole_warps(wave)
        operands = [np.stack([wave.active(read(wave)) for read in own], axis=1) for own in readers]
        for write, sums in zip(writers, matrices.multiply_add(kind, *operands).T, strict=True):
            write(wave, wave.in_every_lane(sums.copy()))

    return multiply


def _load_matrices(instruction: Instruction, kernel: Kernel) -> Action:
    writers = [writer(target, kernel) for target in listed(instruction.operands[0])]
    find_addresses = addresser(instruction.operands[1])

    def load(wave: Wave) -> None:
        matrices.check_whole_warps(wave)
        rows = transfers.read_defined(wave, find_addresses(wave)).T
        registers = matrices.distribute(rows, "trans" in instruction.modifiers)
        for write, words in zip(writers, registers.T, strict=True):
            write(wave, wave.in_every_lane(words.copy()))

    return load


def _call(instruction: Instruction, kernel: Kernel) -> Action:
    if instruction.operands[0] != "vprintf":
        name = instruction.operands[0]
        raise Fault(f"the emulator cannot call {name[:60]}, which is recursive or has no PTX")
    return transfers.print_values(instruction, kernel)


DECODERS: dict[str, Callable[[Instruction, Kernel], Action]] = {
    rf"ld{HINTS}{TYPE}": transfers.load,
    rf"st{HINTS}{TYPE}": transfers.store,
    rf"atom{HINTS}\.({'|'.join(transfers.ATOMICS)}){TYPE}": transfers.atomic,
    r"membar\.\w+": lambda *_: lambda wave: None,
    r"cp\.async\.cg\.shared\.global": transfers.start_copy,
    r"cp\.async\.commit_group": lambda *_: lambda wave: wave.copies.commit(wave.mask),
    r"cp\.async\.wait_group": lambda instruction, _: (
        lambda wave: wave.copies.wait(wave.mask, int(instruction.operands[0]))
    ),
    r"bar\.red\.(popc\.u32|or\.pred|and\.pred)": warps.vote_in_block,
    r"activemask\.b32": warps.active_mask,
    rf"mma\.sync\.aligned\.({'|'.join(matrices.PRODUCTS)})": _multiply_matrices,
    r"ldmatrix\.sync\.aligned\.m8n8\.x4(\.trans)?\.shared\.b16": _load_matrices,
    r"((add|sub|mad)c(\.lo|\.hi)?(\.cc)?|(add|sub|mad)(\.lo|\.hi)?\.cc)\.u32": _with_carry,
    r"call(\.uni)?": _call,
    r"check\.\w+": checks.decode,
}
