"""All that the kernels need of LLVM IR. `array` is a pointer, or a flat array in shared memory."""

from functools import partial
from typing import Any

from llvmlite import ir

from numbaconv.core.formulas import primitives
from numbaconv.cuda.toolchain import intrinsic, lower_builtin, type_callable, types

INT16, INT32, FLOAT32 = ir.IntType(16), ir.IntType(32), ir.FloatType()
SHORT_FLOATS = types.float16, types.bfloat16


def _value_type(array: Any) -> Any:
    """A 16-bit float is only a way of storing numbers: kernels see it as float32."""
    return types.float32 if array.dtype in SHORT_FLOATS else array.dtype


def _stored_type(context: Any, array: Any) -> ir.Type:
    return INT16 if array.dtype in SHORT_FLOATS else context.get_data_type(array.dtype)


def _address(context: Any, builder: Any, array: Any, args: Any, pointee: ir.Type) -> ir.Value:
    start = args[0]
    if isinstance(array, types.Array):
        start = context.make_array(array)(context, builder, start).data
    start = builder.bitcast(start, _stored_type(context, array).as_pointer())
    return builder.bitcast(builder.gep(start, [args[1]], inbounds=True), pointee.as_pointer())


def _unpack(context: Any, builder: Any, array: Any, stored: ir.Value) -> ir.Value:
    if array.dtype == types.float16:
        convert = ir.FunctionType(FLOAT32, [INT16])
        return builder.asm(convert, "cvt.f32.f16 $0, $1;", "=f,h", [stored], side_effect=False)
    if array.dtype == types.bfloat16:
        return builder.bitcast(builder.shl(builder.zext(stored, INT32), INT32(16)), FLOAT32)
    return context.data_model_manager[array.dtype].from_data(builder, stored)


def _pack(context: Any, builder: Any, array: Any, value: ir.Value, value_type: Any) -> ir.Value:
    value = context.cast(builder, value, value_type, _value_type(array))
    if array.dtype == types.float16:
        convert = ir.FunctionType(INT16, [FLOAT32])
        return builder.asm(convert, "cvt.rn.f16.f32 $0, $1;", "=h,f", [value], side_effect=False)
    if array.dtype == types.bfloat16:  # to nearest, ties to even; sm_75 has no instruction for it
        bits = builder.bitcast(value, INT32)
        odd = builder.and_(builder.lshr(bits, INT32(16)), INT32(1))
        rounded = builder.lshr(builder.add(builder.add(bits, INT32(0x7FFF)), odd), INT32(16))
        is_nan = builder.fcmp_unordered("uno", value, value)
        return builder.trunc(builder.select(is_nan, INT32(0x7FC0), rounded), INT16)
    return context.data_model_manager[array.dtype].as_data(builder, value)


def _load(context: Any, builder: Any, array: Any, *place: ir.Value) -> ir.Value:
    address = _address(context, builder, array, place, _stored_type(context, array))
    return _unpack(context, builder, array, builder.load(address))


def _store(context: Any, builder: Any, array: Any, start: Any, index: Any, *value: Any) -> None:
    stored = _pack(context, builder, array, *value)
    builder.store(stored, _address(context, builder, array, (start, index), stored.type))


@intrinsic
def zero_for(_: Any, array: Any) -> Any:
    """Zero, in the type in which results for this array are summed. A plain 0.0 is float64."""
    kind = _value_type(array)
    return kind(array), lambda context, *_: context.get_constant(kind, 0)


@intrinsic
def like(_: Any, example: Any, value: Any) -> Any:
    """`value` in the type of `example`. Left to itself, Numba would widen both to float64."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
        return context.cast(builder, args[1], value, example)

    return example(example, value), codegen


@intrinsic
def scale_down(_: Any, number: Any, multiplier: Any, shift: Any) -> Any:
    """`number * (2**32 + multiplier) >> (32 + shift)`, unsigned, in three instructions."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
        def emit(text: str, *operands: ir.Value) -> ir.Value:
            return builder.asm(ir.FunctionType(INT32, [INT32] * 2), text, "=r,r,r", operands, False)

        product = builder.add(emit("mul.hi.u32 $0, $1, $2;", *args[:2]), args[0])
        return emit("shr.u32 $0, $1, $2;", product, args[2])

    return types.int32(types.int32, types.int32, types.int32), codegen


