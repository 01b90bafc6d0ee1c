"""Which input cell a padded position stands for."""

from numbaconv.cpu.jit import compiled

ZEROS, REFLECT, REPLICATE, CIRCULAR, SYMMETRIC = range(5)
MODES = {
    "zeros": ZEROS,
    "reflect": REFLECT,
    "replicate": REPLICATE,
    "circular": CIRCULAR,
    "symmetric": SYMMETRIC,
}


@compiled
def source_index(position: int, length: int, mode: int) -> int:
    """The cell of an axis that `position` reads, or -1 if it reads a zero."""
    if 0 <= position < length:
        return position
    if mode == ZEROS:
        return -1
    if mode == REPLICATE or length == 1:
        return 0 if position < 0 else length - 1
    if mode == CIRCULAR:
        return position % length
    # The mirrors go there and back again; a symmetric one repeats the cell at each end.
    repeats_end = 1 if mode == SYMMETRIC else 0
    period = 2 * (length - 1 + repeats_end)
    phase = position % period
    return phase if phase < length else period - repeats_end - phase
