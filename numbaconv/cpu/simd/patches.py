"""A patch: a small matrix of vectors in registers, for Winograd's transforms.

In memory, its vector `(i, j)` lies at `start + i * steps[0] + j * steps[1]`.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbaconv.cpu.simd.memory import INDEX, Memory
from numbaconv.cpu.simd.tile import Tile, add_terms
from numbaconv.cpu.simd.vector import FUSABLE, Vector, absolute, larger_size

Matrix = Sequence[Sequence[Any]]
Emitter = Callable[..., ir.Value]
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


def sandwich(left: Matrix, right: Matrix) -> Any:
    """Make `transform(array, start, steps)`: `left @ patch @ right.T`, of a patch in memory."""
    height, width = len(left[0]), len(right[0])

    @intrinsic
    def transform(_: Any, array: Any, start: Any, steps: Any) -> Any:
        patch = Tile(array.dtype, len(left), len(right))

        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            memory, result = Memory(context, builder, array, args[0]), context.get_value_type(patch)
            indices = _indices(builder, height, width, args[1], args[2])
            columns = [
                _times(builder, left, [memory.load(at, result.element) for at in indices[j::width]])
                for j in range(width)
            ]
            rows = [_times(builder, right, list(row)) for row in zip(*columns, strict=True)]
            return cgutils.pack_array(builder, [vector for row in rows for vector in row])

        return patch(array, types.intp, STEPS), codegen

    return transform


def _measure(rows: int, columns: int, term: Emitter, combine: Emitter) -> Any:
    """Make `measure(array, start, steps)`, which reduces a patch in memory to one vector."""

    @intrinsic
    def measure(_: Any, array: Any, start: Any, steps: Any) -> Any:
        result = Vector.like(array)

        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            memory, kind = Memory(context, builder, array, args[0]), context.get_value_type(result)
            indices = _indices(builder, rows, columns, *args[1:])
            terms, join = (
                [term(builder, memory.load(at, kind)) for at in indices],
                partial(combine, builder),
            )
            # A chain for each column, so that no step waits for the one before.
            return reduce(join, [reduce(join, terms[column::columns]) for column in range(columns)])

        return result(array, types.intp, STEPS), codegen

    return measure


def energy_of(rows: int, columns: int) -> Any:
    """The measure that sums the squares of a patch."""
    return _measure(
        rows,
        columns,
        lambda builder, vector: builder.fmul(vector, vector, flags=FUSABLE),
        lambda builder, *pair: builder.fadd(*pair, flags=FUSABLE),
    )


def peak_of(rows: int, columns: int) -> Any:
    """The measure that finds the largest absolute value of a patch."""
    return _measure(rows, columns, absolute, larger_size)


@intrinsic
def add_patch(_: Any, patch: Any, array: Any, start: Any, steps: Any) -> Any:
    """The sum of a patch and one in memory."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        memory, vector = Memory(context, builder, array, args[1]), args[0].type.element
        indices = _indices(builder, patch.rows, patch.vectors, args[2], args[3])
        return add_terms(builder, args[0], [memory.load(index, vector) for index in indices])

    return patch(patch, array, types.intp, STEPS), codegen


@intrinsic
def store_patch(_: Any, patch: Any, array: Any, start: Any, steps: Any) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        memory = Memory(context, builder, array, args[1])
        for slot, index in enumerate(_indices(builder, patch.rows, patch.vectors, *args[2:])):
            memory.store(index, builder.extract_value(args[0], slot))

    return types.void(patch, array, types.intp, STEPS), codegen
