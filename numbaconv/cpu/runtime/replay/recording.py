"""Note what a function launches, and make a `Program` of that."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import CACHE_LINE, Array
from numbaconv.core.nested import map_nested, members_of
from numbaconv.core.window import ceil_div
from numbaconv.cpu.runtime.launch import Launch, table
from numbaconv.cpu.runtime.replay.copying import copy_launch
from numbaconv.cpu.runtime.replay.placeholder import Allocation, Placeholder, Unrecordable, View
from numbaconv.cpu.runtime.replay.program import Code, Entry, Exit, Patch, Program


class Noted(NamedTuple):
    """An `Entry`, before the arena has been laid out."""

    function: int
    parts: int
    words: Sequence[int]
    pointers: list[tuple[int, View]]  # a word, and what it must point to
    exit: Exit | None = None


class Recording:
    def __init__(self) -> None:
        self.entries: list[Noted] = []
        self.constants: list[object] = []

    def launch(self, launch: Launch, memory: Placeholder, given: tuple) -> None:
        memory_model, *models = map_nested(Placeholder, lambda each: each.model, (memory, *given))
        function, words, pointer_words = launch.export(memory_model, *models)
        pointers = []
        members = members_of(Placeholder | np.ndarray, (memory, given))
        for word, array in zip(pointer_words, members, strict=True):
            if isinstance(array, Placeholder):
                pointers.append((word, array.place))
            else:
                self.constants.append(array)
        self.constants.append(launch)
        self.entries.append(Noted(function, len(memory), words, pointers))

    def copy(self, target: Placeholder, source: Any) -> None:
        if not isinstance(source, Placeholder):
            source = np.asarray(source, target.dtype)
        if not target.size:
            return
        model = np.broadcast_to(getattr(source, "model", source), target.shape)
        if model.dtype != target.dtype or min(model.strides + target.strides, default=0) < 0:
            self.call_python(_assign, (target, source), {})
            return
        steps = ([stride // target.itemsize for stride in each.strides] for each in (model, target))
        first = _as_bits(source)
        first.setflags(write=False)
        launch = copy_launch(target.shape, *map(tuple, steps))
        self.launch(launch, launch.workspace.allocate(target), (first, _as_bits(target)))

    def step(self, run: Callable[..., object], given: tuple, extras: tuple) -> None:
        """A plan that computes with NumPy is left to Python as a whole."""
        before = len(self.entries)
        try:
            run(*given, extras=extras)
        except Unrecordable:
            del self.entries[before:]
            self.call_python(run, given, {"extras": extras})

    def call_python(self, function: Callable[..., object], given: tuple, options: dict) -> None:
        exit_ = _exit(function, given, options, len(self.entries) + 1)
        self.entries.append(Noted(0, 0, (), [], exit_))

    def unless(
        self,
        flag: Placeholder,
        usual: Callable[[], object],
        unusual: Callable[..., object],
        given: tuple,
        options: dict,
    ) -> None:
        number = len(self.entries)
        self.entries.append(Noted(0, 0, (0,), [(0, flag.place)]))
        usual()
        exit_ = _exit(unusual, given, options, len(self.entries))
        self.entries[number] = self.entries[number]._replace(exit=exit_)


def record(function: Callable[[list[Array]], Any], given: Sequence[np.ndarray]) -> Program:
    """A program for `function(arrays)`, where those have the layouts of the `given` ones."""
    if not all(arrays.is_usable(each, arrays.format_of(each)) and each.size for each in given):
        raise Unrecordable("an array that is not dense")
    recording = Recording()
    placeholders = [
        Placeholder.new(recording, each.shape, each.strides, each.dtype) for each in given
    ]
    returned = _as_views(function(placeholders))
    if next(members_of(np.ndarray, returned), None) is not None:
        raise Unrecordable("every call would return the same array")

    inputs = [each.allocation for each in placeholders]
    own = [*dict.fromkeys([*inputs, *(view.allocation for view in members_of(View, returned))])]
    offsets = _lay_out_arena(recording.entries, set(own))
    places = {each: (number, 0) for number, each in enumerate(own)}
    places |= {each: (len(own), offset) for each, offset in offsets.items()}
    arena_bytes = max((offset + each.nbytes for each, offset in offsets.items()), default=0)

    entries: list[Entry] = []
    words: list[int] = []
    patches: list[Patch] = []
    for noted in recording.entries:
        first_word, first_patch = len(words), len(patches)
        words += noted.words
        for word, view in noted.pointers:
            array, start = places[view.allocation]
            patches.append(Patch(word, array, start + view.offset))
        entries.append(
            Entry(noted.function, noted.parts, first_word, len(words), first_patch, len(patches))
        )
    alignments = np.array([each.dtype.alignment for each in own], np.int64)
    code = Code(table(entries, Entry), np.array(words, np.int64), table(patches, Patch), alignments)
    exits = {number: each.exit for number, each in enumerate(recording.entries) if each.exit}
    return Program(
        code, exits, places, own[len(inputs) :], arena_bytes, returned, recording.constants
    )


def _lay_out_arena(entries: list[Noted], others: set[Allocation]) -> dict[Allocation, int]:
    """Largest first, each gets the lowest place that is free from its first use to its last."""
    uses: dict[Allocation, tuple[int, int]] = {}
    for number, entry in enumerate(entries):
        # An exit stands in for the entries that it skips, so what they use must not lie there yet.
        last = entry.exit.next_entry - 1 if entry.exit else number
        for view in members_of(View, (entry.pointers, entry.exit)):
            first, latest = uses.get(view.allocation, (number, last))
            uses[view.allocation] = first, max(latest, last)
    offsets: dict[Allocation, int] = {}
    for allocation in sorted(uses.keys() - others, key=lambda each: (-each.nbytes, uses[each])):
        (first, last), start = uses[allocation], 0
        rivals = [each for each in offsets if uses[each][0] <= last and first <= uses[each][1]]
        for rival in sorted(rivals, key=offsets.__getitem__):
            if start + allocation.nbytes <= offsets[rival]:
                break
            start = max(start, offsets[rival] + ceil_div(rival.nbytes, CACHE_LINE) * CACHE_LINE)
        offsets[allocation] = start
    return offsets


def _exit(function: Callable[..., object], given: tuple, options: dict, next_entry: int) -> Exit:
    return Exit(function, _as_views(given), _as_views([*options.items()]), next_entry)


def _as_views(value: Any) -> Any:
    return map_nested(Placeholder, lambda each: each.place, value)


def _as_bits(array: Array) -> Array:
    """Unsigned integers, from the array's first element to its last."""
    return arrays.span(array).view(f"u{array.itemsize}")


def _assign(target: np.ndarray, source: np.ndarray) -> None:
    target[...] = source
