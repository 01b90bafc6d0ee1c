"""A filter that slides along a few runs of pixels, each pixel a vector that is loaded only once.

Pixels are found through a table of addresses. One that is padding points to zeros, and a result
that does not exist points to scratch, so that no load or store needs a test.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbaconv.cpu.simd.aliases import Builder, Context, Definition, Signature, Type, Value, Values
from numbaconv.cpu.simd.half import INT32
from numbaconv.cpu.simd.memory import INDEX, Memory, broadcast
from numbaconv.cpu.simd.tile import RegisterTile, multiply_add
from numbaconv.cpu.simd.vector import SimdType


class Term(NamedTuple):
    """`results[result] += run[pixel] * filter[tap]`. A pattern lists those of one run."""

    result: int
    pixel: int
    tap: int


class Line(NamedTuple):
    """Column `j` lies at `address + j * pitch`, if `first <= j < stop`. Those two are in bytes."""

    address: int
    pitch: int
    first: int
    stop: int
    otherwise: int  # the address that stands for any other column


class Lanes(NamedTuple):
    """Some channels of each pixel whose address is in `table[start:]`."""

    like: object  # an array of their dtype
    table: object
    start: int
    channel: int
    size: int


class _Pixels:
    def __init__(self, context: Context, builder: Builder, kind: Type, lanes: Value) -> None:
        like, table, self.start, self.channel, self.size = cgutils.unpack_tuple(builder, lanes)
        self.like, self.table = (
            Memory(context, builder, kind[0], like),
            Memory(context, builder, kind[1], table),
        )

    def load(self, number: int, vector: ir.VectorType) -> Value:
        return self._at(number).load(self.channel, vector, self.size)

    def store(self, number: int, values: Value) -> None:
        self._at(number).store(self.channel, values, self.size)

    def _at(self, number: int) -> Memory:
        return self.like.at_address(self.table.scalar(self.start, INDEX(number)))


def _permuted(builder: Builder, values: Value, picks: Value) -> Value:
    """`values[picks]`, or the values if there are no picks. LLVM makes it one instruction."""
    if not isinstance(picks.type, ir.VectorType):
        return values
    result = values
    for lane in map(INT32, range(values.type.count)):
        value = builder.extract_element(values, builder.extract_element(picks, lane))
        result = builder.insert_element(result, value, lane)
    return result


@intrinsic
def load_picks(_: Context, table: Type, start: Type, shift: Type) -> Definition:
    """A vector of lane numbers: `table[start:] + shift`."""
    picks = SimdType.like(table)

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        lanes = Memory(context, builder, table, args[0]).load(
            args[1], context.get_value_type(picks)
        )
        return builder.add(
            lanes,
            broadcast(
                builder, context.cast(builder, args[2], types.intp, table.dtype), picks.lanes
            ),
        )

    return picks(table, types.intp, types.intp), codegen


def address_lister(columns: Sequence[int]) -> Callable[..., None]:
    @intrinsic
    def list_addresses(
        _: Context, table: Type, start: Type, line: Type, column: Type
    ) -> Definition:
        """Fill `table[start:]` with the addresses of a run's columns, counted from `column`."""

        def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
            given = [*cgutils.unpack_tuple(builder, args[2]), args[3]]
            address, pitch, first, stop, otherwise, origin = (
                broadcast(builder, each, len(columns)) for each in given
            )
            own = builder.add(origin, origin.type(list(columns)))
            exists = builder.and_(
                builder.icmp_signed("<=", first, own), builder.icmp_signed("<", own, stop)
            )
            addresses = builder.select(
                exists, builder.add(address, builder.mul(own, pitch)), otherwise
            )
            Memory(context, builder, table, args[0]).store(args[1], addresses)

        return types.void(table, types.intp, line, types.intp), codegen

    return list_addresses


class Sliding(NamedTuple):
    """For one pattern. A *patch* is a tile with a vector for each result of each run."""

    repeat: Callable
    load_patch: Callable
    store_patch: Callable
    add_filtered: Callable
    add_tap_sums: Callable


