"""What a launch does, by line of Python."""

from collections import defaultdict
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from numbaconv.emulator.kernel import Instruction, Location
from numbaconv.emulator.lanes import WARP, Lanes, Mask
from numbaconv.emulator.memory import LaneAccess, Region
from numbaconv.emulator.wave import Observer

BANKS, SECTOR = 32, 32

# The floating-point operations of each thread. Comparisons and changes of sign are not counted.
FLOPS = {"fma": 2} | dict.fromkeys(
    ("add", "sub", "mul", "div", "rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh"), 1
)
MATRIX_FLOPS = {"m16n8k16": 2 * 16 * 8 * 16 // WARP, "m16n8k8": 2 * 16 * 8 * 8 // WARP}
MOVES = "ld", "st", "mov", "selp"


@dataclass
class Tally:
    """A request, a branch or an instruction is one warp's; the rest count single threads."""

    global_reads: int = 0
    global_writes: int = 0
    sectors: int = 0  # of 32 bytes of global memory, for each request that touches them
    used_bytes: int = 0  # of those sectors
    shared_requests: int = 0
    bank_conflicts: int = 0  # extra passes of shared memory
    atomics: int = 0
    contended_atomics: int = 0  # that wait for another of their warp, at the same address
    constant_reads: int = 0
    local_accesses: int = 0
    branches: int = 0
    divergent_branches: int = 0
    instructions: int = 0
    active_lanes: int = 0  # summed over the instructions
    flops: int = 0
    float64_operations: int = 0

    @property
    def moved_bytes(self) -> int:
        return self.sectors * SECTOR

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*map(sum, zip(astuple(self), astuple(other), strict=True)))


class Cost(NamedTuple):
    """What is known of an instruction before it runs."""

    tally: Tally
    flops: int
    is_float64: bool


class Counts(Observer):
    def __init__(self) -> None:
        self.lines: dict[Location, Tally] = defaultdict(Tally)
        self._costs: dict[int, Cost] = {}
        self._mask = np.zeros(0, bool)

    @property
    def total(self) -> Tally:
        return sum(self.lines.values(), Tally())

    def executed(self, instruction: Instruction, mask: Mask) -> None:
        if mask is not self._mask:
            self._mask, self._lanes = mask, int(np.count_nonzero(mask))
            self._warps = int(np.count_nonzero(_in_each_warp(mask)))
        if id(instruction) not in self._costs:
            self._costs[id(instruction)] = self._cost(instruction)
        self._tally, flops, is_float64 = self._costs[id(instruction)]
        self._tally.instructions += self._warps
        self._tally.active_lanes += self._lanes
        self._tally.flops += flops * self._lanes
        self._tally.float64_operations += is_float64 * self._lanes

    def branched(self, taken: Mask | None, passed: Mask | None) -> None:
        self._tally.branches += self._warps
        if taken is not None and passed is not None:
            is_divided = _in_each_warp(taken) & _in_each_warp(passed)
            self._tally.divergent_branches += int(np.count_nonzero(is_divided))

    def accessed(self, region: Region, access: LaneAccess, kind: str) -> None:
        tally, threads = self._tally, len(access.lanes)
        if kind == "atomic":
            tally.atomics += threads
            tally.contended_atomics += threads - traffic(access)[0] // access.size
        if region.space == "global":
            used, sectors = traffic(access)
            tally.used_bytes += used
            tally.sectors += sectors
            tally.global_reads += threads * (kind == "read")
            tally.global_writes += threads * (kind == "write")
        elif region.space == "shared":
            tally.shared_requests += len(np.unique(access.lanes // WARP))
            tally.bank_conflicts += bank_conflicts(access)
        elif region.space == "constant":
            tally.constant_reads += threads
        else:
            tally.local_accesses += threads

    def _cost(self, instruction: Instruction) -> Cost:
        name, modifiers = instruction.name, instruction.modifiers
        operation = "add" if name in ("atom", "red") and "add" in modifiers else name
        is_float = any(each.removeprefix("b").startswith("f") for each in modifiers[-1:])
        flops = MATRIX_FLOPS[modifiers[2]] if name == "mma" else FLOPS.get(operation, 0) * is_float
        line = [Location("?", 0), *instruction.lines][-1]
        return Cost(self.lines[line], flops, "f64" in modifiers and name not in MOVES)


def _in_each_warp(mask: Mask) -> Lanes:
    return mask.reshape(-1, WARP).sum(axis=1) > 0


def bank_conflicts(access: LaneAccess) -> int:
    """How many extra passes an access to shared memory takes.

    A pass serves one 4-byte word from each bank. Wide accesses go by half or quarter warps.
    """
    addresses, lanes, size = access.addresses, access.lanes, access.size
    words_each = max(size // 4, 1)
    words = (addresses // 4 + np.arange(words_each)[:, None]) % 2**32
    requests = np.unique((lanes - lanes[0] // WARP * WARP) // (BANKS // words_each) << 32 | words)
    groups, words = np.divmod(requests, 2**32)
    loads = np.bincount(groups * BANKS + words % BANKS, minlength=(groups[-1] + 1) * BANKS)
    return int(np.maximum(loads.reshape(-1, BANKS).max(axis=1) - 1, 0).sum())


def traffic(access: LaneAccess) -> tuple[int, int]:
    """The bytes of global memory that each warp uses, and the sectors that hold them."""
    lanes, size = access.lanes, access.size
    warps = lanes // WARP - lanes[0] // WARP
    places = np.unique(warps << 44 | access.addresses - access.start // SECTOR * SECTOR)
    return len(places) * size, 1 + int(np.count_nonzero(np.diff(places // SECTOR)))
