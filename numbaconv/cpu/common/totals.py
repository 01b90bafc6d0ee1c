"""Add up the float64 sums that a kernel's parts have left, in a fixed order."""

from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.cpu import simd
from numbaconv.cpu.runtime.kernel import Flat, Part, Table, parallel
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result


class Terms(NamedTuple):
    """`result[i, j] = initial + the sum over rows of sums[row + i * pitch + j * step]`"""

    rows: Table
    length: int  # of `j`
    step: int = 1
    pitch: int = 0
    initial: float = 0.0


@parallel
def add_up(part: Part, sums: Flat, result: Flat, terms: Terms, _: tuple) -> None:
    simd.keep_small()
    for i in range(len(result) // terms.length):
        for j in range(terms.length):
            total, start = terms.initial, i * terms.pitch + j * terms.step
            for row in terms.rows:
                total += simd.read(sums, row + start)
            simd.write(result, i * terms.length + j, total)


class Totals:
    def __init__(self, terms: Terms) -> None:
        self._launch = Launch(add_up, terms, 1)

    def store(self, sums: np.ndarray, result: np.ndarray) -> None:
        """`sums` may be a workspace's memory."""
        if not result.flags.c_contiguous:  # a weight gradient may be
            in_c_order = arrays.empty_beside(result, result.shape, Format(result.dtype))
            self.store(sums, in_c_order)
            result[...] = in_c_order
        else:
            self._launch(flat_operand(sums.view(np.float64)), flat_result(result))
