"""16-bit floats to and from float32, in integer arithmetic: not every processor has them."""

from llvmlite import ir

from numbaconv.cpu.simd.aliases import Builder, Value

INT16, INT32, FLOAT32 = ir.IntType(16), ir.IntType(32), ir.FloatType()

DROPPED_BITS = 13  # of the mantissa
EXPONENT_SHIFT = (127 - 15) << 23  # between the two exponent biases
# As float32 bits. Between 0.5 and 1, a float32 step is one float16 subnormal step.
ONE_HALF, SMALLEST_NORMAL, OVERFLOW, INFINITY = 0x3F000000, 0x38800000, 0x47800000, 0x7F800000


def widen(builder: Builder, halves: Value) -> Value:
    """A vector of float16 bit patterns as float32."""
    ints, floats = (ir.VectorType(kind, halves.type.count) for kind in (INT32, FLOAT32))
    bits = builder.zext(halves, ints)
    sign = builder.shl(builder.and_(bits, ints(0x8000)), ints(16))
    size = builder.and_(bits, ints(0x7FFF))
    normal = builder.add(builder.shl(size, ints(DROPPED_BITS)), ints(EXPONENT_SHIFT))
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(size, floats), floats(2.0**-24)), ints)
    not_finite = builder.or_(normal, ints(INFINITY))
    result = builder.select(builder.icmp_unsigned("<", size, ints(0x0400)), subnormal, normal)
    result = builder.select(builder.icmp_unsigned(">=", size, ints(0x7C00)), not_finite, result)
    return builder.bitcast(builder.or_(result, sign), floats)


def narrow(builder: Builder, values: Value) -> Value:
    """A vector of float32 as float16 bit patterns, rounded to nearest, ties to even."""
    floats, ints = values.type, ir.VectorType(INT32, values.type.count)
    bits = builder.bitcast(values, ints)
    sign = builder.and_(builder.lshr(bits, ints(16)), ints(0x8000))
    size = builder.and_(bits, ints(0x7FFFFFFF))
    odd = builder.and_(builder.lshr(size, ints(DROPPED_BITS)), ints(1))
    rounded = builder.add(builder.add(size, ints(0x0FFF)), odd)
    normal = builder.lshr(builder.sub(rounded, ints(EXPONENT_SHIFT)), ints(DROPPED_BITS))
    lifted = builder.fadd(builder.bitcast(size, floats), floats(0.5))
    subnormal = builder.sub(builder.bitcast(lifted, ints), ints(ONE_HALF))
    is_subnormal = builder.icmp_unsigned("<", size, ints(SMALLEST_NORMAL))
    result = builder.select(is_subnormal, subnormal, normal)
    result = builder.select(builder.icmp_unsigned(">=", size, ints(OVERFLOW)), ints(0x7C00), result)
    result = builder.select(builder.icmp_unsigned(">", size, ints(INFINITY)), ints(0x7E00), result)
    return builder.trunc(builder.or_(result, sign), ir.VectorType(INT16, floats.count))


def widen_bfloat(builder: Builder, halves: Value) -> Value:
    """A bfloat16 is the upper half of a float32."""
    ints, floats = (ir.VectorType(kind, halves.type.count) for kind in (INT32, FLOAT32))
    return builder.bitcast(builder.shl(builder.zext(halves, ints), ints(16)), floats)


def narrow_bfloat(builder: Builder, values: Value) -> Value:
    ints = ir.VectorType(INT32, values.type.count)
    bits = builder.bitcast(values, ints)
    odd = builder.and_(builder.lshr(bits, ints(16)), ints(1))
    rounded = builder.lshr(builder.add(builder.add(bits, ints(0x7FFF)), odd), ints(16))
    result = builder.select(builder.fcmp_unordered("uno", values, values), ints(0x7FC0), rounded)
    return builder.trunc(result, ir.VectorType(INT16, ints.count))


CONVERSIONS = {"float16": (widen, narrow), "bfloat16": (widen_bfloat, narrow_bfloat)}
