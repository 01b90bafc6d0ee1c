"""A kernel, as read from its PTX."""

import linecache
import re
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import PurePath
from typing import NamedTuple

WITHOUT_RESULT = "st", "cp", "red", "call", "check"


class Location(NamedTuple):
    path: str
    number: int

    @property
    def text(self) -> str:
        return linecache.getline(self.path, self.number).strip()


class Instruction(NamedTuple):
    """For example `@!%p1 add.s32 %r1, %r2, 4;` has the name `add` and the modifier `s32`."""

    name: str
    modifiers: list[str]
    operands: list[str]
    guard: str | None
    guard_is_negated: bool
    source: tuple[Location, ...]  # the innermost device function first

    def __str__(self) -> str:
        return ".".join([self.name, *self.modifiers])

    def replaced_by(self, opcode: str, *operands: str) -> "Instruction":
        """Another instruction, for the same line of Python."""
        name, *modifiers = opcode.split(".")
        return Instruction(name, modifiers, list(operands), None, False, self.source)

    @property
    def has_result(self) -> bool:
        return self.name not in WITHOUT_RESULT and "warp" not in self.modifiers

    @property
    def lines(self) -> list[Location]:
        """The Python lines behind it, innermost last, less those of Numba itself."""
        return [line for line in reversed(self.source) if not _is_numbas(line.path)]

    @property
    def traceback(self) -> str:
        return "".join(
            f'\n  File "{line.path}", line {line.number}\n    {line.text}' for line in self.lines
        )


@cache
def _is_numbas(path: str) -> bool:
    """Its tests and examples are not."""
    folders = set(PurePath(path).parts)
    return bool(folders & {"numba", "numba_cuda"}) and "tests" not in folders


class Variable(NamedTuple):
    space: str  # shared, local or constant
    name: str
    alignment: int
    size: int | None  # the launch decides that of dynamic shared memory
    contents: bytes  # of a constant, less any zeros at the end


@dataclass
class Kernel:
    name: str
    parameters: list[tuple[str, int]]  # each one's name and bits
    most_threads: int | None
    variables: list[Variable]
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    register_bits: dict[str, int] = field(default_factory=dict)

    @property
    def shared_bytes(self) -> int:
        return sum(each.size or 0 for each in self.variables if each.space == "shared")

    @cached_property
    def temporaries(self) -> set[str]:
        """Registers that are set before every use, with no label, branch or wait in between."""
        starts = set(self.labels.values())
        written: set[str] = set()
        fresh: set[str] = set()
        lasting: set[str] = set()
        for position, instruction in enumerate(self.instructions):
            (name, _, operands, guard, *_), has_result = instruction, instruction.has_result
            if position in starts:
                fresh.clear()
            if has_result and guard is not None:  # the lanes that skip it keep the old value
                lasting.update(re.findall(r"%\w+", " ".join(operands[:1])))
            targets = operands[: has_result and guard is None]
            sources = " ".join([*operands[len(targets) :], guard or ""])
            lasting.update(set(re.findall(r"%\w+", sources)) - fresh)
            fresh.update(re.findall(r"%\w+", " ".join(targets)))
            written |= fresh
            if name in ("bra", "bar", "barrier", "shfl", "vote", "match"):
                fresh.clear()
        return written - lasting
