"""Asynchronous copies (`cp.async`), which reach shared memory without passing through registers."""

from numbaconv.cuda.common.intrinsics import advance
from numbaconv.cuda.conv.implicit_gemm import GemmBlock
from numbaconv.cuda.conv.plain_conv import OutputPixel, offset_under
from numbaconv.cuda.conv.tensor_core import instructions
from numbaconv.cuda.conv.tensor_core.cursors import WindowEntry
from numbaconv.cuda.runtime.aliases import Pointer
from numbaconv.cuda.runtime.compiler import device_function, int32

COPY_BYTES = 16
BLOCK_K_BYTES = 64  # of each row of A and each column of B, in one stage of the pipeline


@device_function
def copy_slot(address: int, array: Pointer, offset: int, is_inside: bool) -> None:
    """Start to fill a slot of 16 bytes in shared memory: from the array, or with zeros."""
    source = instructions.global_address(advance(array, offset))  # never read if it is outside
    instructions.start_copy(address, source, int32(COPY_BYTES if is_inside else 0))


@device_function
def copy_im2col(
    address: int, block: GemmBlock, output: OutputPixel, entry: WindowEntry, is_in_matrix: bool
) -> None:
    """The same for `im2col[output, entry:]`: some channels under one tap of one output."""
    offset, is_inside = offset_under(block.conv, output, entry.tap)
    offset = int32(offset + block.group * block.conv.padded_channels.value + entry.channel)
    copy_slot(address, block.given.source, offset, is_inside & is_in_matrix)
