"""A user's kernel, compiled twice: as a GPU gets it, to count, and with checks, to find faults."""

import re
from collections import defaultdict
from functools import cached_property
from weakref import WeakKeyDictionary

from numbaconv.core.window import ceil_div
from numbaconv.cuda.runtime import compiler, numba_internals
from numbaconv.cuda.runtime.aliases import KernelFunction
from numbaconv.cuda.runtime.emulated import CAPABILITY
from numbaconv.cuda.runtime.numba_internals.builds import build
from numbaconv.emulator import Program, allocations, checks
from numbaconv.emulator.kernel import Location
from numbaconv.emulator.lanes import WARP
from numbaconv.emulator.program import MOST_REGISTERS, MOST_THREADS

REGISTER_UNIT, SCHEDULERS = 8, 4  # a thread gets eights of registers; each scheduler has its share

# By how the names of the functions behind them start.
UNSUPPORTED = {"cudaCG": "a barrier across the grid", "NRT_": "arrays that a kernel allocates"}


class Builds:
    def __init__(self, kernel: KernelFunction, signature: tuple) -> None:
        self.name, texts = kernel.py_func.__name__, build(kernel, signature, CAPABILITY, False)
        most_registers = numba_internals.jit_option(kernel, "max_registers")
        for prefix, what in UNSUPPORTED.items():
            if re.search(rf"\.extern \.func[^;]*\s{prefix}", texts[0]):
                raise NotImplementedError(f"the emulator does not support {what}, in {self.name}")
        self.plain, self.checked = _linked(texts), None
        self.addresses = allocations.possible_addresses(self.plain.text)
        self.resources = compiler.resources(texts, CAPABILITY, most_registers)
        if numba_internals.is_users(kernel.py_func):
            self.checked = _linked(build(kernel, signature, CAPABILITY, True))

    @property
    def most_threads(self) -> int:
        """That a block has registers for."""
        of_warp = WARP * ceil_div(self.resources[0], REGISTER_UNIT) * REGISTER_UNIT
        warps = MOST_REGISTERS // SCHEDULERS // of_warp * SCHEDULERS
        return min(WARP * warps, self.plain.kernel.most_threads or MOST_THREADS)

    @cached_property
    def float64_causes(self) -> dict[Location, dict[str, str]]:
        """For each line that widens a float32: the literals or names that do it, with types."""
        causes: dict[Location, dict[str, str]] = defaultdict(dict)
        for instruction in self.checked.kernel.instructions if self.checked else ():
            if str(instruction) == "check.float64" and instruction.lines:
                details = checks.details_of(instruction)
                causes[instruction.lines[-1]][details["name"]] = details["type"]
        return dict(causes)


_known: WeakKeyDictionary[KernelFunction, dict[tuple, Builds]] = WeakKeyDictionary()


def builds_of(kernel: KernelFunction, signature: tuple) -> Builds:
    own = _known.setdefault(kernel, {})
    if signature not in own:
        own[signature] = Builds(kernel, signature)
    return own[signature]


def _linked(texts: tuple[str, ...]) -> Program:
    """Linked code is counted under the line of Python that calls it."""
    others = (re.sub(r"(?m)^\s*\.(loc|file)\s.*", "", text) for text in texts[1:])
    return Program("\n".join([texts[0], *others]))
