"""The sizes by which work is cut up."""

from numbaconv.core.window import ceil_div

# The tuned kernels index in 32 bits, with room to step past an end.
MOST_ELEMENTS = 2**31 - 2**20
# A plain float32 sum of more terms than this would come near the accuracy promised.
LONGEST_SUM = 2**15
# Scratch that is allowed beyond the size of a pass's own arrays.
SPARE_BYTES = 48 * 2**20
# So many threads keep a multiprocessor busy.
RESIDENT_THREADS = 1024
# When a sum is split among threads, each gets at least so many terms.
SHORTEST_SPLIT = 32


def thread_splits(terms: int, sums: int, multiprocessors: int) -> int:
    """Into how many parts to split some sums, if each part of each sum gets a thread."""
    return max(min(ceil_div(multiprocessors * RESIDENT_THREADS, sums), terms // SHORTEST_SPLIT), 1)
