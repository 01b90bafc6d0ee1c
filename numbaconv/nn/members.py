"""Find the layers and parameters among a layer's attributes."""

from collections import deque
from collections.abc import Iterator
from types import MemberDescriptorType, ModuleType
from typing import TypeVar

Kind = TypeVar("Kind")


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def find(kind: type[Kind], value: object, name: str = "") -> Iterator[tuple[str, Kind]]:
    """The objects of one kind with their keys, also inside lists, tuples and dictionaries."""
    if isinstance(value, kind):
        yield name, value
    elif isinstance(value, dict | list | tuple):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from find(kind, member, join(name, str(key)))


def holds(kind: type, value: object, seen: set[int]) -> bool:
    """Whether an object of this kind lies anywhere inside `value`, apart from the `id`s seen."""
    pending = [value]
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, type | ModuleType):
            continue
        seen.add(id(value))
        if isinstance(value, kind):
            return True
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list | tuple | set | frozenset | deque):
            pending += value
        else:
            pending += getattr(value, "__dict__", {}).values()
    return False


def attributes(holder: object, base: type) -> dict[str, object]:
    """Those of the object itself, also in slots, and those that its classes add to `base`."""
    classes = [each for each in reversed(type(holder).__mro__) if each not in base.__mro__]
    return {
        name: getattr(holder, name, None) if isinstance(value, MemberDescriptorType) else value
        for owner in (*classes, holder)
        for name, value in vars(owner).items()
    }
