"""Check the options of a call and bring each into one hashable form, with an entry per axis."""

import pickle
import sys
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, wraps
from typing import Any, TypeVar

import numpy as np

from numbaconv.core.window import PADDING_MODES

Ints = int | Sequence[int]
OutputSize = int | Sequence[int | None]
Padding = str | int | Sequence[int | Sequence[int]]
Seed = int | np.random.Generator | None
Modes = str | Sequence[str]
ParsedPadding = str | tuple[tuple[int, int], ...]
Parsed = TypeVar("Parsed")

PADDING_NAMES = ("valid", "same", "causal")
PRECISIONS = ("full", "tf32")
LARGEST = 2**30  # so that a stride or a padding times a step in memory fits 64 bits
MOST_PARSED = 512


def memoized(parse: Callable[..., Parsed]) -> Callable[..., Parsed]:
    """Cache `parse` by the pickle of its arguments, which can hold lists and tells 1 from 1.0."""
    slot_for: Callable[[bytes], list[Parsed]] = lru_cache(MOST_PARSED)(lambda key: [])

    @wraps(parse)
    def parse_once(*arguments: Any) -> Parsed:
        try:
            slot = slot_for(pickle.dumps(arguments))
        except (TypeError, AttributeError, pickle.PicklingError):
            return parse(*arguments)
        if not slot:
            slot.append(parse(*arguments))
        return slot[0]

    return parse_once


def integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} takes integers, got {value!r}")
    if not minimum <= value <= LARGEST:
        raise ValueError(f"{name} must be between {minimum} and {LARGEST}, got {value}")
    return int(value)


def real(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{name} takes a number, got {value!r}")
    return float(value)


def number(name: str, value: Any, most: float = sys.float_info.max) -> float:
    if not 0 <= real(name, value) <= most:
        bounds = f"between 0 and {most}" if most < LARGEST else "finite and not negative"
        raise ValueError(f"{name} must be {bounds}, got {value}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def subset(name: str, values: Any, choices: tuple[str, ...]) -> list[str]:
    entries = values if isinstance(values, Collection) and not isinstance(values, str) else [values]
    if len(entries) == 0:
        raise ValueError(f"{name} is empty; name any of {', '.join(map(repr, choices))}")
    return [choice(name, entry, choices) for entry in entries]


def per_axis(name: str, value: Any, rank: int, hint: str = "") -> Sequence[Any]:
    """Repeat a single value, or check that there is one for each axis."""
    if not _is_sequence(value):
        return (value,) * rank
    if len(value) not in (1, rank):
        raise ValueError(
            f"{name} takes one value, or one for each of the {rank} spatial axes, "
            f"got {value!r}{hint}"
        )
    return tuple(value) * (rank // len(value))


def integers(name: str, value: Ints, rank: int, minimum: int = 1) -> tuple[int, ...]:
    return tuple(integer(name, entry, minimum) for entry in per_axis(name, value, rank))


def pool_strides(stride: Any, sizes: tuple[int, ...]) -> tuple[int, ...]:
    """`None` or, as in PyTorch, an empty sequence means the size of the window."""
    if stride is None or (_is_sequence(stride) and len(stride) == 0):
        return sizes
    return integers("stride", stride, len(sizes))


def padding(value: Padding, rank: int) -> ParsedPadding:
    if isinstance(value, str):
        return choice("padding", value, PADDING_NAMES)
    hint = "; write uneven padding as [(before, after), ...]"
    return tuple(_pair(entry) for entry in per_axis("padding", value, rank, hint))


def modes(value: Modes, rank: int) -> tuple[str, ...]:
    entries = per_axis("padding_mode", value, rank)
    return tuple(choice("padding_mode", entry, PADDING_MODES) for entry in entries)


def _pair(entry: Any) -> tuple[int, int]:
    sides = entry if _is_sequence(entry) else (entry, entry)
    if len(sides) != 2:
        raise ValueError(f"padding for an axis is an int or a (before, after) pair, got {entry!r}")
    return integer("padding", sides[0], 0), integer("padding", sides[1], 0)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list | range) or (
        isinstance(value, np.ndarray) and value.ndim > 0
    )