@intrinsic
def advance(_: Any, array: Any, count: Any) -> Any:
    """A pointer to `array[count:]`. Constant offsets from it cost no instruction."""
    pointer = types.CPointer(array.dtype)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
        address = _address(context, builder, array, args, INT16)
        return builder.bitcast(address, context.get_value_type(pointer))

    return pointer(array, types.int64), codegen


@intrinsic
def read(_: Any, array: Any, index: Any) -> Any:
    """`array[index]`"""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
        return _load(context, builder, array, *args)

    return _value_type(array)(array, types.int64), codegen


@intrinsic
def write(_: Any, array: Any, index: Any, value: Any) -> Any:
    """`array[index] = value`"""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
        _store(context, builder, array, *args, value)
        return context.get_dummy_value()

    return types.void(array, types.int64, value), codegen


@intrinsic
def read_quad(_: Any, array: Any, index: Any) -> Any:
    """Four consecutive values in one load. `index` must be a multiple of four."""
    quad = types.UniTuple(_value_type(array), 4)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
        vector = ir.VectorType(_stored_type(context, array), 4)
        address = _address(context, builder, array, args, vector)
        stored = builder.load(address, align=min(context.get_abi_sizeof(vector), 16))
        lanes = [builder.extract_element(stored, INT32(lane)) for lane in range(4)]
        return context.make_tuple(
            builder, quad, [_unpack(context, builder, array, x) for x in lanes]
        )

    return quad(array, types.int64), codegen


@intrinsic
def write_quad(_: Any, array: Any, index: Any, quad: Any) -> Any:
    """Four consecutive values, or two, in one store. `index` must be a multiple of their count."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
        stored = ir.VectorType(_stored_type(context, array), len(quad))(ir.Undefined)
        for lane in range(len(quad)):
            value = _pack(context, builder, array, builder.extract_value(args[2], lane), quad.dtype)
            stored = builder.insert_element(stored, value, INT32(lane))
        address = _address(context, builder, array, args, stored.type)
        builder.store(stored, address, align=min(context.get_abi_sizeof(stored.type), 16))
        return context.get_dummy_value()

    return types.void(array, types.int64, quad), codegen


@intrinsic
def read_each(_: Any, example: Any, arrays: Any, index: Any) -> Any:
    """`array[index]` of each array, in the type of `example`."""
    values = types.UniTuple(example, len(arrays)) if len(arrays) else types.Tuple(())

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
        loaded = []
        for number, array in enumerate(arrays):
            value = _load(context, builder, array, builder.extract_value(args[1], number), args[2])
            loaded.append(context.cast(builder, value, _value_type(array), example))
        return context.make_tuple(builder, values, loaded)

    return values(example, arrays, types.int64), codegen


@intrinsic
def write_each(_: Any, arrays: Any, index: Any, values: Any) -> Any:
    """`array[index] = value`, for each pair."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> ir.Value:
        for number, (array, kind) in enumerate(zip(arrays, values, strict=True)):
            start, value = (builder.extract_value(args[place], number) for place in (0, 2))
            _store(context, builder, array, start, args[1], value, kind)
        return context.get_dummy_value()

    return types.void(arrays, types.int64, values), codegen


def _primitive(function: Any, emit: Any, typer: Any, arity: int) -> None:
    type_callable(function)(lambda _: typer)
    lower_builtin(function, *[types.Float] * arity)(
        lambda context, builder, signature, args: emit(builder, *args)
    )


def _zero_where(relation: str, builder: Any, value: ir.Value, gate: ir.Value = None) -> ir.Value:
    zero = value.type(0)
    return builder.select(builder.fcmp_ordered(relation, gate or value, zero), zero, value)


def _square_root(builder: Any, x: ir.Value) -> ir.Value:
    bits, registers = (32, "=f,f") if x.type == FLOAT32 else (64, "=d,d")
    text = f"sqrt.rn.f{bits} $0, $1;"
    return builder.asm(ir.FunctionType(x.type, [x.type]), text, registers, [x], side_effect=False)


_primitive(primitives.positive_part, partial(_zero_where, "<"), lambda x: x, 1)
_primitive(primitives.where_positive, partial(_zero_where, "<="), lambda value, gate: value, 2)
_primitive(primitives.square_root, _square_root, lambda x: x, 1)
