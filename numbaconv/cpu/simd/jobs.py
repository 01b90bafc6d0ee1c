"""A worker and its arguments as plain addresses.

Numba compiles everything that a `prange` body calls three more times over. Behind an address, a
worker is out of its sight, so one small parallel loop can serve every kernel.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbaconv.cpu.simd.memory import INDEX, Memory, call

# The addresses of a runner, of the worker's arguments, and of a flag set if the worker raises.
JOB = types.UniTuple(types.intp, 3)
RUNNER = ir.FunctionType(ir.VoidType(), [INDEX, INDEX, INDEX.as_pointer()])


@intrinsic
def bind(typing: Any, worker: Any, arguments: Any) -> Any:
    """The job `worker(part, *arguments)`. It is valid until the calling function returns."""
    signature = typing.resolve_function_type(worker, (types.intp, *arguments), {})

    def codegen(context: Any, builder: ir.IRBuilder, _: Any, args: Any) -> ir.Value:
        stored = cgutils.alloca_once_value(builder, args[1])
        flag = cgutils.alloca_once_value(builder, INDEX(0))
        runner = ir.Function(builder.module, RUNNER, builder.module.get_unique_name("runner"))
        runner.linkage = "internal"
        inside = ir.IRBuilder(runner.append_basic_block())
        part, address, failed = runner.args
        values = cgutils.unpack_tuple(inside, inside.load(inside.inttoptr(address, stored.type)))
        result = worker.dispatcher.get_compile_result(signature)
        context.add_linking_libs([result.library])
        status, _ = context.call_internal_no_propagate(
            inside, result.fndesc, signature, [part, *values]
        )
        with inside.if_then(status.is_error):
            inside.store(INDEX(1), failed)
        inside.ret_void()
        addresses = [builder.ptrtoint(pointer, INDEX) for pointer in (runner, stored, flag)]
        return cgutils.pack_array(builder, addresses)

    return JOB(worker, arguments), codegen


@intrinsic
def run_part(_: Any, job: Any, part: Any) -> Any:
    """Run one part of a job."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        runner, address, flag = cgutils.unpack_tuple(builder, args[0])
        arguments = args[1], address, builder.inttoptr(flag, INDEX.as_pointer())
        builder.call(builder.inttoptr(runner, RUNNER.as_pointer()), arguments)

    return types.void(JOB, types.intp), codegen


@intrinsic
def has_failed(_: Any, job: Any) -> Any:
    """Whether any part of a job has raised."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        flag = builder.inttoptr(builder.extract_value(args[0], 2), INDEX.as_pointer())
        return cgutils.is_true(builder, builder.load(flag))

    return types.boolean(JOB), codegen


@intrinsic
def take_ticket(_: Any, counter: Any) -> Any:
    """Return `counter[0]` and add one to it, as a single step that no other thread can split."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        address = Memory(context, builder, counter, args[0]).pointer(INDEX(0), INDEX)
        return builder.atomic_rmw("add", address, INDEX(1), "monotonic")

    return types.intp(counter), codegen


@intrinsic
def unlikely(_: Any, condition: Any) -> Any:
    """The condition. LLVM then keeps the registers for the code that runs when it is false."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return call(builder, "llvm.expect.i1", args[0].type, args[0], args[0].type(False))

    return types.boolean(types.boolean), codegen


@intrinsic
def keep_small(_: Any) -> Any:
    """Ask LLVM not to unroll or inline the calling function, which shortens its compilation."""

    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        builder.function.attributes.add("optsize")
        builder.function.attributes.add("noinline")

    return types.void(), codegen
