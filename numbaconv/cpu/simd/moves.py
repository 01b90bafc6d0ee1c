"""Vector copies, and the transposition of a square of `lanes` by `lanes` values in registers.

A square's rows lie either a fixed step apart, or at the offsets in a table.
"""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numbaconv.cpu.simd.aliases import Builder, Context, Definition, Signature, Type, Value, Values
from numbaconv.cpu.simd.half import INT32
from numbaconv.cpu.simd.memory import INDEX, Memory, broadcast, minimum
from numbaconv.cpu.simd.target import lanes
from numbaconv.cpu.simd.tile import RegisterTile


def _row_offset(context: Context, builder: Builder, kind: Type, rows: Value, row: Value) -> Value:
    if isinstance(kind, types.Array):
        return Memory(context, builder, kind, rows).scalar(row)
    return builder.mul(rows, row)


@intrinsic
def copy_vector(
    _: Context, like: Type, source: Type, start: Type, target: Type, target_start: Type, count: Type
) -> Definition:
    """Copy `count` values, at most a vector of the element type of `like`."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        vector = context.get_value_type(RegisterTile(like.dtype, 1, 1)).element
        values = Memory(context, builder, source, args[1]).load(args[2], vector, args[5])
        Memory(context, builder, target, args[3]).store(args[4], values, args[5])

    return types.void(like, source, types.intp, target, types.intp, types.intp), codegen


@intrinsic
def load_square(
    _: Context, like: Type, array: Type, start: Type, rows: Type, height: Type, width: Type
) -> Definition:
    """Load `height` rows of `width` values, in the element type of `like`."""
    square = RegisterTile(like.dtype, lanes(like.dtype.bitwidth // 8), 1)

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        memory = Memory(context, builder, array, args[1])
        values = context.get_value_type(square)(ir.Undefined)
        last = builder.sub(args[4], INDEX(1))
        for row in range(square.rows):
            clamped = minimum(builder, INDEX(row), last)
            index = builder.add(args[2], _row_offset(context, builder, rows, args[3], clamped))
            vector = memory.load(index, values.type.element, args[5])
            values = builder.insert_value(values, vector, row)
        return values

    return square(like, array, types.intp, rows, types.intp, types.intp), codegen


@intrinsic
def store_square(
    _: Context, square: Type, array: Type, start: Type, rows: Type, height: Type, width: Type
) -> Definition:
    """Store the first `width` values of the first `height` rows."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        memory = Memory(context, builder, array, args[1])
        done = builder.append_basic_block("stored")
        for row in range(square.rows):
            index = builder.add(args[2], _row_offset(context, builder, rows, args[3], INDEX(row)))
            memory.store(index, builder.extract_value(args[0], row), args[5])
            more = builder.append_basic_block("next_row")
            builder.cbranch(builder.icmp_signed("<", INDEX(row + 1), args[4]), more, done)
            builder.position_at_end(more)
        builder.branch(done)
        builder.position_at_end(done)

    return types.void(square, array, types.intp, rows, types.intp, types.intp), codegen


@intrinsic
def transpose(_: Context, square: Type) -> Definition:
    """Transpose by interleaving each row `i` with row `i + size / 2`, `log2(size)` times over."""
    size, middle = square.rows, square.rows // 2

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        order = [lane + side for lane in range(size) for side in (0, size)]
        halves = [ir.VectorType(INT32, size)(picks) for picks in (order[:size], order[size:])]
        rows = [builder.extract_value(args[0], row) for row in range(size)]
        for _ in range(middle.bit_length()):
            pairs = zip(rows[:middle], rows[middle:], strict=True)
            rows = [builder.shuffle_vector(*pair, picks) for pair in pairs for picks in halves]
        values = args[0]
        for row, vector in enumerate(rows):
            values = builder.insert_value(values, vector, row)
        return values

    return square(square), codegen


@intrinsic
def copy_shifted(
    _: Context, table: Type, start: Type, target: Type, count: Type, shift: Type
) -> Definition:
    """`table[target:][:count] = table[start:][:count] + shift`, for at most a vector of int64."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        memory = Memory(context, builder, table, args[0])
        shifts = broadcast(builder, args[4], lanes(8))
        values = memory.load(args[1], shifts.type, args[3])
        memory.store(args[2], builder.add(values, shifts), args[3])

    return types.void(table, *[types.intp] * 4), codegen


@intrinsic
def clear_vector(_: Context, array: Type, start: Type, count: Type) -> Definition:
    """`array[start:][:count] = 0`, for at most a vector."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        vector = context.get_value_type(RegisterTile(array.dtype, 1, 1)).element
        Memory(context, builder, array, args[0]).store(args[1], vector(None), args[2])

    return types.void(array, types.intp, types.intp), codegen
