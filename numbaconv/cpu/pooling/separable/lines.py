"""The operations on a line: one row of a strip of columns, with any channels interleaved."""

import operator
from collections.abc import Callable, Sequence
from enum import StrEnum
from functools import cache
from typing import NamedTuple

from numbaconv.core.indexing import PoolAxis
from numbaconv.cpu import simd
from numbaconv.cpu.common.blocking import Blocks
from numbaconv.cpu.pooling.windows import counted
from numbaconv.cpu.runtime.kernel import Flat, compiled, inlined
from numbaconv.cpu.simd import Vector


class Kind(StrEnum):
    MAXIMUM = "maximum"
    ARGMAX = "argmax"  # the maximum of keys, each of which holds a value and its pixel's number
    AVERAGE = "average"
    SPREAD = "spread"  # an average's gradient


class Width(NamedTuple):
    """Tap `t` of the target's column `j` is at `j * stride + t * dilation - before` in a line."""

    columns: int  # of the source
    spacing: int  # between those, in a line
    size: int
    dilation: int
    stride: int
    before: int


class Geometry(NamedTuple):
    axes: Sequence[PoolAxis]  # depth, height and width
    width: Width
    blocks: Blocks  # of the target's planes, layers, rows and columns
    items: int
    channels: int  # those that are interleaved
    divisor: int  # of every average, or 0 if each window has its own
    layer_step: int  # in the source, between two taps
    row_step: int
    identity: Flat  # [1]: the padding's value


class Buffers(NamedTuple):
    line: Flat  # the rows under a row of windows, reduced to one, with padding at its ends
    windows: Flat  # the window that starts at each of its elements, reduced
    compact: Flat  # either of those, less what a stride skips
    by_column: Flat  # [element]: its column's number, or its share of an average's divisor
    prefix: Flat  # see `kernel.py`
    suffixes: Flat


class Rows(NamedTuple):
    """Some rows of the source, in each of some layers."""

    source: Flat  # a plane
    start: int  # where the strip lies in the first of these rows
    length: int  # the strip's elements
    layer: int
    layers: int
    row: int
    rows: int


@inlined
def some_of(geometry: Geometry, given: Rows, row: int, rows: int) -> Rows:
    start = given.start + (row - given.row) * geometry.row_step
    return Rows(given.source, start, given.length, given.layer, given.layers, row, rows)


class LineFunctions(NamedTuple):
    reduce_rows: Callable[..., None]
    combine: Callable[..., None]
    reduce_windows: Callable[..., None]


@inlined
def row_divisor(geometry: Geometry, layer: int, row: int) -> int:
    """An average's divisor is this times its entry of `Buffers.by_column`."""
    return (
        1 if geometry.divisor else counted(geometry.axes[0], layer) * counted(geometry.axes[1], row)
    )


@cache
def line_functions(kind: Kind) -> LineFunctions:
    join = simd.larger if kind in (Kind.MAXIMUM, Kind.ARGMAX) else operator.add

    def value(
        geometry: Geometry,
        total: Vector,
        by_column: Flat,
        source: Flat,
        index: int,
        count: int,
        layer: int,
        row: int,
    ) -> Vector:
        return simd.load(total, source, index, count)

    def key(
        geometry: Geometry,
        total: Vector,
        by_column: Flat,
        source: Flat,
        index: int,
        count: int,
        layer: int,
        row: int,
    ) -> Vector:
        first = (layer * geometry.axes[1].length + row) * geometry.axes[2].length
        return simd.load_keys(
            source, index, count, simd.load(total, by_column, index, count), first
        )

    def share(
        geometry: Geometry,
        total: Vector,
        by_column: Flat,
        source: Flat,
        index: int,
        count: int,
        layer: int,
        row: int,
    ) -> Vector:
        divisors = simd.load(total, by_column, index, count) * row_divisor(geometry, layer, row)
        return simd.load(total, source, index, count) / divisors

    fetch = inlined({Kind.ARGMAX: key, Kind.SPREAD: share}.get(kind, value))

    @inlined
    def reduce_vector(
        geometry: Geometry, by_column: Flat, given: Rows, total: Vector, index: int, count: int
    ) -> Vector:
        for deep in range(given.layers):
            start = given.start + deep * geometry.layer_step
            for down in range(given.rows):
                layer, row = (
                    given.layer + deep * geometry.axes[0].dilation,
                    given.row + down * geometry.axes[1].dilation,
                )
                source = simd.shifted(given.source, start + down * geometry.row_step)
                total = join(
                    total, fetch(geometry, total, by_column, source, index, count, layer, row)
                )
        return total

    @compiled
    def reduce_rows(
        geometry: Geometry, by_column: Flat, given: Rows, earlier: Flat, target: Flat
    ) -> None:
        """Join the rows to an `earlier` line, unless that is empty."""
        simd.keep_small()
        identity = simd.splat(simd.double_width(target), geometry.identity[0])
        lanes = 2 * simd.lanes_of(target)
        whole, rest = given.length // lanes * lanes, given.length % lanes
        for index in range(0, whole, lanes):
            total = simd.load(identity, earlier, index, lanes) if len(earlier) else identity
            simd.store(
                reduce_vector(geometry, by_column, given, total, index, lanes), target, index, lanes
            )
        if rest:
            total = simd.load(identity, earlier, whole, lanes) if len(earlier) else identity
            simd.store(
                reduce_vector(geometry, by_column, given, total, whole, rest), target, whole, rest
            )

    @inlined
    def combine(first: Flat, second: Flat, target: Flat, length: int) -> None:
        lanes = simd.lanes_of(target)
        for index in range(0, length, lanes):
            both = join(
                simd.load(target, first, index, lanes), simd.load(target, second, index, lanes)
            )
            simd.store(both, target, index, min(lanes, length - index))

    @compiled
    def reduce_windows(line: Flat, windows: Flat, length: int, size: int, step: int) -> None:
        """By doubling: `2 * m + 1` taps are twice `m`, and one. Nothing is ever subtracted."""
        simd.keep_small()
        lanes, halves, taps, bit = simd.lanes_of(line), line, 1, 1
        while 2 * bit <= size:
            bit *= 2
        while bit > 1:
            bit //= 2
            is_odd = size & bit != 0
            for index in range(0, length - (2 * taps + is_odd - 1) * step, lanes):
                total = join(
                    simd.load(line, halves, index, lanes),
                    simd.load(line, halves, index + taps * step, lanes),
                )
                if is_odd:
                    total = join(total, simd.load(line, line, index + 2 * taps * step, lanes))
                simd.store(total, windows, index, lanes)
            halves, taps = windows, 2 * taps + is_odd

    return LineFunctions(reduce_rows, combine, reduce_windows)
