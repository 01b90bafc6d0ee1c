"""A tile of sums that lives in vector registers.

Row `i` of a tile belongs to entry `first + i` of an offset table. Rows past the table's end repeat
its last entry: they compute and store the same values again, so a ragged tile needs no branch.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from numbaconv.cpu.simd import target
from numbaconv.cpu.simd.aliases import Builder, Context, Definition, Signature, Type, Value, Values
from numbaconv.cpu.simd.memory import INDEX, Memory, broadcast, call, minimum, suffix
from numbaconv.cpu.simd.target import lanes, tile_height
from numbaconv.cpu.simd.vector import clamp


class RegisterTile(types.Type):
    def __init__(self, dtype: Type, rows: int, vectors: int) -> None:
        self.dtype, self.rows, self.vectors = dtype, rows, vectors
        self.lanes = lanes(dtype.bitwidth // 8)
        super().__init__(f"RegisterTile({dtype}, {rows}x{vectors}x{self.lanes})")


@register_model(RegisterTile)
class RegisterTileModel(models.PrimitiveModel):
    def __init__(self, manager: Context, tile: RegisterTile) -> None:
        vector = ir.VectorType(manager.lookup(tile.dtype).get_value_type(), tile.lanes)
        super().__init__(manager, tile, ir.ArrayType(vector, tile.rows * tile.vectors))


def _row_offsets(tile: RegisterTile, table: Memory, first: Value) -> list[Value]:
    builder = table.builder
    last = builder.sub(table.array.nitems, INDEX(1))
    rows = (builder.add(first, INDEX(row)) for row in range(tile.rows))
    return [table.scalar(minimum(builder, row, last)) for row in rows]


def _slots(tile: RegisterTile, builder: Builder, starts: list[Value]) -> list[Value]:
    """The index in memory of each vector of the rows that begin at `starts`."""
    columns = range(0, tile.vectors * tile.lanes, tile.lanes)
    return [builder.add(start, INDEX(column)) for start in starts for column in columns]


def multiply_add(builder: Builder, left: Value, right: Value, sums: Value) -> Value:
    result = call(builder, f"llvm.fmuladd.{suffix(sums.type)}", sums.type, left, right, sums)
    if target.TARGET.registers < 32:
        # Pin it here. LLVM would rather load every factor first, and then runs out of registers.
        signature = ir.FunctionType(ir.VoidType(), [], var_arg=True)
        use = cgutils.get_or_insert_function(builder.module, signature, "llvm.fake.use")
        builder.call(use, [result])
    return result


class _BFloatType(ir.Type):
    """llvmlite has no name for it."""

    def _to_string(self) -> str:
        return "bfloat"


def _add_pair_products(builder: Builder, left: Value, right: Value, sums: Value) -> Value:
    """`vdpbf16ps`. It takes a subnormal number as zero."""
    pairs = (builder.bitcast(each, BFLOATS) for each in (left, right))
    return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *pairs)


BFLOATS = ir.VectorType(_BFloatType(), 32)


def add_terms(builder: Builder, sums: Value, terms: list[Value]) -> Value:
    for slot, term in enumerate(terms):
        total = builder.fadd(builder.extract_value(sums, slot), term)
        sums = builder.insert_value(sums, total, slot)
    return sums


@intrinsic(prefer_literal=True)
def zeros(_: Context, like: Type, vectors: Type, rows: Type) -> Definition:
    """A tile of zeros with the element type of `like`, and at most so many rows: two constants."""
    width = vectors.literal_value
    tile = RegisterTile(like.dtype, min(tile_height(width), rows.literal_value), width)
    return tile(like, vectors, rows), lambda context, *_: context.get_value_type(tile)(None)


@intrinsic
def shape_of(_: Context, tile: Type) -> Definition:
    """The tile's numbers of rows and columns."""
    shape = ir.Constant.literal_array([INDEX(tile.rows), INDEX(tile.vectors * tile.lanes)])
    return types.UniTuple(types.intp, 2)(tile), lambda *_: shape


@intrinsic
def add_outer(
    _: Context,
    tile: Type,
    a: Type,
    rows: Type,
    first: Type,
    a_offset: Type,
    b: Type,
    b_offset: Type,
    holds_pairs: Type = None,
) -> Definition:
    """`tile[i, :] + a[rows[first + i] + a_offset] * b[b_offset:]`, for every row `i`."""
    add = _add_pair_products if isinstance(holds_pairs, types.Boolean) else multiply_add

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        sums, vector = args[0], args[0].type.element
        a_memory, b_memory = (Memory(context, builder, *x) for x in ((a, args[1]), (b, args[5])))
        b_row = [b_memory.load(index, vector) for index in _slots(tile, builder, [args[6]])]
        offsets = _row_offsets(tile, Memory(context, builder, rows, args[2]), args[3])
        for row, offset in enumerate(offsets):
            factor = broadcast(builder, a_memory.scalar(offset, args[4]), tile.lanes)
            for slot, b_vector in enumerate(b_row, row * tile.vectors):
                total = add(builder, factor, b_vector, builder.extract_value(sums, slot))
                sums = builder.insert_value(sums, total, slot)
        return sums

    return tile(
        tile, a, rows, types.intp, types.intp, b, types.intp, holds_pairs or types.Omitted(None)
    ), codegen


