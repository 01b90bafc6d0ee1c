"""The instructions in which a warp works as one: `mma.sync` and `ldmatrix`.

A matrix is spread over a warp's registers as NVIDIA's PTX manual lays down, under "Matrix Fragments
for mma.m16n8k8" and "mma.m16n8k16". Each layout gives the row and column of a lane's element `i`.
"""

from collections.abc import Callable

import numpy as np

from numbaconv.emulator.errors import Fault
from numbaconv.emulator.lanes import WARP, Lanes
from numbaconv.emulator.rounding import from_bfloat16
from numbaconv.emulator.wave import Wave

GROUP, MEMBER = np.divmod(np.arange(WARP)[:, None], 4)


def _layout(elements: int, place: Callable[[np.ndarray], tuple[Lanes, Lanes]]) -> tuple:
    return (slice(None), *np.broadcast_arrays(*place(np.arange(elements))))


SUMS = _layout(4, lambda i: (GROUP + 8 * (i // 2), 2 * MEMBER + i % 2))
# By K, the length of the sums: the left factor's layout, and the right's.
FACTORS = {
    16: (
        _layout(8, lambda i: (GROUP + 8 * (i // 2 % 2), 2 * MEMBER + i % 2 + 8 * (i // 4))),
        _layout(4, lambda i: (2 * MEMBER + i % 2 + 8 * (i // 2), GROUP)),
    ),
    8: (
        _layout(4, lambda i: (GROUP + 8 * (i % 2), MEMBER + 4 * (i // 2))),
        _layout(2, lambda i: (MEMBER + 4 * i, GROUP)),
    ),
}
# For each instruction: K, and how 32-bit registers become float32 values.
PRODUCTS: dict[str, tuple[int, Callable[[Lanes], Lanes]]] = {
    "m16n8k16.row.col.f32.f16.f16.f32": (16, lambda bits: bits.view("f2").astype("f4")),
    "m16n8k16.row.col.f32.bf16.bf16.f32": (16, lambda bits: from_bfloat16(bits.view("u2"))),
    "m16n8k8.row.col.f32.tf32.tf32.f32": (8, lambda bits: (bits & 0xFFFFE000).view("f4")),
}


def check_whole_warps(wave: Wave) -> None:
    active = wave.mask.reshape(-1, WARP)
    missing = np.flatnonzero(active.any(axis=1, keepdims=True) & ~active)
    if len(missing):
        message = "divergent warp: this thread skips an instruction that needs all 32"
        raise Fault(message, wave.every_lane[missing[0]])


def multiply_add(kind: str, left: Lanes, right: Lanes, sums: Lanes) -> Lanes:
    """Each argument, and the result, is `[lane, register]`."""
    k, values_of = PRODUCTS[kind]
    warps = len(sums) // WARP
    a, b = np.empty((warps, 16, k), "f4"), np.empty((warps, k, 8), "f4")
    for matrix, layout, bits in zip((a, b), FACTORS[k], (left, right), strict=True):
        matrix[layout] = values_of(bits).reshape(warps, WARP, -1)
    products = np.einsum("wrk,wkc->wrc", a, b)
    return products[SUMS].reshape(sums.shape) + sums


def distribute(rows: Lanes, is_transposed: bool) -> Lanes:
    """`ldmatrix.x4`: from `[lane, 4 words]`, the row that each lane named, to `[lane, register]`.

    Lanes `8 * m` to `8 * m + 7` name the rows of matrix `m`, which is 8x8 values of 16 bits. Its
    values go to the lanes' register `m` two at a time, row by row or, transposed, column by column.
    """
    matrices = np.ascontiguousarray(rows).view("u2").reshape(-1, 4, 8, 8)
    matrices = np.ascontiguousarray(matrices.swapaxes(2, 3) if is_transposed else matrices)
    return matrices.view("u4").reshape(-1, 4, WARP).swapaxes(1, 2).reshape(-1, 4)
