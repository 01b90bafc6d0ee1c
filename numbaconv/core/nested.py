"""Find or replace the values of one kind, such as arrays, in nested tuples and lists."""

from collections.abc import Callable, Iterator
from operator import is_
from types import UnionType
from typing import Any


def members_of(kind: type | UnionType, value: Any) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, tuple | list):
        for member in value:
            yield from members_of(kind, member)


def map_nested(kind: type | UnionType, function: Callable[[Any], Any], value: Any) -> Any:
    """The same structure, with `function` of each value of that kind."""
    if isinstance(value, kind):
        return function(value)
    if not isinstance(value, tuple | list):
        return value
    members = [map_nested(kind, function, member) for member in value]
    if all(map(is_, members, value)):  # a user's subclass may have any constructor
        return value
    rebuild = getattr(value, "_make", type(value))  # a named tuple has `_make`
    return rebuild(members)
