"""A vector as a Python value. Arithmetic and comparisons work on it, also beside a number."""

import operator
from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from numbaconv.core.formulas import primitives
from numbaconv.cpu.simd.aliases import Builder, Context, Definition, Signature, Type, Value, Values
from numbaconv.cpu.simd.memory import INDEX, Memory, broadcast, call, lane_mask, suffix
from numbaconv.cpu.simd.target import lanes

FUSABLE = ("contract",)  # a product and a sum may become one instruction; NaNs keep their meaning


class SimdType(types.Type):
    def __init__(self, dtype: Type, count: int) -> None:
        self.dtype, self.lanes = dtype, count
        super().__init__(f"SimdType({dtype}, {count})")

    @classmethod
    def like(cls, example: Type) -> "SimdType":
        """The type of a vector, or one register of an array's elements."""
        if isinstance(example, SimdType):
            return example
        return cls(example.dtype, lanes(example.dtype.bitwidth // 8))


@register_model(SimdType)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Context, vector: SimdType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def define(
    function: Callable[..., object], emit: Callable[..., Value], arity: int = 2, result: Type = None
) -> None:
    """Make `function` work on vectors, through `emit(builder, *vectors)`."""

    def vector_among(operands: Sequence[Type]) -> Type:
        return next((each for each in operands if isinstance(each, SimdType)), None)

    def result_type(*operands: Type) -> SimdType | None:
        vector = vector_among(operands)
        return vector and SimdType(result or vector.dtype, vector.lanes)

    def lower(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        vector = vector_among(signature.args)
        operands = [
            value
            if kind == vector
            else broadcast(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)
            for value, kind in zip(args, signature.args, strict=True)
        ]
        return emit(builder, *operands)

    if arity == 3:
        type_callable(function)(lambda _: lambda first, second, third: result_type(first))
        for others in types.Number, SimdType:
            lower_builtin(function, SimdType, others, others)(lower)
        return
    if arity == 1:
        type_callable(function)(lambda _: lambda only: result_type(only))
        lower_builtin(function, SimdType)(lower)
        return
    type_callable(function)(lambda _: lambda left, right: result_type(left, right))
    for kinds in ((SimdType, SimdType), (SimdType, types.Number), (types.Number, SimdType)):
        lower_builtin(function, *kinds)(lower)


def _zero_where(builder: Builder, value: Value, gate: Value, relation: str) -> Value:
    zero = value.type(None)
    return builder.select(builder.fcmp_ordered(relation, gate, zero), zero, value)


def positive_part(builder: Builder, x: Value) -> Value:
    return _zero_where(builder, x, x, "<")


def where_positive(builder: Builder, value: Value, gate: Value) -> Value:
    return _zero_where(builder, value, gate, "<=")


def _differ(builder: Builder, left: Value, right: Value) -> Value:
    is_integer = isinstance(left.type.element, ir.IntType)
    return (builder.icmp_unsigned if is_integer else builder.fcmp_unordered)("!=", left, right)


def absolute(builder: Builder, x: Value) -> Value:
    return call(builder, f"llvm.fabs.{suffix(x.type)}", x.type, x)


def clamp(builder: Builder, x: Value, low: Value, high: Value) -> Value:
    x = builder.select(builder.fcmp_ordered("<", x, low), low, x)
    return builder.select(builder.fcmp_ordered(">", x, high), high, x)


for _plus in (operator.add, operator.iadd):
    define(_plus, lambda builder, *pair: builder.fadd(*pair, flags=FUSABLE))
define(operator.sub, lambda builder, *pair: builder.fsub(*pair, flags=FUSABLE))
define(operator.mul, lambda builder, *pair: builder.fmul(*pair, flags=FUSABLE))
define(operator.truediv, lambda builder, *pair: builder.fdiv(*pair))
define(operator.and_, lambda builder, *pair: builder.and_(*pair))
define(operator.lshift, lambda builder, *pair: builder.shl(*pair))
define(operator.or_, lambda builder, *pair: builder.or_(*pair))
define(operator.lt, lambda builder, *pair: builder.fcmp_ordered("<", *pair), 2, types.boolean)
define(operator.gt, lambda builder, *pair: builder.fcmp_ordered(">", *pair), 2, types.boolean)
define(operator.eq, lambda builder, *pair: builder.fcmp_ordered("==", *pair), 2, types.boolean)
define(operator.ne, _differ, 2, types.boolean)
define(operator.neg, lambda builder, x: builder.fneg(x), 1)
define(abs, absolute, 1)
define(primitives.clamp, clamp, 3)
define(primitives.where_positive, where_positive)
define(primitives.positive_part, positive_part, 1)
define(
    primitives.square_root,
    lambda builder, x: call(builder, f"llvm.sqrt.{suffix(x.type)}", x.type, x),
    1,
)


@intrinsic
def load_each(_: Context, like: Type, arrays: Type, start: Type, count: Type) -> Definition:
    """`array[start:][:count]` of each array, as vectors of the element type of `like`."""
    vectors = types.UniTuple(SimdType.like(like), len(arrays)) if len(arrays) else types.Tuple(())

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        vector = context.get_value_type(SimdType.like(like))
        opened = zip(arrays, cgutils.unpack_tuple(builder, args[1], len(arrays)), strict=True)
        values = [Memory(context, builder, *each).load(args[2], vector, args[3]) for each in opened]
        return context.make_tuple(builder, vectors, values)

    return vectors(like, arrays, types.intp, types.intp), codegen


@intrinsic
def store_each(_: Context, vectors: Type, arrays: Type, start: Type, count: Type) -> Definition:
    """`array[start:][:count] = vector`, for each pair."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        for number, kind in enumerate(arrays):
            memory = Memory(context, builder, kind, builder.extract_value(args[1], number))
            memory.store(args[2], builder.extract_value(args[0], number), args[3])

    return types.void(vectors, arrays, types.intp, types.intp), codegen


@intrinsic
def load(_: Context, like: Type, array: Type, start: Type, count: Type) -> Definition:
    """`array[start:][:count]` as a vector of the element type of `like`. Other lanes are zero."""
    vector = SimdType.like(like)

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        memory = Memory(context, builder, array, args[1])
        return memory.load(args[2], context.get_value_type(vector), args[3])

    return vector(like, array, types.intp, types.intp), codegen


@intrinsic
def store(_: Context, vector: Type, array: Type, start: Type, count: Type) -> Definition:
    """`array[start:][:count] = vector`"""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        Memory(context, builder, array, args[1]).store(args[2], args[0], args[3])

    return types.void(vector, array, types.intp, types.intp), codegen


@intrinsic
def splat(_: Context, like: Type, number: Type) -> Definition:
    """A vector of the element type of `like`, with `number` in every lane."""
    vector = SimdType.like(like)

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        return broadcast(builder, context.cast(builder, args[1], number, like.dtype), vector.lanes)

    return vector(like, number), codegen


@intrinsic
def add_to(_: Context, vector: Type, totals: Type, start: Type, count: Type) -> Definition:
    """`totals[start:][:count] += vector`, in the precision of `totals`."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        Memory(context, builder, totals, args[1]).add(args[2], args[0], args[3])

    return types.void(vector, totals, types.intp, types.intp), codegen


def as_integers(builder: Builder, vector: Value) -> Value:
    size = 32 if vector.type.element == ir.FloatType() else 64
    return builder.bitcast(vector, ir.VectorType(ir.IntType(size), vector.type.count))


def larger_size(builder: Builder, left: Value, right: Value) -> Value:
    """The maximum of values that are not negative. As integers, a NaN is the largest of all."""
    pair = [as_integers(builder, each) for each in (left, right)]
    larger = call(builder, f"llvm.smax.{suffix(pair[0].type)}", pair[0].type, *pair)
    return builder.bitcast(larger, left.type)


@intrinsic
def larger(_: Context, earlier: Type, later: Type) -> Definition:
    """The maximum in each lane, of floats or of integers. A NaN beats every number."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        if isinstance(earlier.dtype, types.Integer):
            name = f"llvm.{'smax' if earlier.dtype.signed else 'umax'}.{suffix(args[0].type)}"
            return call(builder, name, args[0].type, *args)
        best = builder.select(builder.fcmp_ordered(">", args[1], args[0]), args[1], args[0])
        return builder.select(builder.fcmp_unordered("uno", args[1], args[1]), args[1], best)

    return earlier(earlier, earlier), codegen


@intrinsic
def lane_of(_: Context, vector: Type, lane: Type) -> Definition:
    """`vector[lane]`"""
    return vector.dtype(vector, types.intp), lambda _, builder, __, args: builder.extract_element(
        *args
    )


@intrinsic
def lane_bits(_: Context, condition: Type) -> Definition:
    """A comparison's result as an integer, with a bit for each lane."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        return builder.zext(builder.bitcast(args[0], ir.IntType(condition.lanes)), INDEX)

    return types.intp(condition), codegen


@intrinsic
def bit_lanes(_: Context, like: Type, bits: Type) -> Definition:
    """The inverse of `lane_bits`, for a vector like this one. Higher bits are ignored."""
    condition = SimdType(types.boolean, like.lanes)

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        short = builder.trunc(args[1], ir.IntType(like.lanes))
        return builder.bitcast(short, context.get_value_type(condition))

    return condition(like, types.intp), codegen


@intrinsic
def count_bits(_: Context, bits: Type) -> Definition:
    return types.intp(types.intp), lambda _, builder, __, args: builder.ctpop(*args)


@intrinsic
def lowest_bit(_: Context, bits: Type) -> Definition:
    """The number of the lowest bit that is set."""
    undefined_for_zero = ir.IntType(1)(True)
    return types.intp(types.intp), lambda _, builder, __, args: builder.cttz(
        *args, undefined_for_zero
    )


@intrinsic
def where(_: Context, condition: Type, chosen: Type, otherwise: Type) -> Definition:
    """`chosen if condition else otherwise`, in each lane."""
    return chosen(condition, chosen, chosen), lambda _, builder, __, args: builder.select(*args)


@intrinsic
def double_width(_: Context, like: Type) -> Definition:
    """Zeros in two registers. Vectors that are loaded like it share one loop's overhead."""
    vector = SimdType(like.dtype, 2 * SimdType.like(like).lanes)
    return vector(like), lambda context, *_: context.get_value_type(vector)(None)


@intrinsic
def first_lanes(_: Context, vector: Type, count: Type) -> Definition:
    """`vector`, with zeros from lane `count` on."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        return builder.select(
            lane_mask(builder, args[1], vector.lanes), args[0], args[0].type(None)
        )

    return vector(vector, types.intp), codegen


@intrinsic
def sum_of(_: Context, vector: Type) -> Definition:
    """The sum of the lanes."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        kind = args[0].type
        name = f"llvm.vector.reduce.fadd.{suffix(kind)}"
        total = call(builder, name, kind.element, kind.element(0), args[0])
        total.fastmath.add("reassoc")
        return total

    return vector.dtype(vector), codegen
