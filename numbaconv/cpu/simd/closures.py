"""A function and its arguments as plain addresses, and what else threads need.

Numba compiles everything that a `prange` body calls three more times over. Behind an address, a
kernel is out of its sight, so one small parallel loop can serve them all.
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbaconv.cpu.runtime.numba_internals import emit_call
from numbaconv.cpu.simd.aliases import Builder, Context, Definition, Signature, Type, Value, Values
from numbaconv.cpu.simd.half import INT32
from numbaconv.cpu.simd.memory import INDEX, Memory

# The addresses of a trampoline, of the arguments, and of a flag that is set if the function raises.
CLOSURE = types.UniTuple(types.intp, 3)
TRAMPOLINE = ir.FunctionType(ir.VoidType(), [INDEX, INDEX, INDEX.as_pointer()])


@intrinsic
def make_closure(typing: Context, function: Type, arguments: Type) -> Definition:
    """`lambda number: function(number, *arguments)`, valid until the calling function returns."""
    signature = typing.resolve_function_type(function, (types.intp, *arguments), {})

    def codegen(context: Context, builder: Builder, _: Signature, args: Values) -> Value:
        stored = cgutils.alloca_once_value(builder, args[1])
        flag = cgutils.alloca_once_value(builder, INDEX(0))
        name = builder.module.get_unique_name("trampoline")
        trampoline = ir.Function(builder.module, TRAMPOLINE, name)
        trampoline.linkage = "internal"
        inside = ir.IRBuilder(trampoline.append_basic_block())
        number, address, raised = trampoline.args
        values = cgutils.unpack_tuple(inside, inside.load(inside.inttoptr(address, stored.type)))
        with inside.if_then(emit_call(context, inside, function, signature, [number, *values])):
            inside.store(INDEX(1), raised)
        inside.ret_void()
        addresses = [builder.ptrtoint(pointer, INDEX) for pointer in (trampoline, stored, flag)]
        return cgutils.pack_array(builder, addresses)

    return CLOSURE(function, arguments), codegen


def emit_closure_call(builder: Builder, closure: Value, number: Value) -> None:
    trampoline, address, flag = cgutils.unpack_tuple(builder, closure)
    arguments = number, address, builder.inttoptr(flag, INDEX.as_pointer())
    builder.call(builder.inttoptr(trampoline, TRAMPOLINE.as_pointer()), arguments)


@intrinsic
def call_closure(_: Context, closure: Type, number: Type) -> Definition:
    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        emit_closure_call(builder, *args)

    return types.void(CLOSURE, types.intp), codegen


@intrinsic
def has_raised(_: Context, closure: Type) -> Definition:
    """Whether any call of a closure has raised."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        flag = builder.inttoptr(builder.extract_value(args[0], 2), INDEX.as_pointer())
        return cgutils.is_true(builder, builder.load(flag))

    return types.boolean(CLOSURE), codegen


@intrinsic
def export_closure(
    _: Context, closure: Type, arguments: Type, changing: Type, words: Type
) -> Definition:
    """Describe a closure in `words`, so that it can be called later, with other arrays:

        its trampoline, the length of its arguments in words, the number of array addresses,
        each address's place among the arguments, the arguments

    Only the arrays of the first few arguments count: as many as the tuple `changing` has.
    """

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        trampoline, address, _ = cgutils.unpack_tuple(builder, args[0])
        origin = ir.Constant(args[1].type.as_pointer(), None)

        def in_words(*path: int) -> Value:
            field = builder.gep(origin, [INT32(index) for index in path])
            return builder.udiv(builder.ptrtoint(field, INDEX), INDEX(8))

        places = [in_words(0, *path) for path in _paths_to_addresses(context, changing)]
        header = [trampoline, in_words(1), INDEX(len(places)), *places]
        target = builder.inttoptr(args[3], INDEX.as_pointer())
        for number, word in enumerate(header):
            builder.store(word, builder.gep(target, [INDEX(number)]))
        source = builder.inttoptr(address, target.type)
        cgutils.raw_memcpy(builder, builder.gep(target, [INDEX(len(header))]), source, header[1], 8)

    return types.void(CLOSURE, arguments, changing, types.intp), codegen


def _paths_to_addresses(context: Context, kind: Type) -> list[tuple[int, ...]]:
    if isinstance(kind, types.Array):
        return [(context.data_model_manager[kind].get_field_position("data"),)]
    members = enumerate(kind if isinstance(kind, types.BaseTuple) else ())
    return [
        (number, *path)
        for number, member in members
        for path in _paths_to_addresses(context, member)
    ]


@intrinsic
def word_at(_: Context, address: Type) -> Definition:
    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        return builder.load(builder.inttoptr(args[0], INDEX.as_pointer()))

    return types.intp(types.intp), codegen


@intrinsic
def address_of(_: Context, values: Type) -> Definition:
    """Of a pointer's or an array's first element."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        is_array = isinstance(values, types.Array)
        pointer = Memory(context, builder, values, args[0]).array.data if is_array else args[0]
        return builder.ptrtoint(pointer, INDEX)

    return types.intp(values), codegen


@intrinsic
def zeros_on_stack(_: Context, count: Type) -> Definition:
    """A pointer to so many integers, valid until the calling function returns."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        pointer = builder.alloca(INDEX, args[0])
        cgutils.memset(builder, pointer, builder.mul(args[0], INDEX(8)), 0)
        return pointer

    return types.CPointer(types.intp)(types.intp), codegen


@intrinsic
def fetch_and_increment(_: Context, counters: Type, index: Type) -> Definition:
    """Return `counters[index]` and add one to it, atomically. `counters` is a pointer."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        return builder.atomic_rmw("add", builder.gep(args[0], [args[1]]), INDEX(1), "monotonic")

    return types.intp(types.CPointer(types.intp), types.intp), codegen
