"""Memory that starts as NaN, between guard bytes: for ordinary calls, and for replayed ones."""

from functools import partial

import numpy as np

from numbaconv.core import arrays
from numbaconv.cpu.runtime.replay import Program, recording

MARGIN, GUARD, NAN = 256, 0xA5, 0xFF


class Guards:
    def __init__(self):
        self.handed_out = []  # memory, and the ranges in it that may be written

    def memory(self, size, usable):
        """So many bytes, from a cache line on. Only the `usable` ranges may be written."""
        whole = np.full(size + 2 * MARGIN + arrays.CACHE_LINE, GUARD, np.uint8)
        first = MARGIN + -whole.ctypes.data % arrays.CACHE_LINE
        ranges = [slice(first + start, first + stop) for start, stop in usable]
        for each in ranges:
            whole[each] = NAN
        self.handed_out.append((whole, ranges))
        return whole[first : first + size]

    def array(self, shape, dtype, strides):
        size = np.prod(shape, dtype=int) * dtype.itemsize
        return np.ndarray(shape, dtype, self.memory(size, [(0, size)]), 0, strides)

    def empty(self, shape, form):
        strides = arrays.dense_steps(shape, form.channels_last, form.dtype.itemsize)
        return self.array(shape, form.dtype, strides)

    def check(self):
        assert self.handed_out
        while self.handed_out:
            whole, ranges = self.handed_out.pop()
            rest = whole.copy()
            for each in ranges:
                rest[each] = GUARD
            assert (rest == GUARD).all(), "a guard byte was overwritten"

    def install(self, monkeypatch, shares_arena=False):
        """Unless it `shares_arena`, each array of a recorded call has guards of its own."""
        monkeypatch.setattr(arrays, "empty", self.empty)
        monkeypatch.setattr(arrays.placement, "empty", self.empty)
        monkeypatch.setattr(recording, "Program", self._program)
        if not shares_arena:
            monkeypatch.setattr(
                recording, "_lay_out_arena", partial(_apart, recording._lay_out_arena)
            )

    def _program(self, code, exits, places, results, arena_bytes, *rest):
        program = Program(code, exits, places, results, arena_bytes, *rest)
        arena = len(code.alignments)
        usable = [(at, at + each.nbytes) for each, (array, at) in places.items() if array == arena]
        program._allocators = [
            *(partial(self.array, each.shape, each.dtype, each.strides) for each in results),
            partial(self.memory, arena_bytes + 1, usable),
        ]
        return program


def _apart(lay_out, *given):
    offsets, end = {}, 0
    for allocation in lay_out(*given):
        offsets[allocation] = end
        end += allocation.nbytes + MARGIN + -allocation.nbytes % arrays.CACHE_LINE
    return offsets
