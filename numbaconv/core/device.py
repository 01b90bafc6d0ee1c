"""A place where kernels can run, and the algorithms that it offers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from numbaconv.core.task import Pass, Planner, Task


class Algorithm(NamedTuple):
    """One of a device's ordered list. `auto` takes the first that accepts and prefers a task."""

    name: str
    planners: dict[Pass, Planner]  # each takes the task and the device's `workers()`
    rejects: Callable[[Task], str | None] = lambda task: None  # why it cannot run
    prefers: Callable[[Task], bool] = lambda task: True  # whether it is fast there
    stand_in: Callable[[Task], str | None] = lambda task: None  # another that must run in its place

    def rejection(self, task: Task) -> str | None:
        if task.pass_ not in self.planners:
            return f"it has no kernel for the {task.pass_}"
        return self.rejects(task)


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
