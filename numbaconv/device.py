"""The record of a place where kernels can run."""

from collections.abc import Callable
from dataclasses import dataclass, field

from numbaconv.algorithm import Algorithm


@dataclass(frozen=True, eq=False)
class Device:
    """A device. If it cannot be used, `reason` says why and `fix` what to do about it."""

    name: str
    description: str
    reason: str | None = None
    fix: str | None = None
    algorithms: tuple[Algorithm, ...] = field(default=(), repr=False)
    workers: Callable[[], int] = field(default=lambda: 1, repr=False)

    @property
    def available(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        if not self.available:
            return f"{self.name}: unavailable: {self.reason}; {self.fix}"
        names = ", ".join(algorithm.name for algorithm in self.algorithms)
        return f"{self.name}: {self.description}; algorithms: {names}"
