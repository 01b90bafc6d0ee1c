"""The instructions at which a warp's threads meet: shuffles, votes and the warp's barrier.

A thread waits until all that its mask names have left, or have come to an instruction of the same
kind. That need not be the same one: the compiler copies them into both sides of a branch.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from numbaconv.emulator.arithmetic import PREDICATE, TYPES, U32
from numbaconv.emulator.errors import Fault
from numbaconv.emulator.kernel import Instruction, Kernel
from numbaconv.emulator.operands import Action, Reader, listed, reader, writer
from numbaconv.emulator.races import WARP
from numbaconv.emulator.wave import Wave

Array = np.ndarray
LANES = np.arange(WARP)
UNDEFINED = 0xFFFFFFFF  # a NaN as a float, and -1 as an integer


def _shuffle(mode: str, members: Array, values: Array, distance: Array, limits: Array) -> tuple:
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
    found = np.where(members >> source & 1, np.take_along_axis(values, source, 1), UNDEFINED)
    return found.astype(U32), is_in_range


def _vote(mode: str, members: Array, opinions: Array) -> tuple:
    ballot = _bits(opinions != 0)[:, None] & members
    results = {"ballot": ballot, "any": ballot != 0, "all": ballot == members}
    return ((results | {"uni": results["all"] | ~results["any"]})[mode],)


def _match(mode: str, members: Array, values: Array) -> tuple:
    return (_alike(values) & members,)


# Each takes the lanes that meet and the operands, all as `[warp, lane]`.
MEETINGS: dict[str, Callable[..., tuple]] = {
    **{f"shfl.sync.{mode}.b32": _shuffle for mode in ("up", "down", "bfly", "idx")},
    **{f"vote.sync.{mode}": _vote for mode in ("ballot.b32", "any.pred", "all.pred", "uni.pred")},
    **{f"match.any.sync.{kind}": _match for kind in ("b32", "b64")},
    "bar.warp.sync": lambda mode, members: (),
}


class Meeting(NamedTuple):
    kind: str
    readers: list[Reader]  # the mask first
    writers: list[Callable[[Wave, Array], None]]

    @classmethod
    def of(cls, instruction: Instruction, kernel: Kernel) -> "Meeting":
        *others, mask = instruction.operands
        dtype = TYPES.get("pred" if instruction.name == "vote" else instruction.modifiers[-1], U32)
        readers = [reader(mask, U32), *(reader(source, dtype) for source in others[1:])]
        writers = [writer(target, kernel) for target in listed("".join(others[:1]))]
        return cls(str(instruction), readers, writers)


class Meetings:
    """Those at which some of a wave's lanes are waiting, by position."""

    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.waiting: dict[int, tuple[Meeting, Array]] = {}
        self.operands = np.zeros((4, len(wave.mask) // WARP, WARP), np.int64)

    def arrive(self, position: int, meeting: Meeting) -> None:
        wave = self.wave
        for brought, read in zip(self.operands, meeting.readers, strict=False):
            brought.ravel()[wave.mask] = wave.active(read(wave))
        self.waiting[position] = meeting, wave.mask | self.waiting.get(position, (None, False))[1]

    def hold(self) -> Iterator[tuple[int, Array]]:
        """Carry out those that are complete. Yields where they were, and for which lanes."""
        attendance = {each.kind: self._attendance(each.kind) for each, _ in self.waiting.values()}
        for position, (meeting, mask) in list(self.waiting.items()):
            members, missing = attendance[meeting.kind]
            done = mask & (missing == 0).ravel()
            if not done.any():
                continue
            self.wave.activate(done)
            mode, operands = meeting.kind.split(".")[2], self.operands[1 : len(meeting.readers)]
            results = MEETINGS[meeting.kind](mode, members, *operands)
            for write, result in zip(meeting.writers, results, strict=False):
                write(self.wave, result.ravel())
            if meeting.kind == "bar.warp.sync":
                self.wave.pass_warp_barrier()
            self.waiting[position] = meeting, mask & ~done
            if (mask == done).all():
                del self.waiting[position]
            yield position, done

    def deadlock(self, position: int) -> Fault:
        meeting, mask = self.waiting[position]
        lane = np.flatnonzero(mask)[0]
        absent = np.flatnonzero(self._attendance(meeting.kind)[1].ravel()[lane] >> LANES & 1)[0]
        message = "divergent warp: this thread skips an instruction whose mask names it"
        return Fault(message, self.wave.every_lane[lane // WARP * WARP + absent])

    def _attendance(self, kind: str) -> tuple[Array, Array]:
        """For each lane, those that it names and that have come, and those that it waits for."""
        here = np.any([mask for each, mask in self.waiting.values() if each.kind == kind], axis=0)
        come, alive = (_bits(each.reshape(-1, WARP))[:, None] for each in (here, self.wave.alive))
        named = self.operands[0].astype(U32)
        members = named & come & _alike(named)
        return members, named & alive & ~members


def _bits(flags: Array) -> Array:
    """The last axis, of 32 flags, as one word."""
    return np.ascontiguousarray(np.packbits(flags, axis=-1, bitorder="little")).view(U32)[..., 0]


def _alike(values: Array) -> Array:
    """For each lane, those of its warp that hold the same value."""
    return _bits(values[:, :, None] == values[:, None, :])


def active_mask(instruction: Instruction, kernel: Kernel) -> Action:
    write = writer(instruction.operands[0], kernel)
    return lambda wave: write(wave, _bits(wave.mask.reshape(-1, WARP)).repeat(WARP))


def vote_in_block(instruction: Instruction, kernel: Kernel) -> Action:
    """The part of `bar.red` that follows its barrier."""
    mode, (target, *_, opinion) = instruction.modifiers[1], instruction.operands
    read, write = reader(opinion, PREDICATE), writer(target, kernel)

    def run(wave: Wave) -> None:
        ayes, voters = (
            each.reshape(-1, wave.block_lanes).sum(axis=1, dtype=U32)
            for each in (wave.mask & read(wave), wave.mask)
        )
        result = {"popc": ayes, "or": ayes > 0, "and": ayes == voters}[mode]
        write(wave, result.repeat(wave.block_lanes))

    return run
