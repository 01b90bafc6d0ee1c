"""Asynchronous copies (`cp.async`), which reach shared memory without passing through registers."""

from numbaconv.cuda.common.fast_divmod import fast_divmod
from numbaconv.cuda.common.intrinsics import advance
from numbaconv.cuda.conv.implicit_gemm import GemmBlock
from numbaconv.cuda.conv.plain_conv import locate_output, source_offset
from numbaconv.cuda.conv.tensor_core import instructions
from numbaconv.cuda.runtime.aliases import DeviceFunction, Pointer
from numbaconv.cuda.runtime.compiler import cuda, device_function, int32

COPY_BYTES = 16
BLOCK_K_BYTES = 64  # of each row of A and each column of B, in one stage of the pipeline


@device_function
def copy_slot(address: int, array: Pointer, offset: int, is_inside: bool) -> None:
    """Start to fill a slot of 16 bytes in shared memory: from the array, or with zeros."""
    source = instructions.global_address(advance(array, offset if is_inside else int32(0)))
    instructions.start_copy(address, source, int32(COPY_BYTES if is_inside else 0))


@device_function
def copy_im2col(address: int, block: GemmBlock, output: int, entry: int) -> None:
    """The same for `im2col[output, entry:]`: some channels under one tap of one output."""
    conv = block.conv
    tap, channel = fast_divmod(entry, conv.padded_channels)
    offset, is_inside = source_offset(conv, locate_output(conv, output), tap)
    offset = int32(offset + block.group * conv.padded_channels.value + channel)
    is_inside &= (output < conv.outputs) & (entry < conv.window_size)
    copy_slot(address, block.given.source, offset, is_inside)


def own_copies(copy: DeviceFunction, lines: int, threads: int) -> DeviceFunction:
    """A function that starts this thread's share of a stage, for so many rows or columns."""
    turns = lines * BLOCK_K_BYTES // COPY_BYTES // threads

    @device_function
    def copy_all(block: GemmBlock, buffer: int, k: int) -> None:
        for turn in range(turns):
            copy(block, buffer, k, int32(cuda.threadIdx.x + turn * threads))

    return copy_all
