"""Winograd's transforms, of a patch: a small matrix of vectors.

In memory, its vector `(i, j)` lies at `start + i * steps[0] + j * steps[1]`.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbaconv.cpu.simd.memory import INDEX, Memory
from numbaconv.cpu.simd.vector import FUSABLE, Vector, absolute, larger_size

Matrix = Sequence[Sequence[Any]]
STEPS = types.UniTuple(types.intp, 2)


def _indices(builder: ir.IRBuilder, rows: int, columns: int, start: Any, steps: Any) -> list[Any]:
    row_step, column_step = cgutils.unpack_tuple(builder, steps)
    starts = [builder.add(start, builder.mul(row_step, INDEX(row))) for row in range(rows)]
    offsets = [builder.mul(column_step, INDEX(column)) for column in range(columns)]
    return [builder.add(first, offset) for first in starts for offset in offsets]


def _dot(builder: ir.IRBuilder, terms: list[tuple[Any, ir.Value]]) -> ir.Value:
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


def _is_mirrored(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two rows differ just in some signs, as those of the points `p` and `-p` do."""
    return list(first) != list(second) and [*map(abs, first)] == [*map(abs, second)]


def _times(builder: ir.IRBuilder, matrix: Matrix, vectors: list[ir.Value]) -> list[ir.Value]:
    """`matrix @ vectors`. Mirrored rows, or columns, share a sum and a difference."""
    columns, vectors = [list(column) for column in zip(*matrix, strict=True)], list(vectors)
    for left in range(len(columns) - 1):
        if _is_mirrored(*(pair := columns[left : left + 2])):
            columns[left] = [a if a == b else 0 for a, b in zip(*pair, strict=True)]
            columns[left + 1] = [0 if a == b else a for a, b in zip(*pair, strict=True)]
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

    term: Callable[[ir.IRBuilder, ir.Value], ir.Value]
    combine: Callable[[ir.IRBuilder, ir.Value, ir.Value], ir.Value]


ENERGY = Measure(
    lambda builder, vector: builder.fmul(vector, vector, flags=FUSABLE),
    lambda builder, *pair: builder.fadd(*pair, flags=FUSABLE),
)
PEAK = Measure(absolute, larger_size)


def sandwich(left: Matrix, right: Matrix, measure: Measure) -> Any:
    """Make `transform(source, target)`, where each is a patch in memory: `(array, start, steps)`.

    It stores `left @ source @ right.T`, and returns the measure of the source in each lane.
    """
    height, width = len(left[0]), len(right[0])

    @intrinsic
    def transform(_: Any, source: Any, target: Any) -> Any:
        result = Vector.like(source[0])

        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            array, *place = cgutils.unpack_tuple(builder, args[0])
            memory, kind = (
                Memory(context, builder, source[0], array),
                context.get_value_type(result),
            )
            indices = _indices(builder, height, width, *place)
            columns, measures, combine = [], [], partial(measure.combine, builder)
            for column in range(width):
                vectors = [memory.load(at, kind) for at in indices[column::width]]
                measures.append(reduce(combine, [measure.term(builder, each) for each in vectors]))
                columns.append(_times(builder, left, vectors))
            measured = reduce(combine, measures)
            # Each row is stored as soon as it is done, which frees its registers.
            array, *place = cgutils.unpack_tuple(builder, args[1])
            memory = Memory(context, builder, target[0], array)
            slots = iter(_indices(builder, len(left), len(right), *place))
            for row in zip(*columns, strict=True):
                for vector in _times(builder, right, list(row)):
                    memory.store(next(slots), vector)
            return measured

        patches = (types.Tuple([each[0], types.intp, STEPS]) for each in (source, target))
        return result(*patches), codegen

    return transform
