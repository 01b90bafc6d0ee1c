"""How a block's threads share the work of moving BLOCK_K = 8 steps of A or B to shared memory.

Each thread moves one vec4: four values that lie side by side in global memory, where possible. In
the forward pass's A, those are four steps of one row, so the vec4 runs along K. Everywhere else
they are four rows or columns of one step, and it runs across K.

In shared memory, a buffer is always `[step, row or column]`, with `pitch` between two steps.
"""

from numbaconv.cuda.common.intrinsics import advance, write, write_vec4
from numbaconv.cuda.common.vectors import Vec4
from numbaconv.cuda.runtime.aliases import Pointer
from numbaconv.cuda.runtime.compiler import cuda, device_function, int32, uint32


@device_function
def place_along_k() -> tuple[int, int]:
    """This thread's vec4, if it runs along K: its row of the tile, and its first step."""
    return int32(cuda.threadIdx.x >> 1), int32((cuda.threadIdx.x & 1) * 4)


@device_function
def place_across_k() -> tuple[int, int]:
    """The same across K: its first row or column of the tile, and its step."""
    return int32((cuda.threadIdx.x >> 3) * 4), int32(cuda.threadIdx.x & 7)


@device_function
def stash_along_k(shared: Pointer, start: int, pitch: int, values: Vec4) -> None:
    """Into the buffer at `start`. This transposes."""
    row, step = place_along_k()
    own = advance(shared, int32(start + step * pitch + row))
    write(own, 0, values[0])
    write(own, pitch, values[1])
    write(own, 2 * pitch, values[2])
    write(own, 3 * pitch, values[3])


@device_function
def stash_across_k(shared: Pointer, start: int, pitch: int, values: Vec4) -> None:
    first, step = place_across_k()
    write_vec4(shared, uint32(start + step * pitch + first), values)
