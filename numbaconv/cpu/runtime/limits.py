"""The sizes by which work is cut up."""

from numbaconv.cpu.simd import TARGET

# A block's buffers should stay in the second-level cache, beside the weights that stream through.
# Cores with AVX-512 have 1 MiB of it or more; others may have as little as 256 KiB.
BLOCK_BYTES = (512 if TARGET.name == "AVX-512" else 224) * 1024
# More outputs than this to a block gain nothing: each row of weights is used often enough.
BLOCK_ROWS = 1920
# The most that all threads' buffers, or all partial sums, may take together.
SCRATCH_BYTES = 30 * 2**20
# Work is counted in the microkernel's multiply-adds. Less is not worth waking a thread for.
SMALLEST_PART = 2**19
# Moving a value between caches, or handling it alone, takes about so many of them.
MOVE_COST = 16
# So many rows are added in registers, before their sum joins a float64 total.
BURST = 16


def parts_for(work: int, threads: int) -> int:
    """How many threads are worth waking."""
    return max(min(threads, work // SMALLEST_PART), 1)


def affordable(bytes_each: int) -> int:
    """How many threads, or K-splits, may have so much scratch each."""
    return max(SCRATCH_BYTES // max(bytes_each, 1), 1)
