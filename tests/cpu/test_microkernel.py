"""The register tile fits each instruction set. Reading assembly needs no such processor."""

import re
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

import numpy as np
import pytest
from llvmlite import binding
from numba import njit

from numbaconv.cpu.common.microkernel import FULL_MR, Finish, MatrixA, MatrixC, multiply_tiles
from numbaconv.cpu.simd import target

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
VECTOR_ON_STACK = r"%[xyz]mm.*\(%rsp\)|\(%rsp\).*%[xyz]mm|\b[qv]\d+.*\[sp"


def assembly(triple, cpu, features, dtype, vectors):
    """Numba remembers the tile's types, so this needs a process of its own for each target."""
    target.TARGET = target.find_target(triple, features)
    multiply_tiles.py_func.__globals__["PREFETCHES"] = target.TARGET.prefetches
    kernel = njit(multiply_tiles.py_func, _nrt=False)
    caller = njit(
        lambda a, b, c, finish: kernel(vectors, FULL_MR, a, b, c, b, b, None, finish), _nrt=False
    )
    values, table = np.empty(0, dtype), np.empty(0, np.int64)
    operands = MatrixA(values, table, table), values, MatrixC(values, table), Finish(values, 6.0)
    caller.compile(tuple(map(caller.typeof_pyval, operands)))
    text = kernel.inspect_llvm(kernel.signatures[0])
    module = binding.parse_assembly(re.sub(r"(?m)^target .*", "", text))
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features, opt=3)
    return machine.emit_assembly(module)


@pytest.mark.parametrize(
    ("name", "triple", "cpu", "features", "multiply"),
    [
        ("AVX-512", X86, "skylake-avx512", "+avx2,+avx512f", r"vfmadd\d+p.*zmm"),
        ("AVX2", X86, "haswell", "+avx2,-avx512f", r"vfmadd\d+p.*ymm"),
        ("generic 128-bit", X86, "x86-64", "", r"mulp[sd]"),
        ("NEON", ARM, "neoverse-n1", "+neon", r"fmla\sv"),
    ],
)
def test_the_inner_loop_does_not_spill(name, triple, cpu, features, multiply, monkeypatch):
    found = target.find_target(triple, features)
    assert found.name == name
    monkeypatch.setattr(target, "TARGET", found)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        for dtype, vectors in product(("float32", "float64"), range(1, found.max_vectors + 1)):
            text = process.submit(assembly, triple, cpu, features, dtype, vectors).result()
            (loop,) = [
                part for part in re.split(r"(?m)^(?=\.LBB)", text) if re.search(multiply, part)
            ]
            loop = re.split(r"(?m)^\s+(?:j[a-z]+|b\.\w+|cbn?z)\s", loop)[0]  # up to its first jump
            assert len(re.findall(multiply, loop)) == target.tile_height(vectors) * vectors
            assert not re.search(VECTOR_ON_STACK, loop), loop