@intrinsic
def add_products(
    _: Context,
    tile: Type,
    a: Type,
    rows: Type,
    first: Type,
    offset: Type,
    factors: Type,
    count: Type,
) -> Definition:
    """`tile[i] + a[rows[first + i] + offset:][:count] * factors`, in a tile one vector wide."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        sums, vector, memory = args[0], args[0].type.element, Memory(context, builder, a, args[1])
        starts = _row_offsets(tile, Memory(context, builder, rows, args[2]), args[3])
        for row, start in enumerate(starts):
            values = memory.load(builder.add(start, args[4]), vector, args[6])
            total = multiply_add(builder, values, args[5], builder.extract_value(sums, row))
            sums = builder.insert_value(sums, total, row)
        return sums

    return tile(tile, a, rows, types.intp, types.intp, factors, types.intp), codegen


@intrinsic
def add_row(_: Context, tile: Type, row: Type) -> Definition:
    """`tile[i, :] + row`, for every row `i`."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        memory, vector = Memory(context, builder, row, args[1]), args[0].type.element
        terms = [memory.load(index, vector) for index in _slots(tile, builder, [INDEX(0)])]
        return add_terms(builder, args[0], terms * tile.rows)

    return tile(tile, row), codegen


def _open_rows(
    context: Context, builder: Builder, signature: Signature, args: Values
) -> tuple[Memory, Values]:
    """For the arguments `(tile, c, rows, first)`: `c`, and where each vector lies in it."""
    tile, c, rows, _ = signature.args
    offsets = _row_offsets(tile, Memory(context, builder, rows, args[2]), args[3])
    return Memory(context, builder, c, args[1]), _slots(tile, builder, offsets)


@intrinsic
def add_rows(_: Context, tile: Type, c: Type, rows: Type, first: Type) -> Definition:
    """`tile[i, :] + c[rows[first + i]:]`, for every row `i`."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        memory, slots = _open_rows(context, builder, signature, args)
        return add_terms(
            builder, args[0], [memory.load(index, args[0].type.element) for index in slots]
        )

    return tile(tile, c, rows, types.intp), codegen


@intrinsic
def add_row_or_rows(
    _: Context, tile: Type, row: Type, c: Type, rows: Type, first: Type
) -> Definition:
    """`add_row` or, if that row is empty, `add_rows`. A branch would make LLVM spill the terms."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        one, each = Memory(context, builder, row, args[1]), Memory(context, builder, c, args[2])
        has_row, terms = cgutils.is_true(builder, one.array.nitems), []
        if context.enable_boundscheck:  # the loads below cannot be checked; the store to `c` is
            with builder.if_then(has_row):
                one.checked(INDEX(0), INDEX(tile.vectors * tile.lanes), one.element)
        for offset in _row_offsets(tile, Memory(context, builder, rows, args[3]), args[4]):
            pointers = one.pointer(INDEX(0), one.element), each.pointer(offset, each.element)
            own = each.at_address(builder.ptrtoint(builder.select(has_row, *pointers), INDEX))
            terms += [
                own.load(index, args[0].type.element) for index in _slots(tile, builder, [INDEX(0)])
            ]
        return add_terms(builder, args[0], terms)

    return tile(tile, row, c, rows, types.intp), codegen


@intrinsic
def rectified(_: Context, tile: Type, ceiling: Type) -> Definition:
    """`min(max(tile, 0), ceiling)`. A NaN stays one."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        high = broadcast(builder, context.cast(builder, args[1], ceiling, tile.dtype), tile.lanes)
        vectors = cgutils.unpack_tuple(builder, args[0])
        zero = high.type(None)
        return cgutils.pack_array(builder, [clamp(builder, each, zero, high) for each in vectors])

    return tile(tile, ceiling), codegen


@intrinsic
def store_rows(_: Context, tile: Type, c: Type, rows: Type, first: Type) -> Definition:
    """`c[rows[first + i]:] = tile[i, :]`, for every row `i`."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        memory, slots = _open_rows(context, builder, signature, args)
        for slot, index in enumerate(slots):
            memory.store(index, builder.extract_value(args[0], slot))

    return types.void(tile, c, rows, types.intp), codegen


@intrinsic
def add_rows_to(_: Context, tile: Type, totals: Type, start: Type, step: Type) -> Definition:
    """`totals[start + i * step:] += tile[i, :]` for every row `i`, in the precision of `totals`."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        memory = Memory(context, builder, totals, args[1])
        starts = [
            builder.add(args[2], builder.mul(args[3], INDEX(row))) for row in range(tile.rows)
        ]
        for slot, index in enumerate(_slots(tile, builder, starts)):
            memory.add(index, builder.extract_value(args[0], slot))

    return types.void(tile, totals, types.intp, types.intp), codegen
