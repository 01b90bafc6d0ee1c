"""A filter that slides along a line of cells, each a vector, with every cell loaded only once.

A pattern lists the products `(result, cell, tap)` of a few neighbouring results. A line is
`(start, pitch, first, stop, count)`: its cell `j` is `array[start + j * pitch:][:count]`, and only
those with `first <= j < stop` exist. A row of taps is `(start, pitch)`.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbaconv.cpu.simd.memory import INDEX, Memory, call, suffix
from numbaconv.cpu.simd.tile import Tile

Pattern = Sequence[tuple[int, int, int]]
LINE, ROW = types.UniTuple(types.intp, 5), types.UniTuple(types.intp, 2)


class _Line(Memory):
    def __init__(self, context: Any, builder: ir.IRBuilder, kind: Any, array: Any, line: Any):
        super().__init__(context, builder, kind, array)
        self.start, self.pitch, self.first, self.stop, self.count = cgutils.unpack_tuple(
            builder, line
        )

    def index(self, cell: int) -> ir.Value:
        return self.builder.add(self.start, self.builder.mul(self.pitch, INDEX(cell)))

    def exist(self, first: int, last: int) -> ir.Value:
        compare = self.builder.icmp_signed
        inside = compare("<=", self.first, INDEX(first)), compare("<", INDEX(last), self.stop)
        return self.builder.and_(*inside)

    def for_each(self, cells: Sequence[int], margin: int, emit: Callable[[int], None]) -> None:
        """Emit code for each cell that exists. One test usually settles all but the margins."""
        middle = [cell for cell in cells if cells[0] + margin <= cell <= cells[-1] - margin]

        def one_by_one(chosen: Sequence[int]) -> None:
            for cell in chosen:
                with self.builder.if_then(self.exist(cell, cell)):
                    emit(cell)

        if middle:
            with self.builder.if_else(self.exist(middle[0], middle[-1]), True) as (whole, ragged):
                with whole:
                    for cell in middle:
                        emit(cell)
                with ragged:
                    one_by_one(middle)
        one_by_one([cell for cell in cells if cell not in middle])

    def values(self, cells: Sequence[int], margin: int, vector: ir.VectorType) -> dict[int, Any]:
        """Zero for a cell that does not exist."""
        builder = self.builder
        slots = {cell: cgutils.alloca_once_value(builder, vector(None)) for cell in cells}

        def fill(cell: int) -> None:
            builder.store(self.load(self.index(cell), vector, self.count), slots[cell])

        self.for_each(cells, margin, fill)
        return {cell: builder.load(slot) for cell, slot in slots.items()}


def _entry(builder: ir.IRBuilder, row: ir.Value, number: int) -> ir.Value:
    start, pitch = cgutils.unpack_tuple(builder, row)
    return builder.add(start, builder.mul(pitch, INDEX(number)))


def _multiply_add(builder: ir.IRBuilder, *operands: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.{suffix(operands[0].type)}", operands[0].type, *operands)


def sliding(pattern: Pattern, results: int, margin: int) -> tuple[Any, Any, Any]:
    """Make `repeat`, `add_filtered` and `add_tap_sums` for one pattern.

    So many cells at each end, the `margin`, are expected to be missing at the edges of an image.
    """
    cells, taps = (sorted({product[place] for product in pattern}) for place in (1, 2))

    @intrinsic
    def repeat(_: Any, value: Any) -> Any:
        """A tile with this vector for each result."""
        tile = Tile(value.dtype, results, 1)
        return tile(value), lambda _, builder, __, args: cgutils.pack_array(builder, args * results)

    @intrinsic
    def add_filtered(_: Any, tile: Any, array: Any, line: Any, weights: Any, row: Any) -> Any:
        """`tile[result] + line[cell] * row[tap]`, for each product."""

        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            sums, vector = cgutils.unpack_tuple(builder, args[0]), args[0].type.element
            source = _Line(context, builder, array, *args[1:3])
            filter_ = Memory(context, builder, weights, args[3])
            values = source.values(cells, margin, vector)
            for tap in taps:
                weight = filter_.load(_entry(builder, args[4], tap), vector)
                for result, cell, _ in (product for product in pattern if product[2] == tap):
                    sums[result] = _multiply_add(builder, values[cell], weight, sums[result])
            return cgutils.pack_array(builder, sums)

        return tile(tile, array, LINE, weights, ROW), codegen

    @intrinsic
    def add_tap_sums(
        _: Any, totals: Any, row: Any, x: Any, line: Any, dy: Any, outputs: Any
    ) -> Any:
        """`row[tap] += line[cell] * outputs[result]`, for each product whose output exists."""

        def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
            vector = context.get_value_type(Tile(totals.dtype, 1, 1)).element
            target = Memory(context, builder, totals, args[0])
            source = _Line(context, builder, x, *args[2:4])
            gradients = _Line(context, builder, dy, *args[4:])
            rows = [_entry(builder, args[1], tap) for tap in taps]
            before = (target.load(row, vector) for row in rows)
            sums = [cgutils.alloca_once_value(builder, value) for value in before]
            values = source.values(cells, margin, vector)

            def add_output(result: int) -> None:
                gradient = gradients.load(gradients.index(result), vector, gradients.count)
                for _, cell, tap in (product for product in pattern if product[0] == result):
                    total = _multiply_add(builder, values[cell], gradient, builder.load(sums[tap]))
                    builder.store(total, sums[tap])

            gradients.for_each(range(results), 0, add_output)
            for tap in taps:
                target.store(rows[tap], builder.load(sums[tap]))

        return types.void(totals, ROW, x, LINE, dy, LINE), codegen

    return repeat, add_filtered, add_tap_sums


@intrinsic
def store_line(_: Any, tile: Any, array: Any, line: Any) -> Any:
    """Store those of a tile's results that exist in the line."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        target = _Line(context, builder, array, *args[1:])
        values = cgutils.unpack_tuple(builder, args[0])
        target.for_each(
            range(tile.rows), 0, lambda at: target.store(target.index(at), values[at], target.count)
        )

    return types.void(tile, array, LINE), codegen
