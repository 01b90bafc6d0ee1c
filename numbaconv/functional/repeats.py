"""Make a repeated call cheap. This is the only place where calls are remembered.

    the first call    runs as usual
    the second        makes a *repeat*: a function of just the arrays, such as a recorded program
    any later one     looks up its repeat, and runs that

The key is the whole call: the function, every argument, and the number of threads. An array counts
by its layout. So a function that comes here must take all that it depends on as an argument.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache, wraps
from types import FunctionType
from typing import Any

import numpy as np

from numbaconv.core.arrays import Array, on_gpu
from numbaconv.core.debugging import may_record
from numbaconv.core.nested import map_nested
from numbaconv.core.ranks import Arguments, Result
from numbaconv.cpu.runtime.replay import Unrecordable, record
from numbaconv.cpu.runtime.threads import thread_count

MOST_REMEMBERED = 1024
LONGEST_SEQUENCE = 16  # a longer one holds data, not options
PLAIN = {int, bool, str, type(None), FunctionType, np.int32, np.int64}
# Another library may add its type of array, with a function that describes one.
LAYOUTS: dict[type, Callable[[Any], Hashable]] = {}

Function = Callable[..., Any]
Repeat = Callable[[Sequence[Array]], Any]  # `NotImplemented` if it cannot take these arrays
MakeRepeat = Callable[[Function, tuple, dict, list[Array]], Repeat]  # from a call and its arrays


class History:
    """Of the calls that have one key."""

    has_run = False
    repeat: Repeat | None = None


Histories = Callable[..., History]  # by the parts of the key


def new_histories() -> Histories:
    return lru_cache(MOST_REMEMBERED)(lambda *key: History())


shared = new_histories()


def call(
    function: Function,
    args: tuple,
    kwargs: dict,
    make_repeat: MakeRepeat,
    own: Histories | None = None,
) -> Any:
    """`function(*args, **kwargs)`.

    A function with weights inside it has its `own` histories, so that they do not outlive it.
    """
    key: list[object] = [*kwargs]
    given: list[Array] = []
    if not (_describe((*args, *kwargs.values()), key, given) and given):
        return function(*args, **kwargs)
    threads = None if on_gpu(given[0]) else thread_count()
    history = own(threads, *key) if own else shared(function, threads, *key)

    if history.repeat is None and history.has_run and may_record():
        try:
            history.repeat = make_repeat(function, args, kwargs, given)
        except Exception:  # whatever it was, the call itself does not need a repeat
            history.repeat = _never
    result = history.repeat(given) if history.repeat else NotImplemented
    if result is NotImplemented:
        result = function(*args, **kwargs)
        history.has_run = True
    return result


def recorded(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that does nothing but run kernels on its arguments."""
    return wraps(function)(lambda *args, **kwargs: call(function, args, kwargs, by_recording))


def by_recording(function: Function, args: tuple, kwargs: dict, given: list[Array]) -> Repeat:
    if not all(type(each) is np.ndarray for each in given):
        raise Unrecordable("a GPU's arrays")

    def on_placeholders(placeholders: list[Array]) -> Any:
        in_turn = iter(placeholders)
        own, named = map_nested(np.ndarray, lambda _: next(in_turn), (args, [*kwargs.items()]))
        return function(*own, **dict(named))

    return record(on_placeholders, given)


def _never(given: Sequence[Array]) -> Any:
    return NotImplemented


def _describe(values: Iterable[Any], key: list[object], given: list[Array]) -> bool:
    """Extend the key, and the list of the call's arrays.

    False for a value that is not known to be plain, such as a float or a subclass of array.
    """
    for value in values:
        kind = type(value)
        if kind in PLAIN:
            key += kind, value  # the type tells 1 from True
        elif kind is np.ndarray:
            key += value.shape, value.strides, value.dtype
            given.append(value)
        elif kind in LAYOUTS:
            key.append(LAYOUTS[kind](value))
            given.append(value)
        elif isinstance(value, (tuple, list)) and len(value) <= LONGEST_SEQUENCE:
            key += kind, len(value)
            if not _describe(value, key, given):
                return False
        elif on_gpu(value):
            key += value.shape, value.strides, value.dtype, value.device.id
            given.append(value)
        else:
            return False
    return True
