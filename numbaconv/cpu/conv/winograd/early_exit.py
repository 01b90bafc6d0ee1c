"""Stop a kernel early when most rows are deferred to the definition: `gemm` alone is then quicker.

A sample decides that: the first item of each thread's share. Those are the same items however the
threads are timed, so the same call always ends the same way.
"""

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.runtime.kernel import Table, compiled

# Two counts of the items that had most of their rows deferred: in the sample, and among all.
IN_SAMPLE, IN_ALL = range(2)


class Abandoned(Exception):
    """The result is unfinished."""


def new_counts() -> np.ndarray:
    return np.zeros(2, np.int64)


def is_abandoned(counts: np.ndarray, sample: np.ndarray) -> bool:
    return 2 * counts[IN_SAMPLE] >= len(sample)


_is_abandoned = compiled(is_abandoned)


@compiled
def report(counts: Table, sample: Table, item: int, deferred: int, rows: int) -> bool:
    """Note how many of an item's rows are deferred. Return whether to stop."""
    simd.keep_small()
    if 2 * deferred > rows:
        simd.fetch_and_increment(counts.ctypes, IN_ALL)
        for sampled in sample:
            if sampled == item:
                simd.fetch_and_increment(counts.ctypes, IN_SAMPLE)
    return _is_abandoned(counts, sample)
