"""What can go wrong in a kernel."""


class EmulatorError(RuntimeError):
    """A kernel did something undefined or impossible. The message says what and where."""


class Fault(Exception):
    """The same, before it is known in which instruction. `lane` is the thread at fault."""

    def __init__(
        self, message: str, lane: int | None = None, other_lane: int | None = None
    ) -> None:
        super().__init__(message)
        self.lane, self.other_lane = lane, other_lane


# What Python raises while it reads or runs PTX that is damaged.
BAD_PTX_ERRORS = ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError
