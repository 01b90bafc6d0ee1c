"""Steer a wave's threads through branches and barriers."""

from math import prod

import numpy as np

from numbaconv.emulator.arithmetic import PREDICATE
from numbaconv.emulator.decode import decode
from numbaconv.emulator.errors import BAD_PTX_ERRORS, EmulatorError, Fault
from numbaconv.emulator.flow import EXITS
from numbaconv.emulator.kernel import Instruction, Kernel
from numbaconv.emulator.lanes import Mask
from numbaconv.emulator.operands import Action, reader
from numbaconv.emulator.warps import COLLECTIVES, Collective, PendingCollectives
from numbaconv.emulator.wave import Wave

Paths = dict[int, Mask]  # the lanes that are at each position in the kernel

# A wave that executes more instructions than this is taken never to end.
MOST_INSTRUCTIONS = 20_000_000

BARRIERS = "bar.sync", "barrier.sync", "barrier.sync.aligned"


class Scheduler:
    """The lanes that are furthest behind go first, so that paths join up again."""

    def __init__(self, kernel: Kernel, actions: dict[int, Action | None], wave: Wave) -> None:
        self.kernel, self.actions, self.wave = kernel, actions, wave
        self.ready: Paths = {0: wave.alive}
        self.at_barriers: Paths = {}
        self.collectives = PendingCollectives(wave)
        self.position = self.executed = 0

    def run(self) -> None:
        try:
            while self.ready or self.at_barriers or self.collectives.waiting:
                if not self.ready:
                    self._release_barriers()
                self._run_straight()
                self._jump()
                while self.collectives.waiting and (done := [*self.collectives.complete()]):
                    for position, mask in done:
                        self._go_to(position + 1, mask)
        except Fault as fault:
            raise self._error_for(fault) from None
        except BAD_PTX_ERRORS as error:
            instruction = self.kernel.instructions[self.position]
            message = f"the emulator cannot make sense of {instruction} ({error!r})"
            raise EmulatorError(message + instruction.traceback) from error

    def _error_for(self, fault: Fault) -> EmulatorError:
        wave, lines = self.wave, self.kernel.instructions[self.position].traceback
        threads = wave.name_of(wave.lanes[0] if fault.lane is None else fault.lane)
        if fault.lane is not None and fault.other_lane is not None:
            threads += f", against {wave.name_of(fault.other_lane)}"
            if fault.lane // wave.block_lanes != fault.other_lane // wave.block_lanes:
                threads += " (no barrier can order two blocks)"
        if fault.cause is not None:
            is_same = fault.cause.traceback == lines
            lines = (
                lines if is_same else f"{fault.cause.traceback}\n  and the value is used at{lines}"
            )
        notes = [] if fault.cause else [f"\nNote: {each}" for each in wave.notes.values()]
        bases = (EmulatorError, fault.also_is) if fault.also_is else ()
        kind = type(EmulatorError.__name__, bases, {}) if bases else EmulatorError
        return kind(f"{fault}\n  in {threads}{lines}{''.join(notes)}")

    def _run_straight(self) -> None:
        """Run one path up to its next jump, taking along the lanes that wait on the way."""
        wave, ready, actions = self.wave, self.ready, self.actions
        self.position = start = min(ready)
        undefined = wave.undefined.registers
        wave.activate(ready.pop(start))
        while action := actions.get(self.position) or self._decode():
            wave.observer.executed(self.kernel.instructions[self.position], wave.mask)
            if undefined:
                self._follow_undefined()
            action(wave)
            self.position += 1
            if self.position in ready:
                wave.activate(wave.mask | ready.pop(self.position))
        self.executed += self.position - start + 1
        if self.executed > MOST_INSTRUCTIONS:
            raise Fault(f"stopped after {MOST_INSTRUCTIONS:,} instructions: it may never end")

    def _follow_undefined(self) -> None:
        wave, instruction = self.wave, self.kernel.instructions[self.position]
        wave.undefined.use([instruction.guard], wave.mask)
        if (chosen := _split(wave, instruction)[0]) is not None:
            wave.undefined.follow(instruction, chosen, lambda name: reader(name, PREDICATE)(wave))

    def _decode(self) -> Action | None:
        """The action of the current instruction; `None` for a branch, a wait or an exit."""
        if self.position not in self.actions:
            instruction, action = self.kernel.instructions[self.position], None
            is_barrier = str(instruction) in BARRIERS and instruction.operands == ["0"]
            waits = is_barrier or str(instruction) in COLLECTIVES
            if instruction.name not in ("bra", *EXITS) and not waits:
                action = decode(instruction, self.kernel)
                action = _guarded(action, instruction) if instruction.guard else action
            self.actions[self.position] = action
        return self.actions[self.position]

    def _jump(self) -> None:
        instruction = self.kernel.instructions[self.position]
        taken, passed = _split(self.wave, instruction)
        if instruction.guard:
            self.wave.undefined.use([instruction.guard], self.wave.mask)
            self.wave.observer.executed(instruction, self.wave.mask)
            self.wave.observer.branched(taken, passed)
        if passed is not None:
            self._go_to(self.position + 1, passed)
        if taken is None:
            return
        if instruction.name == "bra":
            self._go_to(self.kernel.labels[instruction.operands[0]], taken)
        elif instruction.name in EXITS:
            self.wave.alive = self.wave.alive & ~taken
        elif str(instruction) in COLLECTIVES:
            self.wave.activate(taken)
            self.wave.observer.executed(instruction, taken)
            self.collectives.arrive(self.position, Collective.of(instruction, self.kernel))
        else:
            self.at_barriers[self.position] = taken | self.at_barriers.get(self.position, False)

    def _go_to(self, position: int, mask: Mask) -> None:
        instruction = self.kernel.instructions[position]
        if instruction.name in EXITS and not instruction.guard:
            # Lanes that leave at once need not have their registers kept meanwhile.
            self.wave.alive = self.wave.alive & ~mask
        else:
            self.ready[position] = mask | self.ready.get(position, False)

    def _release_barriers(self) -> None:
        if self.collectives.waiting:
            self.position = min(self.collectives.waiting)
            raise self.collectives.deadlock(self.position)
        while self.at_barriers:
            self.position = min(self.at_barriers)
            mask = self.at_barriers.pop(self.position)
            _check_arrival(self.wave, mask, self.kernel.instructions[self.position])
            self.ready[self.position + 1] = mask
        self.wave.pass_barrier()


