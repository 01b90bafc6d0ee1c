"""A recorded call: a list of launches, which one compiled loop runs.

    allocate the results, and one arena for all the scratch
    for each entry:
        copy its kernel's arguments, and fill in the addresses of this call's arrays
        run the kernel

What compiled code cannot do, such as planning a fallback for unusual values, is an *exit*: the loop
returns, Python does it, and the loop goes on. A program never changes, so threads can share it.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from struct import Struct
from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype, types

from numbaconv.core import arrays
from numbaconv.core.arrays import CACHE_LINE, Format
from numbaconv.core.nested import map_nested
from numbaconv.cpu import simd
from numbaconv.cpu.runtime import threads
from numbaconv.cpu.runtime.kernel import COUNTER_PITCH, Table, entry_point, run_closure
from numbaconv.cpu.runtime.launch import row_dtype
from numbaconv.cpu.runtime.replay.placeholder import Allocation, View

FINISHED, UNALIGNED, OUT_OF_BOUNDS = -1, -2, -3  # or else the loop returns the number of an exit
SMALL_RESULT = 2**14  # bytes. Aligning one would take longer than that could save.

# CPython's and NumPy's binary interfaces: where a tuple or `bytes` has its items, and an array its
# address.
FIRST_ITEM, FIRST_BYTE, DATA = tuple.__basicsize__, bytes.__basicsize__ - 1, object.__basicsize__


class Entry(NamedTuple):
    """A launch or, with no function, an exit, which is taken unless its patch points to a zero."""

    function: int  # the address of a closure's trampoline
    parts: int
    first_word: int  # of its arguments
    word_stop: int
    first_patch: int
    patch_stop: int


class Patch(NamedTuple):
    word: int  # of an entry's arguments
    array: int  # among those given, the results, and the arena
    offset: int


class Exit(NamedTuple):
    function: Callable[..., object]
    given: tuple  # with a `View` in place of each placeholder
    options: list[tuple[str, Any]]
    next_entry: int


class Code(NamedTuple):
    entries: Sequence[Entry]
    words: Table
    patches: Sequence[Patch]
    alignments: Table  # that each array needs; the arena's address is rounded up instead


@entry_point
def run_entries(
    runner: int,
    entries: Sequence[Entry],
    words: Table,
    patches: Sequence[Patch],
    alignments: Table,
    addresses: int,
    address_count: int,
    array_tuple: int,
    first: int,
) -> int:
    """The first arrays come as packed `addresses`, and the rest in a tuple.

    Both are passed by their `id`, so that one loop serves any number of arrays, of any types.
    """
    simd.keep_small()
    starts = simd.zeros_on_stack(len(alignments) + 1)
    for number in range(len(alignments) + 1):
        if number < address_count:
            starts[number] = simd.word_at(addresses + FIRST_BYTE + 8 * number)
        else:
            array = simd.word_at(array_tuple + FIRST_ITEM + 8 * (number - address_count))
            starts[number] = simd.word_at(array + DATA)
        if number == len(alignments):
            starts[number] += -starts[number] % CACHE_LINE
        elif starts[number] & alignments[number] - 1:
            return UNALIGNED
    most_words = most_parts = 1
    for entry in entries:
        most_words = max(most_words, entry.word_stop - entry.first_word)
        most_parts = max(most_parts, entry.parts)
    arguments, has_raised = simd.zeros_on_stack(most_words), simd.zeros_on_stack(1)
    jobs_taken = simd.zeros_on_stack(most_parts * COUNTER_PITCH)

    for number in range(first, len(entries)):
        entry = entries[number]
        for word in range(entry.word_stop - entry.first_word):
            arguments[word] = simd.read(words, entry.first_word + word)
        for patch in patches[entry.first_patch : entry.patch_stop]:
            arguments[patch.word] = starts[patch.array] + patch.offset
        if not entry.function:
            if entry.first_patch == entry.patch_stop or simd.word_at(arguments[0]):
                return number
            continue
        for part in range(entry.parts):
            jobs_taken[part * COUNTER_PITCH] = 0
        arguments[0] = simd.address_of(jobs_taken)
        closure = entry.function, simd.address_of(arguments), simd.address_of(has_raised)
        run_closure(closure, entry.parts, runner)
        if has_raised[0]:
            return OUT_OF_BOUNDS
    return FINISHED


@cache
def _compiled_loop() -> Callable[..., int]:
    """Called this way, Numba does not look up the arguments' types."""
    entries, patches = (from_dtype(row_dtype(row))[::1] for row in (Entry, Patch))
    table, number = types.int64[::1], types.int64
    signature = number, entries, table, patches, table, number, number, number, number
    run_entries.compile(signature)
    return run_entries.get_overload(signature)


