"""Passes that treat each channel alone, with a lane for each: pools and depthwise convolutions.

With channels innermost, the kernels work on the arrays themselves. Otherwise an "image" is a strip
of planes, and the runs of cells that an item needs are transposed into buffers.
"""

from numbaconv.cpu.strips.depthwise import DEPTHWISE
from numbaconv.cpu.strips.pools import VECTOR

__all__ = ["DEPTHWISE", "VECTOR"]
