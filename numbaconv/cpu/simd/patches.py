"""Winograd's transforms, of a patch: a small matrix of vectors."""

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from numba.core import cgutils
from numba.extending import intrinsic

from numbaconv.cpu.simd.aliases import Builder, Context, Definition, Signature, Type, Value, Values
from numbaconv.cpu.simd.memory import INDEX, Memory
from numbaconv.cpu.simd.vector import FUSABLE, SimdType, absolute, larger_size

ZERO = Fraction(0)
Matrix = Sequence[Sequence[Fraction]]


class Patch(NamedTuple):
    """Its vector `(i, j)` lies in `array` at `start + i * row_step + j * column_step`."""

    array: np.ndarray
    start: int
    row_step: int
    column_step: int


def _indices(builder: Builder, rows: int, columns: int, patch: Value) -> Values:
    _, start, row_step, column_step = cgutils.unpack_tuple(builder, patch)
    starts = [builder.add(start, builder.mul(row_step, INDEX(row))) for row in range(rows)]
    offsets = [builder.mul(column_step, INDEX(column)) for column in range(columns)]
    return [builder.add(first, offset) for first in starts for offset in offsets]


def _dot(builder: Builder, terms: list[tuple[Fraction, Value]]) -> Value:
    """The sum of `factor * vector`. A factor of one goes first, since it needs no product."""
    total = None
    for factor, vector in sorted(terms, key=lambda term: term[0] != 1):
        term = (
            vector
            if factor == 1
            else builder.fmul(vector, vector.type(float(factor)), flags=FUSABLE)
        )
        total = term if total is None else builder.fadd(total, term, flags=FUSABLE)
    return total


def _is_mirrored(first: Sequence[Fraction], second: Sequence[Fraction]) -> bool:
    """Whether two rows differ just in some signs, as those of the points `p` and `-p` do."""
    return list(first) != list(second) and [*map(abs, first)] == [*map(abs, second)]


def _times(builder: Builder, matrix: Matrix, vectors: list[Value]) -> list[Value]:
    """`matrix @ vectors`. Mirrored rows, or columns, share a sum and a difference."""
    columns, vectors = [list(column) for column in zip(*matrix, strict=True)], list(vectors)
    for left in range(len(columns) - 1):
        if _is_mirrored(*(pair := columns[left : left + 2])):
            columns[left] = [a if a == b else ZERO for a, b in zip(*pair, strict=True)]
            columns[left + 1] = [ZERO if a == b else a for a, b in zip(*pair, strict=True)]
            both = vectors[left : left + 2]
            vectors[left : left + 2] = builder.fadd(*both), builder.fsub(*both)
    rows, results = list(zip(*columns, strict=True)), []
    while rows:
        row = rows.pop(0)
        if rows and _is_mirrored(row, rows[0]):
            terms = list(zip(row, rows.pop(0), vectors, strict=True))
            even = _dot(builder, [(a, vector) for a, b, vector in terms if a == b != 0])
            odd = _dot(builder, [(a, vector) for a, b, vector in terms if a != b])
            results += [
                builder.fadd(even, odd, flags=FUSABLE),
                builder.fsub(even, odd, flags=FUSABLE),
            ]
        else:
            results.append(
                _dot(builder, [term for term in zip(row, vectors, strict=True) if term[0]])
            )
    return results


class Measure(NamedTuple):
    """A reduction of a patch to one vector."""

    term: Callable[[Builder, Value], Value]
    combine: Callable[[Builder, Value, Value], Value]


ENERGY = Measure(
    lambda builder, vector: builder.fmul(vector, vector, flags=FUSABLE),
    lambda builder, *pair: builder.fadd(*pair, flags=FUSABLE),
)
PEAK = Measure(absolute, larger_size)


def patch_transform(left: Matrix, right: Matrix, measure: Measure) -> Callable:
    """Make `transform(source, target)`, which takes two `Patch` records.

    It stores `left @ source @ right.T`, and returns the measure of the source in each lane.
    """
    height, width = len(left[0]), len(right[0])

    @intrinsic
    def transform(_: Context, source: Type, target: Type) -> Definition:
        result = SimdType.like(source[0])

        def codegen(
            context: Context, builder: Builder, signature: Signature, args: Values
        ) -> Value:
            memory = Memory(context, builder, source[0], builder.extract_value(args[0], 0))
            kind = context.get_value_type(result)
            indices = _indices(builder, height, width, args[0])
            columns, measures, combine = [], [], partial(measure.combine, builder)
            for column in range(width):
                vectors = [memory.load(at, kind) for at in indices[column::width]]
                measures.append(reduce(combine, [measure.term(builder, each) for each in vectors]))
                columns.append(_times(builder, left, vectors))
            measured = reduce(combine, measures)
            # Each row is stored as soon as it is done, which frees its registers.
            memory = Memory(context, builder, target[0], builder.extract_value(args[1], 0))
            slots = iter(_indices(builder, len(left), len(right), args[1]))
            for row in zip(*columns, strict=True):
                for vector in _times(builder, right, list(row)):
                    memory.store(next(slots), vector)
            return measured

        return result(source, target), codegen

    return transform
