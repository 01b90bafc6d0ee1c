"""Keys: integers that order as their values do, and that break ties by a pixel's number.

A float32, as a float64, leaves the low 29 bits empty, and the number goes there. The largest key is
then the winner of a max pool: the first of equal values, or the last NaN.
"""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from numbaconv.cpu.simd.aliases import Builder, Context, Definition, Signature, Type, Value, Values
from numbaconv.cpu.simd.memory import INDEX, Memory, broadcast

MOST_KEYS = 2**29
NUMBER_BITS, ALL_BUT_SIGN = MOST_KEYS - 1, 2**63 - 1
NAN_KEY = ALL_BUT_SIGN - NUMBER_BITS


@intrinsic
def load_keys(
    _: Context, array: Type, start: Type, count: Type, pixels: Type, shift: Type
) -> Definition:
    """The keys of `array[start:][:count]`, whose numbers are `pixels + shift`."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        ints, doubles = args[3].type, ir.VectorType(ir.DoubleType(), pixels.lanes)
        values = Memory(context, builder, array, args[0]).load(args[1], doubles, args[2])
        numbers = builder.add(args[3], broadcast(builder, args[4], pixels.lanes))
        bits = builder.bitcast(builder.fadd(values, doubles(None)), ints)  # which makes -0 equal 0
        ordered = builder.xor(bits, builder.lshr(builder.ashr(bits, ints(63)), ints(1)))
        keys = builder.xor(builder.or_(ordered, ints(NUMBER_BITS)), numbers)
        is_nan = builder.fcmp_unordered("uno", values, values)
        return builder.select(is_nan, builder.or_(ints(NAN_KEY), numbers), keys)

    return pixels(array, types.intp, types.intp, pixels, types.intp), codegen


@intrinsic
def pixel_of_key(_: Context, key: Type) -> Definition:
    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        is_nan = builder.icmp_signed(">=", args[0], INDEX(NAN_KEY))
        return builder.and_(
            builder.select(is_nan, args[0], builder.not_(args[0])), INDEX(NUMBER_BITS)
        )

    return types.intp(types.int64), codegen
