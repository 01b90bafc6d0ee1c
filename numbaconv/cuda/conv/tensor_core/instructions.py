"""The instructions of sm_80 that feed and run the tensor cores, as inline PTX.

An address in shared memory is an int32 here, and a register of packed factors a uint32.
"""

from llvmlite import ir

from numbaconv.cuda.common.intrinsics import INT32, INT64, Builder, Context, Overload, Values
from numbaconv.cuda.runtime.aliases import DeviceFunction, NumbaType
from numbaconv.cuda.runtime.compiler import extending, types

KINDS = {"r": types.uint32, "f": types.float32, "l": types.uint64}


def instruction(
    text: str, results: str, operands: str, touches_memory: bool = False
) -> DeviceFunction:
    """A function for one line of PTX. A letter is a register: 32 bits (r), 64 (l), a float (f)."""
    returned = types.UniTuple(KINDS[results[0]], len(results)) if results else types.void
    constraints = [f"={letter}" for letter in results] + [*operands]
    constraints += ["~{memory}"] * touches_memory

    @extending.intrinsic
    def function(_: Context, *given: NumbaType) -> Overload:
        def codegen(context: Context, builder: Builder, _: object, args: Values) -> ir.Value:
            values = [
                context.cast(builder, builder.extract_value(args[0], place), kind, KINDS[letter])
                for place, (kind, letter) in enumerate(zip(given, operands, strict=True))
            ]
            outputs = [context.get_value_type(KINDS[letter]) for letter in results]
            single = outputs[0] if outputs else ir.VoidType()
            output = ir.LiteralStructType(outputs) if len(outputs) > 1 else single
            kind = ir.FunctionType(output, [value.type for value in values])
            # As a side effect, it stays where it is: the whole warp must reach it together.
            result = builder.asm(kind, text, ",".join(constraints), values, side_effect=True)
            if not outputs:
                return context.get_dummy_value()
            if len(outputs) == 1:
                return context.make_tuple(builder, returned, [result])
            parts = [builder.extract_value(result, place) for place in range(len(outputs))]
            return context.make_tuple(builder, returned, parts)

        return returned(types.StarArgTuple.from_types(given)), codegen

    return function


def _product(shape: str, kind: str) -> DeviceFunction:
    registers = "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13}"
    text = f"mma.sync.aligned.{shape}.row.col.f32.{kind}.{kind}.f32 {registers};"
    return instruction(text, "ffff", "rrrrrrffff")


def _matrix_load(suffix: str) -> DeviceFunction:
    text = f"ldmatrix.sync.aligned.m8n8.x4{suffix}.shared.b16 {{$0,$1,$2,$3}}, [$4];"
    return instruction(text, "rrrr", "r", touches_memory=True)


# `mma(*a, *b, *sums)`: 16 rows by 8 columns, over 32 bytes of K.
PRODUCTS = {
    "float16": _product("m16n8k16", "f16"),
    "bfloat16": _product("m16n8k16", "bf16"),
    "float32": _product("m16n8k8", "tf32"),
}
load_matrices, load_transposed = _matrix_load(""), _matrix_load(".trans")
load_word = instruction("ld.shared.b32 $0, [$1];", "r", "r", touches_memory=True)
# The compiler cannot see into this one. Otherwise it rewrites the code around it, for the worse.
sign_bit = instruction("shr.u32 $0, $1, 31;", "r", "r")
round_to_tf32 = instruction("cvt.rna.tf32.f32 $0, $1;", "r", "r")
# `start_copy(to, source, size)` copies `size` bytes, 16 or none, and fills up to 16 with zeros.
start_copy = instruction("cp.async.cg.shared.global [$0], [$1], 16, $2;", "", "rlr", True)
commit_copies = instruction("cp.async.commit_group;", "", "", touches_memory=True)


def wait_for_copies(groups_left: int) -> DeviceFunction:
    return instruction(f"cp.async.wait_group {groups_left};", "", "", touches_memory=True)


@extending.intrinsic
def global_address(_: Context, pointer: NumbaType) -> Overload:
    return types.uint64(pointer), lambda context, builder, _, args: builder.ptrtoint(args[0], INT64)


@extending.intrinsic
def shared_address(_: Context, array: NumbaType) -> Overload:
    def codegen(context: Context, builder: Builder, _: object, args: Values) -> ir.Value:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.ptrtoint(builder.addrspacecast(data, data.type.pointee.as_pointer(3)), INT32)

    return types.int32(array), codegen
