"""Read the text of a PTX kernel."""

import linecache
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import NamedTuple

from numbaconv.emulator.errors import EmulatorError

Location = tuple[str, int]  # a Python file and a line of it

_ENTRY = re.compile(r"\.entry\s+([\w$]+)\s*\(([^)]*)\)([^{]*)\{(.*?)^\}\s*(?=\.\w|\Z)", re.S | re.M)
_VARIABLE = re.compile(r"\.(shared|local)\s+\.align\s+(\d+)\s+\.\w(\d+)\s+([\w$]+)(?:\[(\d+)\])?;")
_STATEMENT = re.compile(r"\.loc\s[^\n]*|[\w$]+:(?!:)|[.@a-z][^;]*;")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*);", re.S)
_REGISTER = re.compile(r"%\w+")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")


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

    @property
    def traceback(self) -> str:
        """The Python lines behind it, innermost last, less those of Numba itself."""
        return "".join(
            f'\n  File "{path}", line {line}\n    {linecache.getline(path, line).strip()}'
            for path, line in reversed(self.source)
            if not {"numba", "numba_cuda"} & set(PurePath(path).parts)
        )


class Variable(NamedTuple):
    space: str
    name: str
    alignment: int
    size: int


@dataclass
class Kernel:
    name: str
    parameters: list[tuple[str, int]]  # each one's name and bits
    most_threads: int | None
    variables: list[Variable]
    instructions: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    register_bits: dict[str, int] = field(default_factory=dict)  # by name, less its number

    @cached_property
    def temporaries(self) -> set[str]:
        """Registers that are set before every use, with no label or branch in between."""
        starts = set(self.labels.values())
        written: set[str] = set()
        fresh: set[str] = set()
        lasting: set[str] = set()
        for position, (name, _, operands, guard, *_) in enumerate(self.instructions):
            if position in starts:
                fresh.clear()
            # A guarded write may keep the old value, and so counts as a use of it.
            targets = operands[: name not in ("st", "cp") and guard is None]
            sources = " ".join([*operands[len(targets) :], guard or ""])
            lasting.update(set(_REGISTER.findall(sources)) - fresh)
            fresh.update(_REGISTER.findall(" ".join(targets)))
            written |= fresh
            if name in ("bra", "bar", "barrier"):
                fresh.clear()
        return written - lasting


def parse(text: str) -> Kernel:
    text = re.sub(r"(?m)(^|\s)//.*", "", text)
    entry = _ENTRY.search(text)
    if entry is None:
        raise EmulatorError("the PTX holds no complete kernel")
    name, parameters, directives, body = entry.groups()
    bound = re.search(r"\.maxntid\s+(\d+)", directives)
    kernel = Kernel(
        name,
        [
            (name, int(bits))
            for bits, name in re.findall(r"\.param\s+\.\w(\d+)[^,]*?([\w$]+)\s*(?:,|$)", parameters)
        ],
        int(bound[1]) if bound else None,
        [
            Variable(space, name, int(alignment), int(bits) // 8 * int(count or 1))
            for space, alignment, bits, name, count in _VARIABLE.findall(text)
        ],
    )
    _read_body(kernel, body, dict(re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text)))
    return kernel


def _read_body(kernel: Kernel, body: str, files: dict[str, str]) -> None:
    source: tuple[Location, ...] = ()
    call_chains: dict[tuple, tuple[Location, ...]] = {}
    for statement in _STATEMENT.findall(body):
        if re.match(r"\.loc\s", statement):
            here, *inlined_at = re.findall(r"\s(\d+) (\d+) (\d+)", statement)
            callers = call_chains.get(inlined_at[0], ()) if inlined_at else ()
            call_chains[here] = ((files.get(here[0], "?"), int(here[1])), *callers)
            source = call_chains[here] if int(here[1]) else source
        elif statement.endswith(":"):
            kernel.labels[statement[:-1]] = len(kernel.instructions)
        elif declared := re.match(r"\.reg\s+\.\w(\d+)\s+([%\w$]+)", statement):
            kernel.register_bits[declared[2].rstrip("0123456789")] = int(declared[1])
        elif not statement.startswith(".") and (match := _INSTRUCTION.fullmatch(statement)):
            negation, guard, opcode, operands = match.groups()
            name, *modifiers = opcode.split(".")
            fields = _OPERAND.findall(operands), guard, bool(negation), source
            kernel.instructions.append(Instruction(name, modifiers, *fields))
