"""The fused epilogue: what a kernel does to a sum on its way to memory.

    result = sum + bias[channel] + addend
    result = max(result, 0)                   if relu
    result = 0                                where gate <= 0

That saves a layer's residual sum and its ReLU each a pass over memory.
"""

from typing import NamedTuple

import numpy as np

from numbaconv.core.formulas import activations
from numbaconv.core.formulas.primitives import positive_part, where_positive
from numbaconv.core.task import Epilogue
from numbaconv.cuda.common.intrinsics import is_given, like, read
from numbaconv.cuda.runtime.aliases import DeviceArray, Pointer, Scalar
from numbaconv.cuda.runtime.compiler import device_function
from numbaconv.cuda.runtime.launch import NullPointer


class KernelEpilogue(NamedTuple):
    """The bias and an `Epilogue`, as a kernel takes them. Each pointer may be null."""

    bias: Pointer  # [channel]
    addend: Pointer  # laid out as the result is
    gate: Pointer  # likewise
    relu: np.int32
    is_more_than_bias: np.int32  # lets a kernel skip the rest with one test

    @classmethod
    def of(cls, result: DeviceArray, bias: DeviceArray, then: Epilogue) -> "KernelEpilogue":
        null, given = NullPointer(result.dtype), (bias, then.addend, then.gate)
        bias, addend, gate = (null if each is None else each for each in given)
        relu = (None, activations.relu).index(then.activation)
        return cls(bias, addend, gate, np.int32(relu), np.int32(bool(then)))


@device_function
def bias_of(epilogue: KernelEpilogue, channel: int, zero: Scalar) -> Scalar:
    return like(zero, read(epilogue.bias, channel)) if is_given(epilogue.bias) else zero


@device_function
def apply_epilogue(epilogue: KernelEpilogue, offset: int, value: Scalar) -> Scalar:
    """The result at `offset`, from a sum that already has its bias."""
    if is_given(epilogue.addend):
        value += like(value, read(epilogue.addend, offset))
    if epilogue.relu:
        value = positive_part(value)
    if is_given(epilogue.gate):
        value = where_positive(value, like(value, read(epilogue.gate, offset)))
    return value
