"""What a call costs on the emulator, beside the bytes of its operands and results.

An H100 issues about 10 thread-instructions for each byte that its memory moves.
"""

from typing import NamedTuple

from numbaconv.emulator.counts import Tally
from numbaconv.emulator.lanes import WARP


class Cost(NamedTuple):
    instructions_per_byte: float  # a warp's instruction counts 32 times, idle lanes too
    used_share: float  # of the bytes that are moved


def cost_of(traces, *arrays):
    total = sum((trace.total for trace in traces), Tally())
    size = sum(array.nbytes for array in arrays)
    return Cost(WARP * total.instructions / size, total.used_bytes / total.moved_bytes)
