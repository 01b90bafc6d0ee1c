"""Read the text of a PTX kernel. The functions that it calls are inlined at each call."""

import re
from collections import ChainMap
from itertools import count
from typing import NamedTuple

import numpy as np

from numbaconv.emulator import flow
from numbaconv.emulator.errors import EmulatorError
from numbaconv.emulator.kernel import Instruction, Kernel, Location, Variable

_FUNCTION = re.compile(
    r"\.(entry|func)\s+(?:\(([^)]*)\)\s*)?([\w$]+)\s*\(([^)]*)\)([^{;]*)\{(.*?)^\}\s*(?=\.\w|\Z)",
    re.S | re.M,
)
_PARAMETER = re.compile(r"\.param\s[^,]*?\.[a-z](\d+)\s[^,]*?([\w$]+)(?:\[\d+\])?\s*(?:,|$)")
_VARIABLE = re.compile(
    r"\.(shared|local|const|global)\s+\.align\s+(\d+)\s+\.\w(\d+)\s+([\w$]+)"
    r"(?:\[(\d*)\])?(?:\s*=\s*([^;]*))?;"
)
_STATEMENT = re.compile(r"\.loc\s[^\n]*|[\w$]+:(?!:)|[.@a-z][^;]*;|[{}]")
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([^\s;]+)\s*(.*);", re.S)
_DECLARATION = re.compile(r"\.(reg|param)\s+(?:\.align\s+\d+\s+)?\.[a-z]+(\d*)\s*(.*);", re.S)
_CALL = re.compile(r"(?:\((.*?)\),\s*)?([\w$]+)\s*(?:,\s*\((.*)\))?", re.S)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_NAME = re.compile(r"[%\w$]+")
LARGEST_VARIABLE = 2**22


class Function(NamedTuple):
    parameters: list[str]  # the result first, if there is one
    statements: list[str]


def parse(text: str) -> Kernel:
    text = re.sub(r"(?m)(^|\s)//.*", "", text)
    functions, kernel = {}, None
    for kind, result, name, parameters, directives, body in _FUNCTION.findall(text):
        declared = _PARAMETER.findall(result) + _PARAMETER.findall(parameters)
        functions[name] = Function([name for _, name in declared], _STATEMENT.findall(body))
        if kind == "entry":
            bound = re.search(r"\.maxntid\s+(\d+)", directives)
            sized = [(name, int(bits)) for bits, name in declared]
            kernel = Kernel(name, sized, int(bound[1]) if bound else None, _variables(text))
    if kernel is None:
        raise EmulatorError("the PTX holds no complete kernel")
    files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', text))
    _Reader(kernel, functions, files).inline([kernel.name], {}, ())
    kernel.instructions.append(kernel.instructions[-1].replaced_by("ret"))
    flow.lay_out(kernel)
    return kernel


def _variables(text: str) -> list[Variable]:
    variables = []
    for match in _VARIABLE.finditer(text):
        space, alignment, bits, name, length, values = match.groups()
        size, numbers = int(bits) // 8, re.findall(r"-?\d+", values or "")
        contents = np.array([*map(int, numbers)]).astype(f"u{size}").tobytes()
        if space != "global" or length:  # Numba also declares pointers that it never uses
            # Arrays that are compiled into a kernel are constant, wherever they are kept.
            space = "constant" if space in ("const", "global") else space
            total = None if length == "" else size * int(length or 1)
            if max(total or 0, int(alignment)) > LARGEST_VARIABLE:
                raise EmulatorError(f"a {space} array has over {LARGEST_VARIABLE:,} bytes")
            variables.append(Variable(space, name, int(alignment), total, contents))
    return variables


