"""The vector registers of the processor that Numba compiles for, which need not be this one."""

from typing import NamedTuple

from llvmlite import binding
from numba import types
from numba.extending import intrinsic

from numbaconv.cpu.runtime.numba_internals import target_features
from numbaconv.cpu.simd.aliases import Context, Definition, Type


class Target(NamedTuple):
    name: str
    vector_bytes: int
    registers: int

    @property
    def accumulators(self) -> int:
        """The other quarter of the registers holds a row of `b` and a value of `a`."""
        return self.registers * 3 // 4

    @property
    def max_vectors(self) -> int:
        """The widest tile, which is six rows high."""
        return self.accumulators // 6

    @property
    def prefetches(self) -> bool:
        """A step of a small tile is so short that asking ahead costs more than it saves."""
        return self.registers >= 32


def find_target(triple: str, features: str) -> Target:
    enabled = features.split(",")
    if "+avx512f" in enabled:
        return Target("AVX-512", 64, 32)
    if "+avx2" in enabled:
        return Target("AVX2", 32, 16)
    if triple.startswith(("aarch64", "arm64")):
        return Target("NEON", 16, 32)
    return Target("generic 128-bit", 16, 16)


TARGET = find_target(binding.get_process_triple(), target_features())
MAX_VECTORS = TARGET.max_vectors
HAS_BFLOAT16 = "+avx512bf16" in target_features().split(",")


def tile_height(vectors: int) -> int:
    """MR: the rows of a tile this many vectors wide. Each row also takes an address register."""
    height = TARGET.accumulators // vectors
    return min(height, 10) if vectors == 1 else min(height, 8)


def lanes(itemsize: int) -> int:
    return TARGET.vector_bytes // itemsize


@intrinsic(prefer_literal=True)
def values_in(_: Context, array: Type, size: Type) -> Definition:
    """In a kernel, as a constant: how many of this array's elements fit in so many bytes."""

    def codegen(context: Context, *_: object) -> object:
        itemsize = context.get_abi_sizeof(context.get_data_type(array.dtype))
        return context.get_constant(types.intp, size.literal_value // itemsize)

    return types.intp(array, size), codegen


@intrinsic
def lanes_of(_: Context, array: Type) -> Definition:
    """In a kernel: how many of this array's elements a vector holds."""
    count = lanes(array.dtype.bitwidth // 8)
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)
