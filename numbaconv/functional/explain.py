"""Say what a call would do, without running it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numbaconv.core.task import Pass


@dataclass(frozen=True)
class Explanation:
    """The dispatcher's decision. Where passes differ, `algorithm` joins their names with `+`."""

    problem: str
    device: str
    algorithm: str
    workspace_bytes: int
    passed_over: dict[str, str]

    def __str__(self) -> str:
        lines = [
            f"{self.problem} on {self.device}",
            f"  algorithm: {self.algorithm}",
            f"  workspace: {self.workspace_bytes:,} bytes",
            *(f"  not {name}: {reason}" for name, reason in self.passed_over.items()),
        ]
        return "\n".join(lines)


def explain(function: Callable[..., object], *args: Any, **kwargs: Any) -> Explanation:
    """Say how `function(*args, **kwargs)` would run. Nothing is compiled or computed."""
    prepare = getattr(function, "prepare", None)
    if prepare is None:
        raise TypeError(f"function must be a kernel such as numbaconv.conv2d, got {function!r}")
    steps = prepare(*args, **kwargs).steps
    main = [step for step in steps if step.task.pass_ is not Pass.CHANNEL_SUM] or steps
    chosen = dict.fromkeys(step.choice.algorithm for step in main)
    return Explanation(
        problem=f"{function.__name__} {main[0].task.problem}",
        device=main[0].device.name,
        algorithm="+".join(chosen),
        workspace_bytes=max(step.workspace_bytes for step in steps),
        passed_over={
            name: reason
            for step in main
            for name, reason in step.choice.passed_over.items()
            if name not in chosen
        },
    )
