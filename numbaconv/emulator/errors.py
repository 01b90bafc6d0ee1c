"""What can go wrong in a kernel."""

from numbaconv.emulator.kernel import Instruction


class EmulatorError(RuntimeError):
    """A kernel did something undefined or impossible. The message says what and where."""


class Fault(Exception):
    """The same, before it is known in which instruction. `lane` is the thread at fault."""

    cause: Instruction | None = None  # where an undefined value came from, if that is the fault
    also_is: type[Exception] | None = None  # the exception that the kernel itself raised

    def __init__(
        self, message: str, lane: int | None = None, other_lane: int | None = None
    ) -> None:
        super().__init__(message)
        self.lane, self.other_lane = lane, other_lane


class Race(Fault):
    is_simultaneous = False  # whether both accesses are of one instruction


# What Python raises while it reads or runs PTX that is damaged.
BAD_PTX_ERRORS = ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError
