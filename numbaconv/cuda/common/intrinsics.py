"""All that the kernels need of LLVM IR. `array` is a pointer, or a flat array in shared memory.

An intrinsic receives the Numba types of its arguments. It returns its signature, and a function
`codegen` that emits its instructions.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from llvmlite import ir

from numbaconv.core.formulas import primitives
from numbaconv.cuda.common.layout import Tensor
from numbaconv.cuda.runtime.aliases import DeviceFunction, NumbaType
from numbaconv.cuda.runtime.compiler import extending, types

Context: TypeAlias = Any  # Numba's typing context or its target context
Builder: TypeAlias = ir.IRBuilder
Values = Sequence[ir.Value]
Overload = tuple[Any, Callable]  # a signature and its `codegen`

intrinsic = extending.intrinsic
INT16, INT32, INT64, FLOAT32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
SHORT_FLOATS = types.float16, types.bfloat16
REGISTERS = {"i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d"}  # in inline assembly


def _value_type(array: NumbaType) -> NumbaType:
    """A 16-bit float is only a way of storing numbers: kernels see it as float32."""
    return types.float32 if array.dtype in SHORT_FLOATS else array.dtype


def _stored_type(context: Context, array: NumbaType) -> ir.Type:
    return INT16 if array.dtype in SHORT_FLOATS else context.get_data_type(array.dtype)


def _address(
    context: Context, builder: Builder, array: NumbaType, args: Values, pointee: ir.Type
) -> ir.Value:
    start = args[0]
    if isinstance(array, types.Array):
        start = context.make_array(array)(context, builder, start).data
    start = builder.bitcast(start, _stored_type(context, array).as_pointer())
    return builder.bitcast(builder.gep(start, [args[1]], inbounds=True), pointee.as_pointer())


def _unpack(context: Context, builder: Builder, array: NumbaType, stored: ir.Value) -> ir.Value:
    if array.dtype == types.float16:
        convert = ir.FunctionType(FLOAT32, [INT16])
        return builder.asm(convert, "cvt.f32.f16 $0, $1;", "=f,h", [stored], side_effect=False)
    if array.dtype == types.bfloat16:
        return builder.bitcast(builder.shl(builder.zext(stored, INT32), INT32(16)), FLOAT32)
    return context.data_model_manager[array.dtype].from_data(builder, stored)


def _pack(
    context: Context, builder: Builder, array: NumbaType, value: ir.Value, kind: NumbaType
) -> ir.Value:
    value = context.cast(builder, value, kind, _value_type(array))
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


def _load(context: Context, builder: Builder, array: NumbaType, *place: ir.Value) -> ir.Value:
    address = _address(context, builder, array, place, _stored_type(context, array))
    return _unpack(context, builder, array, builder.load(address))


def _load_vec4(context: Context, builder: Builder, array: NumbaType, *place: ir.Value) -> ir.Value:
    vector = ir.VectorType(_stored_type(context, array), 4)
    address = _address(context, builder, array, place, vector)
    stored = builder.load(address, align=min(context.get_abi_sizeof(vector), 16))
    lanes = [builder.extract_element(stored, INT32(lane)) for lane in range(4)]
    values = [_unpack(context, builder, array, lane) for lane in lanes]
    return context.make_tuple(builder, types.UniTuple(_value_type(array), 4), values)


def _store(
    context: Context, builder: Builder, array: NumbaType, args: Values, kind: NumbaType
) -> ir.Value:
    """`args` are the array, the index, and a value of the type `kind`."""
    stored = _pack(context, builder, array, args[2], kind)
    builder.store(stored, _address(context, builder, array, args, stored.type))
    return context.get_dummy_value()


@intrinsic
def is_given(_: Context, pointer: NumbaType) -> Overload:
    """Whether an optional array is there: whether its pointer is not null."""

    def codegen(context: Context, builder: Builder, _: object, args: Values) -> ir.Value:
        return builder.icmp_unsigned("!=", args[0], args[0].type(None))

    return types.boolean(pointer), codegen


@intrinsic
def zero_for(_: Context, array: NumbaType) -> Overload:
    """Zero, in the type in which results for this array are summed. A plain 0.0 is float64."""
    kind = _value_type(array)
    return kind(array), lambda context, *_: context.get_constant(kind, 0)


@intrinsic
def like(_: Context, example: NumbaType, value: NumbaType) -> Overload:
    """`value` in the type of `example`. Left to itself, Numba would widen both to float64."""

    def codegen(context: Context, builder: Builder, _: object, args: Values) -> ir.Value:
        return context.cast(builder, args[1], value, example)

    return example(example, value), codegen


@intrinsic
def scale_down(_: Context, number: NumbaType, multiplier: NumbaType, shift: NumbaType) -> Overload:
    """`number * (2**32 + multiplier) >> (32 + shift)`, unsigned, in three instructions."""

    def codegen(context: Context, builder: Builder, _: object, args: Values) -> ir.Value:
        def emit(text: str, *operands: ir.Value) -> ir.Value:
            return builder.asm(ir.FunctionType(INT32, [INT32] * 2), text, "=r,r,r", operands, False)

        product = builder.add(emit("mul.hi.u32 $0, $1, $2;", *args[:2]), args[0])
        return emit("shr.u32 $0, $1, $2;", product, args[2])

    return types.int32(types.int32, types.int32, types.int32), codegen


@intrinsic
def advance(_: Context, array: NumbaType, count: NumbaType) -> Overload:
    """A pointer to `array[count:]`. Constant offsets from it cost no instruction."""
    pointer = types.CPointer(array.dtype)

    def codegen(context: Context, builder: Builder, _: object, args: Values) -> ir.Value:
        address = _address(context, builder, array, args, INT16)
        return builder.bitcast(address, context.get_value_type(pointer))

    return pointer(array, types.int64), codegen


@intrinsic
def read(_: Context, array: NumbaType, index: NumbaType) -> Overload:
    """`array[index]`"""

    def codegen(context: Context, builder: Builder, _: object, args: Values) -> ir.Value:
        return _load(context, builder, array, *args)

    return _value_type(array)(array, types.int64), codegen


@intrinsic
def write(_: Context, array: NumbaType, index: NumbaType, value: NumbaType) -> Overload:
    """`array[index] = value`"""

    def codegen(context: Context, builder: Builder, _: object, args: Values) -> ir.Value:
        return _store(context, builder, array, args, value)

    return types.void(array, types.int64, value), codegen


@intrinsic
def read_vec4(_: Context, array: NumbaType, index: NumbaType) -> Overload:
    """Four consecutive values in one load. `index` must be a multiple of four."""

    def codegen(context: Context, builder: Builder, _: object, args: Values) -> ir.Value:
        return _load_vec4(context, builder, array, *args)

    return types.UniTuple(_value_type(array), 4)(array, types.int64), codegen


@intrinsic
def write_vec4(_: Context, array: NumbaType, index: NumbaType, vec4: NumbaType) -> Overload:
    """Four consecutive values, or two, in one store. `index` must be a multiple of their count."""

    def codegen(context: Context, builder: Builder, _: object, args: Values) -> ir.Value:
        stored = ir.VectorType(_stored_type(context, array), len(vec4))(ir.Undefined)
        for lane in range(len(vec4)):
            value = _pack(context, builder, array, builder.extract_value(args[2], lane), vec4.dtype)
            stored = builder.insert_element(stored, value, INT32(lane))
        address = _address(context, builder, array, args, stored.type)
        builder.store(stored, address, align=min(context.get_abi_sizeof(stored.type), 16))
        return context.get_dummy_value()

    return types.void(array, types.int64, vec4), codegen


@intrinsic
def read_each(_: Context, example: NumbaType, arrays: NumbaType, index: NumbaType) -> Overload:
    """`array[index]` of each array, in the type of `example`."""
    values = types.UniTuple(example, len(arrays)) if len(arrays) else types.Tuple(())

    def codegen(context: Context, builder: Builder, _: object, args: Values) -> ir.Value:
        loaded = []
        for number, array in enumerate(arrays):
            value = _load(context, builder, array, builder.extract_value(args[1], number), args[2])
            loaded.append(context.cast(builder, value, _value_type(array), example))
        return context.make_tuple(builder, values, loaded)

    return values(example, arrays, types.int64), codegen


@intrinsic
def write_each(_: Context, arrays: NumbaType, index: NumbaType, values: NumbaType) -> Overload:
    """`array[index] = value`, for each pair."""

    def codegen(context: Context, builder: Builder, _: object, args: Values) -> ir.Value:
        for number, (array, kind) in enumerate(zip(arrays, values, strict=True)):
            start, value = (builder.extract_value(args[place], number) for place in (0, 2))
            _store(context, builder, array, (start, args[1], value), kind)
        return context.get_dummy_value()

    return types.void(arrays, types.int64, values), codegen


def _pure_asm(builder: Builder, text: str, constraints: str, *operands: ir.Value) -> ir.Value:
    """An instruction that the compiler may merge with its equal. Its type is its last operand's."""
    kind = ir.FunctionType(operands[-1].type, [each.type for each in operands])
    return builder.call(ir.InlineAsm(kind, text, constraints), operands, attrs=("readnone",))


@intrinsic
def advance_by_steps(_: Context, array: NumbaType, count: NumbaType, step: NumbaType) -> Overload:
    """`advance(array, count * step)`: one instruction, if `count` is a small constant."""

    def codegen(context: Context, builder: Builder, _: object, args: Values) -> ir.Value:
        size = builder.mul(args[1], INT32(context.get_abi_sizeof(_stored_type(context, array))))
        start, text = builder.ptrtoint(args[0], INT64), "mad.wide.s32 $0, $1, $2, $3;"
        moved = _pure_asm(builder, text, "=l,r,r,l", args[2], size, start)
        moved = builder.select(builder.icmp_signed("==", size, INT32(0)), start, moved)
        return builder.inttoptr(moved, args[0].type)

    return array(array, types.int32, types.int32), codegen


@intrinsic
def read_if_below(
    _: Context, number: NumbaType, limit: NumbaType, pointer: NumbaType, other: NumbaType
) -> Overload:
    """`like(other, pointer[0]) if 0 <= number < limit else other`, with no branch.

    The array is in global memory, and the kernel does not write it. This takes the two numbers
    since NVVM cannot pass a predicate to inline assembly.
    """

    def codegen(context: Context, builder: Builder, _: object, args: Values) -> ir.Value:
        stored = _pack(context, builder, pointer, args[3], other)
        kind, bits = stored.type, 8 * context.get_abi_sizeof(stored.type)
        stored = builder.zext(stored, INT16) if bits == 8 else stored  # the smallest register
        register = REGISTERS[str(stored.type)]
        text = (
            "{.reg .pred p; setp.lt.u32 p, $1, $2; "
            f"@!p mov.b{max(bits, 16)} $0, $4; @p ld.global.nc.b{bits} $0, [$3];}}"
        )
        operands = *args[:2], builder.ptrtoint(args[2], INT64), stored
        stored = _pure_asm(builder, text, f"=&{register},r,r,l,{register}", *operands)
        stored = builder.trunc(stored, kind) if bits == 8 else stored
        value = _unpack(context, builder, pointer, stored)
        return context.cast(builder, value, _value_type(pointer), other)

    return other(types.int32, types.int32, pointer, other), codegen


Case = tuple[int, ...]  # the indices of one turn of a loop


class _Callee:
    """A device function, typed for the indices of a case followed by some other arguments."""

    def __init__(self, typing: Context, function: DeviceFunction, case: Case, *rest: NumbaType):
        self.kind, arguments = typing.resolve_value_type(function), (types.int64,) * len(case)
        self.signature = typing.resolve_function_type(self.kind, arguments + rest, {})

    def call(self, context: Context, builder: Builder, case: Case, *rest: ir.Value) -> ir.Value:
        return context.get_function(self.kind, self.signature)(builder, [*map(INT64, case), *rest])


def _items(builder: Builder, values: ir.Value) -> list[ir.Value]:
    return [builder.extract_value(values, place) for place in range(len(values.type.elements))]


def unrolled(cases: Sequence[Case], body: DeviceFunction) -> DeviceFunction:
    """A function of `*arguments` that runs this loop as straight-line code:

        for case in cases:
            body(*case, *arguments)

    A local array stays in registers only if every index into it is a constant. Numba has no
    `#pragma unroll`, and the compiler unrolls only short loops by itself.
    """

    @intrinsic
    def loop(typing: Context, *arguments: NumbaType) -> Overload:
        callee = _Callee(typing, body, cases[0], *arguments)

        def codegen(context: Context, builder: Builder, _: object, args: Values) -> ir.Value:
            values = _items(builder, args[0])
            for case in cases:
                callee.call(context, builder, case, *values)
            return context.get_dummy_value()

        return types.void(types.StarArgTuple.from_types(arguments)), codegen

    return loop


def unrolled_nest(
    cases: Mapping[Case, Sequence[Case]], fetch: DeviceFunction, use: DeviceFunction
) -> DeviceFunction:
    """The same for two loops. It is a function of two tuples, `source` and `state`:

    for outer in cases:
        value = fetch(*outer, *source)
        for inner in cases[outer]:
            use(*inner, value, *state)
    """

    @intrinsic
    def nest(typing: Context, source: NumbaType, state: NumbaType) -> Overload:
        first = next(iter(cases))
        fetcher = _Callee(typing, fetch, first, *source)
        user = _Callee(typing, use, cases[first][0], fetcher.signature.return_type, *state)

        def codegen(context: Context, builder: Builder, _: object, args: Values) -> ir.Value:
            source_values, state_values = (_items(builder, each) for each in args)
            for outer, inners in cases.items():
                value = fetcher.call(context, builder, outer, *source_values)
                for inner in inners:
                    user.call(context, builder, inner, value, *state_values)
            return context.get_dummy_value()

        return types.void(source, state), codegen

    return nest


def _offset(
    context: Context, builder: Builder, steps: ir.Value, index: ir.Value, kind: NumbaType
) -> ir.Value:
    """The sum of `index[axis] * steps[axis]`, in as many bits as the steps have."""
    if isinstance(kind, types.Integer):
        index, kind = context.make_tuple(builder, types.Tuple([kind]), [index]), [kind]
    offset = steps.type.element(0)
    for axis, part in enumerate(kind):
        position = builder.extract_value(index, axis)
        if isinstance(part, types.SliceType):
            position, part = builder.extract_value(position, 0), types.intp  # its start
        position = context.cast(builder, position, part, types.Integer(f"int{offset.type.width}"))
        offset = builder.add(offset, builder.mul(position, builder.extract_value(steps, axis)))
    return builder.zext(offset, INT64)


def _members(builder: Builder, tensor: ir.Value) -> Tensor:
    return Tensor(*(builder.extract_value(tensor, place) for place in range(len(Tensor._fields))))


def _is_tensor(kind: NumbaType) -> bool:
    return getattr(kind, "instance_class", None) is Tensor


@extending.type_callable(operator.getitem)
def _type_tensor_read(_: Context) -> Callable:
    def result_type(tensor: NumbaType, index: NumbaType) -> NumbaType:
        if not _is_tensor(tensor):
            return None
        is_vec4 = isinstance(index, types.BaseTuple) and isinstance(index[-1], types.SliceType)
        return types.UniTuple(Tensor(*tensor).zero, 4) if is_vec4 else Tensor(*tensor).zero

    return result_type


@extending.type_callable(operator.setitem)
def _type_tensor_write(_: Context) -> Callable:
    return lambda tensor, index, value: types.void if _is_tensor(tensor) else None


@extending.lower_builtin(operator.getitem, types.NamedTuple, types.Integer)
@extending.lower_builtin(operator.getitem, types.NamedTuple, types.BaseTuple)
def _read_tensor(context: Context, builder: Builder, signature: Any, args: Values) -> ir.Value:
    """`tensor[index]`"""
    array, tensor = Tensor(*signature.args[0]).data, _members(builder, args[0])
    offset = _offset(context, builder, tensor.steps, args[1], signature.args[1])
    if isinstance(signature.return_type, types.UniTuple):
        return _load_vec4(context, builder, array, tensor.data, offset)
    value = _load(context, builder, array, tensor.data, offset)
    return context.cast(builder, value, _value_type(array), signature.return_type)


@extending.lower_builtin(operator.setitem, types.NamedTuple, types.BaseTuple, types.Any)
def _write_tensor(context: Context, builder: Builder, signature: Any, args: Values) -> ir.Value:
    """`tensor[index] = value`"""
    array, tensor = Tensor(*signature.args[0]).data, _members(builder, args[0])
    offset = _offset(context, builder, tensor.steps, args[1], signature.args[1])
    return _store(context, builder, array, (tensor.data, offset, args[2]), signature.args[2])


@intrinsic
def index_at(_: Context, tensor: NumbaType, offset: NumbaType) -> Overload:
    """The index of the element that lies at `offset` in a tensor's memory.

    A thread whose number is that offset has its neighbours' elements beside its own, in either
    memory order. So a warp's stores coalesce.
    """
    kind = Tensor(*tensor).shape

    def codegen(context: Context, builder: Builder, _: object, args: Values) -> ir.Value:
        members, index = _members(builder, args[0]), []
        for axis in range(len(kind)):
            position = builder.udiv(args[1], builder.extract_value(members.steps, axis))
            length = builder.extract_value(members.shape, axis)
            index.append(builder.urem(position, length) if axis else position)
        return context.make_tuple(builder, kind, index)

    return kind(tensor, types.int64), codegen


def _primitive(function: Callable, emit: Callable, typer: Callable, arity: int) -> None:
    extending.type_callable(function)(lambda _: typer)
    extending.lower_builtin(function, *[types.Float] * arity)(
        lambda context, builder, signature, args: emit(builder, *args)
    )


def _zero_where(relation: str, builder: Builder, *args: ir.Value) -> ir.Value:
    """The first argument, or zero if the last one has that relation to zero."""
    value, gate = args[0], args[-1]
    return builder.select(builder.fcmp_ordered(relation, gate, gate.type(0)), value.type(0), value)


def _square_root(builder: Builder, x: ir.Value) -> ir.Value:
    bits, registers = (32, "=f,f") if x.type == FLOAT32 else (64, "=d,d")
    text = f"sqrt.rn.f{bits} $0, $1;"
    return builder.asm(ir.FunctionType(x.type, [x.type]), text, registers, [x], side_effect=False)


_primitive(primitives.positive_part, partial(_zero_where, "<"), lambda x: x, 1)
_primitive(primitives.where_positive, partial(_zero_where, "<="), lambda value, gate: value, 2)
_primitive(primitives.square_root, _square_root, lambda x: x, 1)
