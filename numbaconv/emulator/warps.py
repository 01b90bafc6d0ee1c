"""A warp's collective instructions: shuffles, votes and the warp's barrier.

A thread waits until all that its mask names have left, or have come to an instruction of the same
kind. That need not be the same one: the compiler copies them into both sides of a branch.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from numbaconv.emulator.arithmetic import PREDICATE, TYPES, U32
from numbaconv.emulator.errors import Fault
from numbaconv.emulator.kernel import Instruction, Kernel
from numbaconv.emulator.lanes import WARP, Lanes, Mask
from numbaconv.emulator.operands import Action, Reader, listed, reader, writer
from numbaconv.emulator.undefined import Origin
from numbaconv.emulator.wave import Wave

LANES = np.arange(WARP)
UNDEFINED = 0xFFFFFFFF  # a NaN as a float, and -1 as an integer
ABSENT = "shuffle from lane {} of the warp, which has left or is not in the mask"


def _shuffle(mode: str, members: Lanes, values: Lanes, distance: Lanes, limits: Lanes) -> tuple:
    """As the PTX manual defines it. A lane whose source is out of range keeps its own value."""
    distance, segment = distance & 31, limits >> 8 & 31
    first = LANES & segment
    last = first | limits & 31 & ~segment
    source = {
        "up": LANES - distance,
        "down": LANES + distance,
        "bfly": LANES ^ distance,
        "idx": first | distance & ~segment,
    }[mode]
    is_in_range = source >= last if mode == "up" else source <= last
    source = np.where(is_in_range, source, LANES)
    is_there = members >> source & 1
    found = np.where(is_there, np.take_along_axis(values, source, 1), UNDEFINED)
    return found.astype(U32), is_in_range, source, is_there


def _vote(mode: str, members: Lanes, predicates: Lanes) -> tuple:
    ballot = _bits(predicates != 0)[:, None] & members
    results = {"ballot": ballot, "any": ballot != 0, "all": ballot == members}
    return ((results | {"uni": results["all"] | ~results["any"]})[mode],)


def _match(mode: str, members: Lanes, values: Lanes) -> tuple:
    alike = _alike(values) & members
    return (alike,) if mode == "any" else (members * (alike == members), alike == members)


# Each takes the member lanes and the operands, all as `[warp, lane]`.
COLLECTIVES: dict[str, Callable[..., tuple]] = {
    **{f"shfl.sync.{mode}.b32": _shuffle for mode in ("up", "down", "bfly", "idx")},
    **{f"vote.sync.{mode}": _vote for mode in ("ballot.b32", "any.pred", "all.pred", "uni.pred")},
    **{f"match.{mode}.sync.b{bits}": _match for mode in ("any", "all") for bits in (32, 64)},
    "bar.warp.sync": lambda mode, members: (),
}


class Collective(NamedTuple):
    kind: str
    readers: list[Reader]  # the mask first
    writers: list[Callable[[Wave, Lanes], None]]
    instruction: Instruction

    @classmethod
    def of(cls, instruction: Instruction, kernel: Kernel) -> "Collective":
        *others, mask = instruction.operands
        dtype = TYPES.get("pred" if instruction.name == "vote" else instruction.modifiers[-1], U32)
        readers = [reader(mask, U32), *(reader(source, dtype) for source in others[1:])]
        writers = [writer(target, kernel) for target in listed("".join(others[:1]))]
        return cls(str(instruction), readers, writers, instruction)


class PendingCollectives:
    """The collectives at which some of a wave's lanes are waiting, by position."""

    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.waiting: dict[int, tuple[Collective, Mask]] = {}
        self.operands = np.zeros((4, len(wave.mask) // WARP, WARP), np.int64)
        self.origins = np.zeros(len(wave.mask), np.int32)  # of the values that are being shuffled

    def arrive(self, position: int, collective: Collective) -> None:
        wave = self.wave
        for brought, read in zip(self.operands, collective.readers, strict=False):
            brought.ravel()[wave.mask] = wave.active(read(wave))
        sources = collective.instruction.operands[collective.instruction.has_result :]
        if collective.kind.startswith("shfl"):
            self.origins[wave.mask] = wave.undefined.origins_of(sources.pop(0))[wave.mask]
        wave.undefined.use(sources, wave.mask)
        _, earlier = self.waiting.get(position, (None, False))
        self.waiting[position] = collective, wave.mask | earlier

    def complete(self) -> Iterator[tuple[int, Mask]]:
        """Run those at which all have arrived. Yield each one's position and its lanes."""
        arrivals = {each.kind: self._arrivals(each.kind) for each, _ in self.waiting.values()}
        for position, (collective, mask) in list(self.waiting.items()):
            members, missing = arrivals[collective.kind]
            done = mask & (missing == 0).ravel()
            if not done.any():
                continue
            self.wave.activate(done)
            operands = self.operands[1 : len(collective.readers)]
            mode = collective.kind.replace(".sync", "").split(".")[1]
            results = COLLECTIVES[collective.kind](mode, members, *operands)
            for write, result in zip(collective.writers, results, strict=False):
                write(self.wave, result.ravel())
            if collective.kind.startswith("shfl"):
                self._shuffle_origins(collective.instruction, *results[2:])
            if collective.kind == "bar.warp.sync":
                self.wave.pass_warp_barrier()
            self.waiting[position] = collective, mask & ~done
            if (mask == done).all():
                del self.waiting[position]
            yield position, done

    def _shuffle_origins(self, instruction: Instruction, source: Lanes, is_there: Lanes) -> None:
        """A value from a lane that takes no part is undefined."""
        wave, is_absent = self.wave, (is_there == 0).ravel() & self.wave.mask
        if not (wave.undefined.registers or self.origins.any() or is_absent.any()):
            return
        origins = np.take_along_axis(self.origins.reshape(-1, WARP), source, 1).ravel()
        if is_absent.any():
            lanes = wave.every_lane[is_absent]
            origin = Origin(instruction, lanes, ABSENT.format, source.ravel()[is_absent])
            origins[is_absent] = wave.undefined.add(origin)
            wave.note("shuffle", instruction, f"{origin.message(0)}, unused", lanes[0])
        wave.undefined.mark(listed(instruction.operands[0])[0], wave.lanes, origins[wave.mask])

    def deadlock(self, position: int) -> Fault:
        collective, mask = self.waiting[position]
        lane = np.flatnonzero(mask)[0]
        absent = np.flatnonzero(self._arrivals(collective.kind)[1].ravel()[lane] >> LANES & 1)[0]
        message = "divergent warp: this thread skips an instruction whose mask names it"
        return Fault(message, self.wave.every_lane[lane // WARP * WARP + absent])

    def _arrivals(self, kind: str) -> tuple[Lanes, Lanes]:
        """For each lane, those that it names and that have come, and those that it waits for."""
        here = np.any([mask for each, mask in self.waiting.values() if each.kind == kind], axis=0)
        come, alive = (_bits(each.reshape(-1, WARP))[:, None] for each in (here, self.wave.alive))
        named = self.operands[0].astype(U32)
        members = named & come & _alike(named)
        return members, named & alive & ~members


def _bits(flags: Lanes) -> Lanes:
    """The last axis, of 32 flags, as one word."""
    return np.ascontiguousarray(np.packbits(flags, axis=-1, bitorder="little")).view(U32)[..., 0]


def _alike(values: Lanes) -> Lanes:
    """For each lane, those of its warp that hold the same value."""
    return _bits(values[:, :, None] == values[:, None, :])


def active_mask(instruction: Instruction, kernel: Kernel) -> Action:
    write = writer(instruction.operands[0], kernel)
    return lambda wave: write(wave, _bits(wave.mask.reshape(-1, WARP)).repeat(WARP))


def vote_in_block(instruction: Instruction, kernel: Kernel) -> Action:
    """The part of `bar.red` that follows its barrier."""
    mode, (target, *_, predicate) = instruction.modifiers[1], instruction.operands
    read, write = reader(predicate, PREDICATE), writer(target, kernel)

    def run(wave: Wave) -> None:
        votes, voters = (
            each.reshape(-1, wave.block_lanes).sum(axis=1, dtype=U32)
            for each in (wave.mask & read(wave), wave.mask)
        )
        result = {"popc": votes, "or": votes > 0, "and": votes == voters}[mode]
        write(wave, result.repeat(wave.block_lanes))

    return run
