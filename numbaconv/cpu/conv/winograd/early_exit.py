"""Stop a kernel early when most rows are deferred to the definition: `gemm` alone is then quicker.

A sample decides that: the first item of each thread's share. Those are the same items however the
threads are timed, so the same call always ends the same way.
"""

from numbaconv.cpu import simd
from numbaconv.cpu.runtime.kernel import Table, compiled

# A call's flags. The last two count the items that had most of their rows deferred.
IS_ABANDONED, IN_SAMPLE, IN_ALL = range(COUNTS := 3)


@compiled
def report(counts: Table, sample: Table, item: int, deferred: int, rows: int) -> bool:
    """Note how many of an item's rows are deferred. Return whether to stop."""
    simd.keep_small()
    if 2 * deferred > rows:
        simd.fetch_and_increment(counts.ctypes, IN_ALL)
        for sampled in sample:
            if sampled == item:
                earlier = simd.fetch_and_increment(counts.ctypes, IN_SAMPLE)
                if 2 * (earlier + 1) >= len(sample):
                    counts[IS_ABANDONED] = 1
    return counts[IS_ABANDONED] != 0