def sliding(pattern: Sequence[Term], results: int, runs: int) -> Sliding:
    """A table of pixels has each run's in turn: those that the pattern names, in order."""
    pixels, taps = sorted({term.pixel for term in pattern}), max(term.tap for term in pattern) + 1

    def each_term(
        builder: Builder, source: _Pixels, picks: Value, vector: ir.VectorType
    ) -> Iterator[tuple]:
        """Yield each term's run, its place in the patch, its tap, and its pixel's vector."""
        for number, pixel in enumerate(pixels):
            for run in range(runs):
                values = _permuted(builder, source.load(run * len(pixels) + number, vector), picks)
                for term in pattern:
                    if term.pixel == pixel:
                        yield run, run * results + term.result, term.tap, values

    @intrinsic
    def repeat(_: Context, value: Type) -> Definition:
        """A patch with this vector for each result."""
        patch = RegisterTile(value.dtype, runs * results, 1)
        return patch(value), lambda _, builder, __, args: cgutils.pack_array(
            builder, args * patch.rows
        )

    @intrinsic
    def load_patch(_: Context, like: Type, lanes: Type) -> Definition:
        patch = RegisterTile(like.dtype, runs * results, 1)

        def codegen(
            context: Context, builder: Builder, signature: Signature, args: Values
        ) -> Value:
            source, vector = (
                _Pixels(context, builder, lanes, args[1]),
                context.get_value_type(SimdType.like(like)),
            )
            return cgutils.pack_array(
                builder, [source.load(number, vector) for number in range(patch.rows)]
            )

        return patch(like, lanes), codegen

    @intrinsic
    def store_patch(_: Context, patch: Type, lanes: Type) -> Definition:
        def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
            target = _Pixels(context, builder, lanes, args[1])
            for number, values in enumerate(cgutils.unpack_tuple(builder, args[0])):
                target.store(number, values)

        return types.void(patch, lanes), codegen

    @intrinsic
    def add_filtered(
        _: Context, patch: Type, lanes: Type, picks: Type, weights: Type, start: Type
    ) -> Definition:
        """`patch[result] + pixel[picks] * weights[start:][tap]` for each term."""

        def codegen(
            context: Context, builder: Builder, signature: Signature, args: Values
        ) -> Value:
            sums, vector = cgutils.unpack_tuple(builder, args[0]), args[0].type.element
            row = Memory(context, builder, weights, args[3])
            factors = [
                row.load(builder.add(args[4], INDEX(tap * patch.lanes)), vector)
                for tap in range(taps)
            ]
            for _, result, tap, values in each_term(
                builder, _Pixels(context, builder, lanes, args[1]), args[2], vector
            ):
                sums[result] = multiply_add(builder, values, factors[tap], sums[result])
            return cgutils.pack_array(builder, sums)

        return patch(patch, lanes, picks, weights, types.intp), codegen

    @intrinsic
    def add_tap_sums(
        _: Context, patch: Type, wanted: Type, lanes: Type, picks: Type, totals: Type, start: Type
    ) -> Definition:
        """`totals[start:][tap] += pixel[picks] * patch[result]` for each term.

        `wanted` has a bit for each result whose terms count, or is `None` if all do.
        """

        def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
            gradients, vector = cgutils.unpack_tuple(builder, args[0]), args[0].type.element
            chains = runs if taps <= 4 else 1  # so that no multiply-add waits for the one before
            sums = [[vector([-0.0] * patch.lanes)] * chains for _ in range(taps)]
            source = _Pixels(context, builder, lanes, args[2])
            for run, result, tap, values in each_term(builder, source, args[3], vector):
                before = sums[tap][run % chains]
                after = multiply_add(builder, values, gradients[result], before)
                if wanted != types.none:
                    is_wanted = cgutils.is_true(builder, builder.and_(args[1], INDEX(1 << result)))
                    after = builder.select(is_wanted, after, before)
                sums[tap][run % chains] = after
            row = Memory(context, builder, totals, args[4])
            for tap, own in enumerate(sums):
                row.add(builder.add(args[5], INDEX(tap * patch.lanes)), reduce(builder.fadd, own))

        return types.void(patch, wanted, lanes, picks, totals, types.intp), codegen

    return Sliding(repeat, load_patch, store_patch, add_filtered, add_tap_sums)
