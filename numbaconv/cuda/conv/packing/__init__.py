"""Packing: copy a strided selection of an array into a dense one, padded with zeros.

    copy[i, j, ...] = array[i * steps[0] + j * steps[1] + ...], or zero

This puts weights in the order that a kernel reads them, and a weight gradient back in the weight's.

    tiling.py       sees the copy as a matrix, and cuts that into tiles
    tap_order.py    sorts an input gradient's taps by stride phase
    transpose.py    the kernel
    weights.py      the weights of a pass
"""

from numbaconv.cuda.conv.packing.tiling import PackedAxis
from numbaconv.cuda.conv.packing.transpose import PackedCopy
from numbaconv.cuda.conv.packing.weights import (
    PackedWeights,
    WeightAxes,
    WeightOrder,
    filters_innermost,
)

__all__ = [
    "PackedAxis",
    "PackedCopy",
    "PackedWeights",
    "WeightAxes",
    "WeightOrder",
    "filters_innermost",
]
