"""Hints to LLVM, which change no result."""

from numba import types
from numba.extending import intrinsic

from numbaconv.cpu.simd.aliases import Builder, Context, Definition, Signature, Type, Value, Values
from numbaconv.cpu.simd.memory import call


@intrinsic
def unlikely(_: Context, condition: Type) -> Definition:
    """The condition. LLVM then keeps the registers for the code that runs when it is false."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> Value:
        return call(builder, "llvm.expect.i1", args[0].type, args[0], args[0].type(False))

    return types.boolean(types.boolean), codegen


@intrinsic
def keep_small(_: Context) -> Definition:
    """Ask LLVM not to unroll or inline the calling function, which shortens its compilation."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        builder.function.attributes.add("optsize")
        builder.function.attributes.add("noinline")

    return types.void(), codegen
