"""Follow undefined values through the registers, until one is used.

Reading uninitialised memory, or shuffling from a lane that has left, does no harm if the value is
thrown away. So each such value carries its *origin*, a number. It becomes a fault only when it
reaches global memory, an address or a branch. A wave with none pays nothing.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from numbaconv.emulator.errors import Fault
from numbaconv.emulator.kernel import Instruction
from numbaconv.emulator.lanes import Lanes, Mask

# These need all their operands. Loads, stores and shuffles pass values on by themselves.
USERS = "atom", "bar", "check", "cp", "ldmatrix", "mma"


class Origin(NamedTuple):
    """An instruction that has given these lanes undefined values, each from one of the `places`."""

    instruction: Instruction
    lanes: Lanes
    describe: Callable[[int], str]
    places: Lanes

    def message(self, number: int) -> str:
        return self.describe(int(self.places[number]))


def _registers(operands: Iterable[str | None]) -> list[str]:
    return re.findall(r"%\w+", " ".join(filter(None, operands)))


class Undefined:
    def __init__(self, lanes: Lanes) -> None:
        self.registers: dict[str, Lanes] = {}  # each lane's origin, or zero
        self._first_lane, self._defined = lanes[0], np.zeros(len(lanes), np.int32)
        self._origins: list[Origin] = []
        self._starts = [1]  # of each origin's numbers

    def add(self, origin: Origin) -> Lanes:
        self._origins.append(origin)
        self._starts.append(self._starts[-1] + len(origin.lanes))
        return np.arange(*self._starts[-2:])

    def origins_of(self, register: str) -> Lanes:
        return self.registers.get(register, self._defined)

    def mark(self, register: str, lanes: Lanes, origins: Lanes) -> None:
        whole = self.origins_of(register).copy()
        whole[lanes - self._first_lane] = origins
        self._set(register, whole)

    def use(self, operands: Iterable[str | None], lanes: Mask | Lanes) -> None:
        for register in _registers(operands) if self.registers else ():
            if register in self.registers and (origins := self.registers[register][lanes]).any():
                raise self._fault(origins[origins > 0][0])

    def stored(self, registers: list[str], lanes: Lanes, is_result: bool) -> Lanes:
        """The origins of what a store writes, as `[value, lane]`."""
        if is_result:
            self.use(registers, lanes - self._first_lane)
        return np.array([self.origins_of(each)[lanes - self._first_lane] for each in registers])

    def follow(self, instruction: Instruction, mask: Mask, truth: Callable[[str], Lanes]) -> None:
        """Before an instruction runs, give its results the origins of its operands."""
        name, operands, results = (
            instruction.name,
            instruction.operands,
            int(instruction.has_result),
        )
        sources = operands[results:]
        self.use((each for each in sources if name in USERS or each.startswith("[")), mask)
        if name == "selp":
            chosen = np.where(truth(sources[2]), *map(self.origins_of, sources[:2]))
            origins = np.maximum(chosen, self.origins_of(sources[2]))
        else:
            origins = np.max([self._defined, *map(self.origins_of, _registers(sources))], axis=0)
        if str(instruction) in ("and.pred", "or.pred"):  # one defined operand may settle it
            for each in sources:
                origins *= (truth(each) == (name == "and")) | (self.origins_of(each) > 0)
        for target in _registers(operands[:results]):
            self._set(target, np.where(mask, origins, self.origins_of(target)))

    def _set(self, register: str, origins: Lanes) -> None:
        if origins.any():
            self.registers[register] = origins
        else:
            self.registers.pop(register, None)

    def _fault(self, number: int) -> Fault:
        which = bisect_right(self._starts, number) - 1
        origin, own = self._origins[which], number - self._starts[which]
        fault = Fault(origin.message(own), origin.lanes[own])
        fault.cause = origin.instruction
        return fault