class Program:
    def __init__(
        self,
        code: Code,
        exits: dict[int, Exit],
        places: dict[Allocation, tuple[int, int]],  # each one's array, and its offset in that
        results: Sequence[Allocation],
        arena_bytes: int,
        returned: Any,  # with a `View` in place of each placeholder
        constants: list[object],  # that the code points to
    ) -> None:
        self.code, self.exits, self._places, self._constants = code, exits, places, constants
        self._parts = int(np.asarray(code.entries)["parts"].max(initial=1))
        self.arena_bytes, self._loop = arena_bytes, _compiled_loop()
        self._allocators = [*map(_allocator, results)]
        self._allocators.append(partial(np.empty, arena_bytes + CACHE_LINE, np.uint8))
        self._returned, self._pack = returned, Struct(f"{len(code.alignments)}Q").pack
        self._returns_one = len(results) == 1 and _is_whole(returned, results[0])

    def __call__(self, given: Sequence[np.ndarray]) -> Any:
        """What the recorded function would return. `NotImplemented` for an unaligned array."""
        bases = (*given, *[allocate() for allocate in self._allocators])
        stop = threads.run(self._loop, self._parts, *self.code, 0, 0, id(bases), 0)
        if stop != FINISHED and self._resume(stop, bases) == UNALIGNED:
            return NotImplemented
        return bases[-2] if self._returns_one else self._filled(self._returned, bases)

    def run_at(self, *addresses: int) -> bool:
        """Run a function that returns nothing, on another library's memory. False if unaligned."""
        packed, arena = self._pack(*addresses), (self._allocators[-1](),)
        where = id(packed), len(addresses), id(arena)
        stop = threads.run(self._loop, self._parts, *self.code, *where, 0)
        if stop == FINISHED:
            return True
        given = zip(addresses, self._places, strict=False)
        bases = [arrays.at_address(at, own.shape, own.strides, own.dtype) for at, own in given]
        return self._resume(stop, (*bases, *arena)) == FINISHED

    def _resume(self, stop: int, bases: tuple[np.ndarray, ...]) -> int:
        """Take each exit at which the loop stops, until it ends."""
        while stop >= 0:
            function, arguments, options, next_entry = self.exits[stop]
            function(*self._filled(arguments, bases), **dict(self._filled(options, bases)))
            stop = threads.run(self._loop, self._parts, *self.code, 0, 0, id(bases), next_entry)
        if stop == OUT_OF_BOUNDS:  # only possible under NUMBA_BOUNDSCHECK=1
            raise IndexError("a kernel went out of bounds")
        return stop

    def _filled(self, value: Any, bases: tuple[np.ndarray, ...]) -> Any:
        def array_of(view: View) -> np.ndarray:
            number, start = self._places[view.allocation]
            base = bases[number]
            if base is bases[-1]:
                start += -base.ctypes.data % CACHE_LINE
            elif _is_whole(view, view.allocation):
                return base
            memory = arrays.flat(base).view(np.uint8)
            return np.ndarray(view.shape, view.dtype, memory, start + view.offset, view.strides)

        return map_nested(View, array_of, value)


def _is_whole(view: Any, allocation: Allocation) -> bool:
    whole = View(allocation, 0, allocation.shape, allocation.dtype, allocation.strides)
    return isinstance(view, View) and view == whole


def _allocator(result: Allocation) -> Callable[[], np.ndarray]:
    if result.nbytes < SMALL_RESULT:
        shape, dtype, strides = result.shape, result.dtype, result.strides
        return lambda: np.ndarray(shape, dtype, None, 0, strides)
    in_c_order = arrays.dense_steps(result.shape, False, result.dtype.itemsize)
    return partial(arrays.empty, result.shape, Format(result.dtype, result.strides != in_c_order))
