"""Loads and stores on a flat array of any real type, converting as they go."""

from copy import copy

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbaconv.cpu.simd import half
from numbaconv.cpu.simd.aliases import Builder, Context, Definition, Signature, Type, Value, Values
from numbaconv.cpu.simd.half import FLOAT32, INT16, INT32
from numbaconv.cpu.simd.target import TARGET

INDEX = ir.IntType(64)
ZERO = INDEX(0)
# Numba has no 16-bit floats on the CPU, so kernels get such arrays as views, by NumPy's letter.
SHORT_FLOATS = {"e": np.dtype([("float16", np.uint16)]), "E": np.dtype([("bfloat16", np.uint16)])}


def call(builder: Builder, name: str, returns: ir.Type, *args: Value) -> Value:
    signature = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def minimum(builder: Builder, left: Value, right: Value) -> Value:
    return builder.select(builder.icmp_signed("<", left, right), left, right)


def broadcast(builder: Builder, scalar: Value, lanes: int) -> Value:
    empty = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    first = builder.insert_element(empty, scalar, INT32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(INT32, lanes)(None))


def lane_mask(builder: Builder, count: Value, lanes: int) -> Value:
    """True in the first `count` lanes."""
    limit = broadcast(builder, builder.trunc(count, INT32), lanes)
    return builder.icmp_signed("<", limit.type(list(range(lanes))), limit)


def suffix(vector: ir.VectorType) -> str:
    """How LLVM spells this type in the names of its intrinsics."""
    return f"v{vector.count}{vector.element.intrinsic_name}"


class Memory:
    """A one-dimensional array, as seen by the code that emits IR for it."""

    def __init__(self, context: Context, builder: Builder, array_type: Type, value: Value):
        self.context, self.builder, self.dtype = context, builder, array_type.dtype
        self.array = context.make_array(array_type)(context, builder, value)
        self.is_half = isinstance(self.dtype, types.Record)
        self.widen, self.narrow = half.CONVERSIONS[
            next(iter(self.dtype.fields)) if self.is_half else "float16"
        ]
        self.element = INT16 if self.is_half else context.get_data_type(self.dtype)
        self.address: Value = None

    def at_address(self, address: Value) -> "Memory":
        """Elements of the same type elsewhere, with no known end."""
        other = copy(self)
        other.address = self.builder.inttoptr(address, self.element.as_pointer())
        return other

    def pointer(self, index: Value, pointee: ir.Type) -> Value:
        start = self.array.data if self.address is None else self.address
        data = self.builder.bitcast(start, self.element.as_pointer())
        return self.builder.bitcast(self.builder.gep(data, [index]), pointee.as_pointer())

    def checked(self, index: Value, count: Value, pointee: ir.Type) -> Value:
        if self.context.enable_boundscheck and self.address is None:
            last = self.builder.add(index, self.builder.sub(count, INDEX(1)))
            for end in (index, last):
                cgutils.do_boundscheck(self.context, self.builder, end, self.array.nitems)
        return self.pointer(index, pointee)

    def scalar(self, index: Value, offset: Value = ZERO) -> Value:
        """Load element `index + offset`, in two steps, so that a loop can hoist the first."""
        self.checked(self.builder.add(index, offset), INDEX(1), self.element)
        return self.builder.load(self.builder.gep(self.pointer(index, self.element), [offset]))

    def load(self, index: Value, vector: ir.VectorType, count: Value = None) -> Value:
        """Load a vector. Lanes from `count` on are zero, and touch no memory."""
        builder, stored = self.builder, ir.VectorType(self.element, vector.count)
        if count is None:
            values = builder.load(self.checked(index, INDEX(vector.count), stored), align=1)
        else:
            pointer = self.checked(index, count, stored)
            mask = lane_mask(builder, count, vector.count)
            name = f"llvm.masked.load.{suffix(stored)}.p0"
            values = call(builder, name, stored, pointer, INT32(1), mask, stored(None))
        if self.is_half:
            values = self.widen(builder, values)
        elif stored != vector and not isinstance(self.dtype, types.Float):
            return _to_floats(builder, values, vector, getattr(self.dtype, "signed", False))
        return _resize(builder, values, vector.element)

    def store(self, index: Value, values: Value, count: Value = None) -> None:
        """Store a vector, or its first `count` lanes. Floats take the array's precision."""
        builder, lanes = self.builder, values.type.count
        if isinstance(self.dtype, types.Integer) and not isinstance(
            values.type.element, ir.IntType
        ):
            values = builder.fptosi(values, ir.VectorType(self.element, lanes))
        values = _resize(builder, values, FLOAT32 if self.is_half else self.element)
        values = self.narrow(builder, values) if self.is_half else values
        pointer = self.checked(index, INDEX(lanes) if count is None else count, values.type)
        if count is None:
            builder.store(values, pointer, align=1)
            return
        name = f"llvm.masked.store.{suffix(values.type)}.p0"
        mask = lane_mask(builder, count, lanes)
        masked = builder, name, ir.VoidType(), values, pointer, INT32(1), mask
        if TARGET.name == "AVX-512":
            call(*masked)
            return
        # Elsewhere masked stores are slow, so whole vectors go round them.
        with builder.if_else(builder.icmp_signed("==", count, INDEX(lanes))) as (whole, part):
            with whole:
                builder.store(values, pointer, align=1)
            with part:
                call(*masked)

    def add(self, index: Value, values: Value, count: Value = None) -> None:
        """Add a vector to what is there, in the array's precision."""
        before = self.load(index, ir.VectorType(self.element, values.type.count), count)
        self.store(
            index, self.builder.fadd(before, _resize(self.builder, values, self.element)), count
        )


