"""Functions that read an instruction's operands from a wave, and write its results."""

import re
from collections.abc import Callable

import numpy as np

from numbaconv.emulator.errors import Fault
from numbaconv.emulator.kernel import Kernel
from numbaconv.emulator.lanes import Lanes
from numbaconv.emulator.wave import Wave

Action = Callable[[Wave], None]
Reader = Callable[[Wave], Lanes]


def reader(operand: str, dtype: np.dtype) -> Reader:
    """Registers are just bits: the instruction says what they mean, and how many of them count."""
    if operand[0] in "-0123456789":
        constant = _constant(operand, dtype)
        return lambda wave: constant
    if operand[0] == "!":
        positive = reader(operand[1:], dtype)
        return lambda wave: ~positive(wave)
    unsigned = np.dtype(f"u{dtype.itemsize}")
    unset = np.zeros(1, dtype)  # the compiler does read such registers, for results that it drops

    def read(wave: Wave) -> Lanes:
        value = wave.registers.get(operand)
        if value is None:
            if not re.fullmatch(r"%r[\d_]+", operand):
                raise Fault(f"the emulator does not know the operand {operand}")
            return unset
        if value.dtype is dtype:
            return value
        if value.itemsize != dtype.itemsize:
            value = value.view(f"u{value.itemsize}").astype(unsigned)
        return value.view(dtype)

    return read


def _constant(text: str, dtype: np.dtype) -> Lanes:
    """`0f` and `0d` are followed by the bits of a float."""
    number = int(text[2:], 16) if text[:2].lower() in ("0f", "0d") else int(text.rstrip("U"), 0)
    if dtype.kind == "b":
        return np.array([number != 0])
    return np.array([number % 256**dtype.itemsize], f"u{dtype.itemsize}").view(dtype)


def writer(operand: str, kernel: Kernel) -> Callable[[Wave, Lanes], None]:
    size, is_temporary = kernel.register_bits.get(operand, 0) // 8, operand in kernel.temporaries

    def write(wave: Wave, value: Lanes) -> None:
        if value.itemsize < size:
            value = value.astype(f"{value.dtype.kind}{size}")
        if is_temporary:  # no waiting lane will miss what it held
            wave.registers[operand] = value
        else:
            wave.write(operand, value)

    return write


def listed(operand: str) -> list[str]:
    """The registers of `{a, b}` or `a|b`."""
    return re.findall(r"[^{},|\s]+", operand)


def addresser(operand: str) -> Reader:
    """Of `[base+offset]`, in each active lane."""
    base, _, offset = operand.strip("[]").partition("+")
    read, shift = reader(base, np.dtype(np.uint64)), np.int64(offset or 0)

    def addresses(wave: Wave) -> Lanes:
        if base in wave.registers and wave.registers[base].itemsize == 4:  # wraps in 32 bits
            return wave.active(read(wave).view(np.int64) + shift & 2**32 - 1)
        return wave.active(read(wave).view(np.int64) + shift)

    return addresses
