"""Run a closure on the threads of another library's OpenMP runtime. In C, that would be:

#pragma omp parallel
for (int number = omp_get_thread_num(); number < parts; number += omp_get_num_threads())
    closure(number);
"""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from numbaconv.cpu.simd.aliases import Builder, Context, Definition, Signature, Type, Value, Values
from numbaconv.cpu.simd.closures import CLOSURE, emit_closure_call
from numbaconv.cpu.simd.half import INT32
from numbaconv.cpu.simd.memory import INDEX

# GNU's names, which LLVM's and Intel's runtimes have too.
OPENMP_FUNCTIONS = {
    "GOMP_parallel": ir.FunctionType(ir.VoidType(), [INDEX, INDEX, INT32, INT32]),
    "omp_get_thread_num": ir.FunctionType(INT32, []),
    "omp_get_num_threads": ir.FunctionType(INT32, []),
}
REGION = ir.FunctionType(ir.VoidType(), [INDEX])  # it takes the address of what the threads share


@intrinsic
def call_on_openmp(_: Context, functions: Type, closure: Type, parts: Type) -> Definition:
    """`functions` is the address of a table, which has those of the `OPENMP_FUNCTIONS`."""

    def codegen(context: Context, builder: Builder, signature: Signature, args: Values) -> None:
        shared = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, args))
        region = _define_region(builder.module, shared.type)
        addresses = [builder.ptrtoint(pointer, INDEX) for pointer in (region, shared)]
        # The whole team always comes, since GNU's runtime ends any thread that a region leaves out.
        whole_team, no_flags = INT32(0), INT32(0)
        _call(builder, args[0], "GOMP_parallel", *addresses, whole_team, no_flags)

    return types.void(types.intp, CLOSURE, types.intp), codegen


def _define_region(module: ir.Module, shared_type: ir.Type) -> ir.Function:
    region = ir.Function(module, REGION, module.get_unique_name("region"))
    region.linkage = "internal"
    builder = ir.IRBuilder(region.append_basic_block())
    shared = builder.load(builder.inttoptr(region.args[0], shared_type))
    functions, closure, parts = cgutils.unpack_tuple(builder, shared, 3)
    first = builder.sext(_call(builder, functions, "omp_get_thread_num"), INDEX)
    step = builder.sext(_call(builder, functions, "omp_get_num_threads"), INDEX)
    with cgutils.for_range_slice(builder, first, parts, step) as (number, _):
        emit_closure_call(builder, closure, number)
    builder.ret_void()
    return region


def _call(builder: Builder, functions: Value, name: str, *arguments: Value) -> Value:
    table = builder.inttoptr(functions, INDEX.as_pointer())
    address = builder.load(builder.gep(table, [INDEX([*OPENMP_FUNCTIONS].index(name))]))
    return builder.call(builder.inttoptr(address, OPENMP_FUNCTIONS[name].as_pointer()), arguments)