class _Reader:
    """Gives each register, parameter and label a name that no other scope has."""

    def __init__(self, kernel: Kernel, functions: dict[str, Function], files: dict[str, str]):
        self.kernel, self.functions, self.files = kernel, functions, files
        self.numbers = count()

    def inline(self, calls: list[str], given: dict[str, str], caller: tuple[Location, ...]) -> None:
        """Append the last function of `calls`, whose parameters have the `given` names."""
        statements, labels = self.functions[calls[-1]].statements, self.kernel.labels
        end, source = f"end_{next(self.numbers)}", caller
        names = ChainMap(given | {each[:-1]: each + end for each in statements if each[-1] == ":"})
        call_chains: dict[tuple, tuple[Location, ...]] = {}
        for statement in statements:
            if statement in "{}":
                names = names.new_child() if statement == "{" else names.parents
            elif re.match(r"\.loc\s", statement):
                here, *inlined_at = re.findall(r"\s(\d+) (\d+) (\d+)", statement)
                callers = call_chains.get(inlined_at[0], caller) if inlined_at else caller
                call_chains[here] = (Location(self.files.get(here[0], "?"), int(here[1])), *callers)
                source = call_chains[here] if int(here[1]) else source
            elif statement.endswith(":"):
                labels[statement + end] = len(self.kernel.instructions)
            elif declared := _DECLARATION.match(statement):
                names.update(self._declare(int(declared[2] or 0), declared[3]))
            elif not statement.startswith("."):
                self._append(_renamed(statement, names), source, calls, end)
        labels[end] = len(self.kernel.instructions)

    def _declare(self, bits: int, listed: str) -> dict[str, str]:
        """`%r<3>` declares `%r0`, `%r1` and `%r2`."""
        names = {}
        for stem, how_many in re.findall(r"([%\w$]+)(?:<(\d{1,6})>|\[\d+\])?", listed):
            for suffix in range(int(how_many)) if how_many else [""]:
                names[f"{stem}{suffix}"] = unique = f"%r{next(self.numbers)}"
                self.kernel.register_bits[unique] = bits
        return names

    def _append(self, parts: tuple, source: tuple, calls: list[str], end: str) -> None:
        negation, guard, opcode, operands = parts
        name, *modifiers = opcode.split(".")
        fields = _OPERAND.findall(operands), guard, bool(negation), source
        instruction, add = Instruction(name, modifiers, *fields), self.kernel.instructions.append
        if name == "call" and (call := _CALL.fullmatch(operands.strip())):
            function, given = call[2], _NAME.findall(f"{call[1] or ''} {call[3] or ''}")
            if function in self.functions and function not in calls and not guard:
                # From the end, since Numba expects a result even of a C function that has none.
                names = dict(zip(self.functions[function].parameters[::-1], given[::-1]))  # noqa: B905
                self.inline([*calls, function], names, source)
            else:
                add(instruction._replace(operands=[function, *(f"{each}_0" for each in given)]))
        elif name == "ret" and len(calls) > 1:
            add(instruction._replace(name="bra", operands=[end]))
        elif "param" in modifiers and "[%" in operands:
            self.kernel.instructions += _as_moves(instruction)
        else:
            if modifiers[:1] == ["red"]:  # a barrier, and then a vote
                add(instruction.replaced_by("bar.sync", "0"))
            add(instruction)


def _renamed(statement: str, names: ChainMap) -> tuple:
    def rename(text: str) -> str:
        return _NAME.sub(lambda name: names.get(name[0], name[0]), text)

    match = _INSTRUCTION.fullmatch(statement)
    if match is None:
        raise EmulatorError(f"the PTX has a damaged instruction: {statement}")
    negation, guard, opcode, operands = match.groups()
    return negation, guard and rename(guard), opcode, rename(operands)


def _as_moves(instruction: Instruction) -> list[Instruction]:
    """A function's parameters are kept as registers, one for each offset."""
    kind, order = instruction.modifiers[-1], 1 if instruction.name == "st" else -1
    address, values = instruction.operands[::order]
    name, _, offset = address.strip("[]").partition("+")
    return [
        instruction.replaced_by(
            f"mov.{kind}",
            *[f"{name}_{int(offset or 0) + number * int(kind[1:]) // 8}", value][::order],
        )
        for number, value in enumerate(re.findall(r"[^{},\s]+", values))
    ]