def _to_floats(builder: Builder, values: Value, vector: ir.VectorType, signed: bool) -> Value:
    if not signed or values.type.element != INDEX or TARGET.name != "AVX2":
        return (builder.sitofp if signed else builder.uitofp)(values, vector)
    # AVX2 converts 64-bit integers one at a time. Indices fit in 32 bits, which go together.
    short = builder.trunc(values, ir.VectorType(INT32, vector.count))
    fits = builder.icmp_signed("==", builder.sext(short, values.type), values)
    all_fit = call(builder, f"llvm.vector.reduce.and.{suffix(fits.type)}", ir.IntType(1), fits)
    result = cgutils.alloca_once_value(builder, builder.sitofp(short, vector))
    with builder.if_then(builder.not_(all_fit), likely=False):
        builder.store(builder.sitofp(values, vector), result)
    return builder.load(result)


def _resize(builder: Builder, values: Value, element: ir.Type) -> Value:
    if values.type.element == element:
        return values
    convert = builder.fptrunc if element == FLOAT32 else builder.fpext
    return convert(values, ir.VectorType(element, values.type.count))


def _value_type(array: Type) -> Type:
    return types.float32 if isinstance(array.dtype, types.Record) else array.dtype


@intrinsic
def read(_: Context, array: Type, index: Type) -> Definition:
    """`array[index]`, with float16 read as float32, and no wrapping of negative indices."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        memory = Memory(context, builder, array, args[0])
        value = memory.scalar(args[1])
        if memory.is_half:
            widened = memory.widen(builder, broadcast(builder, value, 1))
            return builder.extract_element(widened, INT32(0))
        return context.data_model_manager[array.dtype].from_data(builder, value)

    return _value_type(array)(array, types.intp), codegen


@intrinsic
def write(_: Context, array: Type, index: Type, value: Type) -> Definition:
    """`array[index] = value`, for the same arrays as `read`."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        memory = Memory(context, builder, array, args[0])
        converted = context.cast(builder, args[2], value, _value_type(array))
        if memory.is_half:
            memory.store(args[1], broadcast(builder, converted, 1))
        else:
            data = context.data_model_manager[array.dtype].as_data(builder, converted)
            builder.store(data, memory.checked(args[1], INDEX(1), memory.element))

    return types.void(array, types.intp, value), codegen


@intrinsic
def shifted(_: Context, array: Type, start: Type) -> Definition:
    """`array[start:]`, without the tests that a slice makes for its ends."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        memory = Memory(context, builder, array, args[0])
        view, length = memory.array, builder.sub(memory.array.nitems, args[1])
        view.data, view.nitems = memory.pointer(args[1], view.data.type.pointee), length
        view.shape = cgutils.pack_array(builder, [length])
        return view._getvalue()

    return array(array, types.intp), codegen


@intrinsic
def same_type_or(_: Context, array: Type, fallback: Type) -> Definition:
    """`array` if it has the element type of `fallback`, otherwise `fallback`."""
    choice = 0 if array.dtype == fallback.dtype else 1
    return fallback(array, fallback), lambda context, builder, signature, args: args[choice]


@intrinsic
def prefetch(_: Context, arrays: Type, index: Type) -> Definition:
    """Start to fetch `array[index]` into the second-level cache. Any index is harmless.

    `arrays` is one array, or a tuple of them.
    """

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        is_one = isinstance(arrays, types.Array)
        values = [args[0]] if is_one else cgutils.unpack_tuple(builder, args[0])
        for kind, value in zip([arrays] if is_one else arrays, values, strict=True):
            address = Memory(context, builder, kind, value).pointer(args[1], ir.IntType(8))
            options = INT32(0), INT32(2), INT32(1)  # for reading, into the second level, as data
            call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *options)

    return types.void(arrays, types.intp), codegen
