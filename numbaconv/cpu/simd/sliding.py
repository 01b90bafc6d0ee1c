"""A filter that slides along a line of pixels, each a vector, with every pixel loaded only once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbaconv.cpu.simd.aliases import Builder, Context, Definition, Signature, Type, Value, Values
from numbaconv.cpu.simd.memory import INDEX, Memory, call, suffix
from numbaconv.cpu.simd.tile import RegisterTile


class Term(NamedTuple):
    """`results[result] += line[pixel] * filter[tap]`. A pattern lists those of a few results."""

    result: int
    pixel: int
    tap: int


class Line(NamedTuple):
    """Pixel `j` is `array[start + j * pitch:][:channels]`. It exists if `first <= j < stop`."""

    start: int
    pitch: int
    first: int
    stop: int
    channels: int


class TapRow(NamedTuple):
    """Tap `t` is the vector at `start + t * pitch`."""

    start: int
    pitch: int


class _LineInMemory(Memory):
    def __init__(self, context: Context, builder: Builder, kind: Type, array: Value, line: Value):
        super().__init__(context, builder, kind, array)
        self.start, self.pitch, self.first, self.stop, self.count = cgutils.unpack_tuple(
            builder, line
        )

    def index(self, pixel: int) -> Value:
        return self.builder.add(self.start, self.builder.mul(self.pitch, INDEX(pixel)))

    def exist(self, first: int, last: int) -> Value:
        compare = self.builder.icmp_signed
        inside = compare("<=", self.first, INDEX(first)), compare("<", INDEX(last), self.stop)
        return self.builder.and_(*inside)

    def for_each(self, pixels: Sequence[int], margin: int, emit: Callable[[int], None]) -> None:
        """Emit code for each pixel that exists. One test usually settles all but the margins."""
        middle = [pixel for pixel in pixels if pixels[0] + margin <= pixel <= pixels[-1] - margin]

        def one_by_one(chosen: Sequence[int]) -> None:
            for pixel in chosen:
                with self.builder.if_then(self.exist(pixel, pixel)):
                    emit(pixel)

        if middle:
            with self.builder.if_else(self.exist(middle[0], middle[-1]), True) as (whole, ragged):
                with whole:
                    for pixel in middle:
                        emit(pixel)
                with ragged:
                    one_by_one(middle)
        one_by_one([pixel for pixel in pixels if pixel not in middle])

    def values(self, pixels: Sequence[int], margin: int, vector: ir.VectorType) -> dict[int, Value]:
        """Zero for a pixel that does not exist."""
        builder = self.builder
        slots = {pixel: cgutils.alloca_once_value(builder, vector(None)) for pixel in pixels}

        def fill(pixel: int) -> None:
            builder.store(self.load(self.index(pixel), vector, self.count), slots[pixel])

        self.for_each(pixels, margin, fill)
        return {pixel: builder.load(slot) for pixel, slot in slots.items()}


def _entry(builder: Builder, row: Value, number: int) -> Value:
    start, pitch = cgutils.unpack_tuple(builder, row)
    return builder.add(start, builder.mul(pitch, INDEX(number)))


def _multiply_add(builder: Builder, *operands: Value) -> Value:
    return call(builder, f"llvm.fmuladd.{suffix(operands[0].type)}", operands[0].type, *operands)


def sliding(pattern: Sequence[Term], results: int, margin: int) -> tuple[Callable, ...]:
    """Make `repeat`, `add_filtered` and `add_tap_sums` for one pattern.

    So many pixels at each end, the `margin`, are expected to be missing at the edges of an image.
    """
    pixels, taps = sorted({term.pixel for term in pattern}), sorted({term.tap for term in pattern})

    @intrinsic
    def repeat(_: Context, value: Type) -> Definition:
        """A tile with this vector for each result."""
        tile = RegisterTile(value.dtype, results, 1)
        return tile(value), lambda _, builder, __, args: cgutils.pack_array(builder, args * results)

    @intrinsic
    def add_filtered(
        _: Context, tile: Type, array: Type, line: Type, weights: Type, row: Type
    ) -> Definition:
        """`tile[result] + line[pixel] * row[tap]`, for each term."""

        def codegen(
            context: Context, builder: Builder, signature: Signature, args: Values
        ) -> Value:
            sums, vector = cgutils.unpack_tuple(builder, args[0]), args[0].type.element
            source = _LineInMemory(context, builder, array, *args[1:3])
            filter_ = Memory(context, builder, weights, args[3])
            values = source.values(pixels, margin, vector)
            for tap in taps:
                weight = filter_.load(_entry(builder, args[4], tap), vector)
                for result, pixel, _ in (term for term in pattern if term.tap == tap):
                    sums[result] = _multiply_add(builder, values[pixel], weight, sums[result])
            return cgutils.pack_array(builder, sums)

        return tile(tile, array, line, weights, row), codegen

    @intrinsic
    def add_tap_sums(
        _: Context, totals: Type, row: Type, x: Type, line: Type, dy: Type, outputs: Type
    ) -> Definition:
        """`row[tap] += line[pixel] * outputs[result]`, for each term whose output exists."""

        def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
            vector = context.get_value_type(RegisterTile(totals.dtype, 1, 1)).element
            target = Memory(context, builder, totals, args[0])
            source = _LineInMemory(context, builder, x, *args[2:4])
            gradients = _LineInMemory(context, builder, dy, *args[4:])
            rows = [_entry(builder, args[1], tap) for tap in taps]
            before = (target.load(row, vector) for row in rows)
            sums = [cgutils.alloca_once_value(builder, value) for value in before]
            values = source.values(pixels, margin, vector)

            def add_output(result: int) -> None:
                gradient = gradients.load(gradients.index(result), vector, gradients.count)
                for _, pixel, tap in (term for term in pattern if term.result == result):
                    total = _multiply_add(builder, values[pixel], gradient, builder.load(sums[tap]))
                    builder.store(total, sums[tap])

            gradients.for_each(range(results), 0, add_output)
            for tap in taps:
                target.store(rows[tap], builder.load(sums[tap]))

        return types.void(totals, row, x, line, dy, outputs), codegen

    return repeat, add_filtered, add_tap_sums


@intrinsic
def store_line(_: Context, tile: Type, array: Type, line: Type) -> Definition:
    """Store those of a tile's results that exist in the line."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        target = _LineInMemory(context, builder, array, *args[1:])
        values = cgutils.unpack_tuple(builder, args[0])
        target.for_each(
            range(tile.rows), 0, lambda at: target.store(target.index(at), values[at], target.count)
        )

    return types.void(tile, array, line), codegen
