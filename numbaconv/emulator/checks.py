"""Instructions that no GPU has. A checked build has them, to say what PTX alone cannot.

    check.index   details, index, size, index, size, ...    before an array is indexed
    check.raise   details                                   for `raise`, and a failing `assert`
    check.float64 details                                   where a float32 becomes a float64
    check.new     details, address, bytes                   where an array is declared

The details are JSON, in hexadecimal.
"""

import builtins
import json
from typing import Any

import numpy as np

from numbaconv.emulator.arithmetic import TYPES
from numbaconv.emulator.errors import Fault
from numbaconv.emulator.kernel import Instruction, Kernel
from numbaconv.emulator.memory import Local
from numbaconv.emulator.operands import Action, reader
from numbaconv.emulator.wave import Wave

# How the index along an axis was written.
COMPUTED, FROM_THE_END, SLICE = "computed", "from the end", "slice"
PLAIN_ERRORS = ArithmeticError, AssertionError, LookupError, TypeError, ValueError


def text_of(kind: str, details: dict[str, Any], operands: int = 0) -> str:
    """As inline assembly."""
    encoded = f"0x{json.dumps(details).encode().hex()}"
    return f"check.{kind} {', '.join([encoded, *(f'${number}' for number in range(operands))])};"


def details_of(instruction: Instruction) -> dict[str, Any]:
    return json.loads(bytes.fromhex(instruction.operands[0][2:]))


def decode(instruction: Instruction, kernel: Kernel) -> Action:
    if instruction.modifiers == ["raise"]:
        details = details_of(instruction)
        fault, kind = Fault(details["message"]), getattr(builtins, details["exception"], Exception)
        fault.also_is = kind if issubclass(kind, PLAIN_ERRORS) else None
        raise fault  # an instruction is decoded when it is first reached
    if instruction.modifiers == ["new"]:
        return _new_array(instruction)
    return _index(instruction) if instruction.modifiers == ["index"] else lambda wave: None


def _new_array(instruction: Instruction) -> Action:
    """A local array is undefined each time that it is declared. Shared ones are from the start."""
    read_address, read_size = (reader(each, TYPES["s64"]) for each in instruction.operands[1:])

    def declare(wave: Wave) -> None:
        addresses, size = wave.active(read_address(wave)), int(wave.active(read_size(wave))[0])
        for region, access, _ in wave.accesses(addresses, 1, "write") if size else ():
            if type(region) is Local:
                region.forget(access, size)

    return declare


def _index(instruction: Instruction) -> Action:
    details, readers = (
        details_of(instruction),
        [reader(x, TYPES["s64"]) for x in instruction.operands[1:]],
    )
    axes = [*zip(details["axes"], readers[::2], readers[1::2], strict=True)]

    def fault_at(wave: Wave, first: int, is_negative: bool) -> Fault:
        values = [int(wave.active(read(wave))[first]) for read in readers]
        pairs = zip(details["axes"], values[::2], strict=True)
        written = [":" if form == SLICE else str(index) for form, index in pairs][
            : details["given"]
        ]
        message = (
            f"out-of-bounds {details['verb']} of {details['bytes']} bytes at "
            f"{details['name']}[{', '.join(written)}], which has the shape {tuple(values[1::2])}"
        )
        hint = " (Numba would count that from the end)" if is_negative else ""
        return Fault(message + hint, wave.lanes[first])

    def check(wave: Wave) -> None:
        for form, read_index, read_size in (axis for axis in axes if axis[0] != SLICE):
            index, size = read_index(wave), read_size(wave)
            is_bad = (index >= size) | (index < (-size if form == FROM_THE_END else 0))
            if is_bad.any() and len(lanes := np.flatnonzero(wave.active(is_bad))):
                is_negative = form == COMPUTED and wave.active(index)[lanes[0]] < 0
                raise fault_at(wave, lanes[0], is_negative)

    return check
