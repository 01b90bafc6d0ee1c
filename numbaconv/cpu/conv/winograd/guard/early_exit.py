"""Stop a kernel early when the guard doubts most of its results: `gemm` alone is then quicker.

Only the *pilots* decide that: the first item of each thread's share. They are the same items
however the threads are timed, so the same call always ends the same way.
"""

import numpy as np

from numbaconv.cpu import simd
from numbaconv.cpu.jit import compiled

# Counts of the items with most of their rows doubted: the pilots among them, and all.
PILOTS, ITEMS = range(2)


class Abandoned(Exception):
    """The result is unfinished."""


def new_alarms() -> np.ndarray:
    return np.zeros(2, np.int64)


def is_abandoned(alarms: np.ndarray, pilots: np.ndarray) -> bool:
    return 2 * alarms[PILOTS] >= len(pilots)


_is_abandoned = compiled(is_abandoned)


@compiled
def report(alarms: np.ndarray, pilots: np.ndarray, item: int, doubted: int, rows: int) -> bool:
    """Note how many of an item's rows are doubted. Return whether to stop."""
    simd.keep_small()
    if 2 * doubted > rows:
        simd.take_ticket(alarms[ITEMS:])
        for pilot in pilots:
            if pilot == item:
                simd.take_ticket(alarms[PILOTS:])
    return _is_abandoned(alarms, pilots)
