"""Make a repeated call cheap. Its checks and its plan depend only on its options and its layouts.

The first call runs as usual. On the CPU the second is recorded (`cpu/runtime/replay/`), and from
then on a call is one lookup and one entry into compiled code.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import wraps
from types import FunctionType
from typing import Any

import numpy as np

from numbaconv.core.arrays import Array, on_gpu
from numbaconv.core.nested import map_nested
from numbaconv.core.ranks import Arguments, Result
from numbaconv.cpu.runtime.replay import UNALIGNED, Unrecordable, record
from numbaconv.cpu.runtime.threads import thread_count

MOST_REMEMBERED = 512
LONGEST_SEQUENCE = 16  # a longer one holds data, not options
PLAIN = {int, bool, str, type(None), FunctionType}

Repeat = Callable[[Sequence[Array]], Any]  # takes a call's arrays, in order


class State(Enum):
    SEEN_ONCE = auto()
    UNREPEATABLE = auto()


Known = dict[Hashable, Repeat | State]
shared: Known = {}


def call(
    function: Callable[..., Any],
    args: tuple,
    kwargs: dict,
    make_repeat: Callable[[Callable[..., Any], tuple, dict, list[Array]], Repeat],
    own: Known | None = None,
) -> Any:
    """`function(*args, **kwargs)`. `make_repeat` may raise `Unrecordable`.

    A frozen layer has its `own` store, so that its recordings do not outlive it.
    """
    known = shared if own is None else own
    key: list[object] = [own is None and function, *kwargs]
    given: list[Array] = []
    if not (_describe(args, key, given) and _describe(kwargs.values(), key, given) and given):
        return function(*args, **kwargs)
    if type(given[0]) is np.ndarray:
        key.append(thread_count())
    repeat = known.get(whole_key := tuple(key))
    if repeat is None:
        result = function(*args, **kwargs)
        while len(known) >= MOST_REMEMBERED:
            with suppress(KeyError, RuntimeError):  # another thread may be doing the same
                del known[next(iter(known))]
        known[whole_key] = State.SEEN_ONCE
        return result
    if repeat is State.SEEN_ONCE:
        try:
            repeat = make_repeat(function, args, kwargs, given)
        except Unrecordable:
            repeat = State.UNREPEATABLE
        known[whole_key] = repeat
    if isinstance(repeat, State) or (result := repeat(given)) is UNALIGNED:
        return function(*args, **kwargs)
    return result


def recorded(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that does nothing but run kernels on its arguments."""
    return wraps(function)(lambda *args, **kwargs: call(function, args, kwargs, by_recording))


def by_recording(
    function: Callable[..., Any], args: tuple, kwargs: dict, given: list[Array]
) -> Repeat:
    if not all(type(each) is np.ndarray for each in given):
        raise Unrecordable("a GPU's arrays")

    def on_placeholders(placeholders: list[Array]) -> Any:
        in_turn = iter(placeholders)
        own, named = map_nested(np.ndarray, lambda _: next(in_turn), (args, [*kwargs.items()]))
        return function(*own, **dict(named))

    return record(on_placeholders, given)


def _describe(values: Any, key: list[object], given: list[Array]) -> bool:
    """Extend a key that only equivalent calls share, and the list of the call's arrays.

    False for any value that is not plain, such as a float or a subclass of array.
    """
    for value in values:
        kind = type(value)
        if kind is np.ndarray:
            key += value.shape, value.strides, value.dtype
            given.append(value)
        elif kind in PLAIN:
            key += kind, value  # the type tells 1 from True
        elif isinstance(value, tuple | list) and len(value) <= LONGEST_SEQUENCE:
            key += kind, len(value)
            if not _describe(value, key, given):
                return False
        elif on_gpu(value):
            key += value.shape, value.strides, value.dtype, value.device.id
            given.append(value)
        else:
            return False
    return True
