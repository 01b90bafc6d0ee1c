"""The arrays of a plain convolution, and how a tuned kernel stores four results at a time."""

from typing import NamedTuple

from numbaconv.cuda.common.epilogue import KernelEpilogue, apply_epilogue
from numbaconv.cuda.common.intrinsics import is_given
from numbaconv.cuda.common.vectors import Vec4, load_scalars, store_four
from numbaconv.cuda.conv.plain_conv import PlainConv
from numbaconv.cuda.runtime.aliases import Pointer, Scalar
from numbaconv.cuda.runtime.compiler import device_function, int32


class PlainArrays(NamedTuple):
    """The arrays of the forward pass, or of one stride phase of the input gradient."""

    source: Pointer  # [image, group and channel, pixel], with the steps `conv.source`
    weights: Pointer  # packed, in the order that the algorithm asks for
    result: Pointer  # [image, group and filter, pixel], with the steps `conv.result`
    epilogue: KernelEpilogue


@device_function
def load_bias(epilogue: KernelEpilogue, conv: PlainConv, group: int, n: int, zero: Scalar) -> Vec4:
    """That of filters `n` to `n + 3` of a group, or zero where there is no filter or no bias."""
    offset, count = int32(group * conv.filters + n), int32(conv.filters - n)
    return load_scalars(epilogue.bias, offset, 1, count, is_given(epilogue.bias), zero)


@device_function
def store_result(
    given: PlainArrays, conv: PlainConv, offset: int, group: int, n: int, sums: Vec4
) -> None:
    """Apply the epilogue to those four filters of the output at `offset`, and store them."""
    step, count, then = conv.result.channel, int32(conv.filters - n), given.epilogue
    offset = int32(offset + (group * conv.filters + n) * step)
    if then.is_more_than_bias:
        sums = (
            apply_epilogue(then, offset, sums[0]) if count > 0 else sums[0],
            apply_epilogue(then, int32(offset + step), sums[1]) if count > 1 else sums[1],
            apply_epilogue(then, int32(offset + 2 * step), sums[2]) if count > 2 else sums[2],
            apply_epilogue(then, int32(offset + 3 * step), sums[3]) if count > 3 else sums[3],
        )
    store_four(given.result, offset, step, count, conv.stores_vec4, sums)