def _guarded(action: Action, instruction: Instruction) -> Action:
    def run(wave: Wave) -> None:
        mask, (chosen, _) = wave.mask, _split(wave, instruction)
        if chosen is not None:
            wave.activate(chosen)
            action(wave)
            wave.activate(mask)

    return run


def _split(wave: Wave, instruction: Instruction) -> tuple[Mask | None, Mask | None]:
    """The active lanes whose guard holds, and the rest; `None` for no lanes."""
    if instruction.guard is None:
        return wave.mask, None
    holds = reader(instruction.guard, PREDICATE)(wave) != instruction.guard_is_negated
    if len(holds) > 1:
        chosen = wave.mask & holds
        count = np.count_nonzero(chosen)
        if 0 < count < len(wave.lanes):
            return chosen, wave.mask & ~holds
        holds = count > 0
    return (wave.mask, None) if holds else (None, wave.mask)


def _check_arrival(wave: Wave, mask: Mask, barrier: Instruction) -> None:
    """If any thread of a block is at this barrier, all must be that have not left the kernel."""
    is_thread = wave.every_lane % wave.block_lanes < prod(wave.block)
    is_expected = mask.reshape(-1, wave.block_lanes).any(axis=1).repeat(wave.block_lanes)
    if not (missing := is_thread & is_expected & ~mask).any():
        return
    if (elsewhere := missing & wave.alive).any():
        message = "divergent barrier: this thread waits at another than others of its block"
        raise Fault(message, wave.every_lane[elsewhere][0])
    wave.clock.miss_barrier(missing)
    text = "it ends without coming to this barrier, so the others do not wait for it"
    wave.note("barrier", barrier, text, wave.every_lane[missing][0])
