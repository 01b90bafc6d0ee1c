"""A kernel runs as several parts, one for each thread. These share the work out among them."""

from collections.abc import Iterator
from typing import NamedTuple

from numba import types

from numbaconv.core.arrays import CACHE_LINE
from numbaconv.cpu import simd
from numbaconv.cpu.runtime.compiler import compiled, inlined

COUNTER_PITCH = 2 * CACHE_LINE // 8  # so that two parts' counts share no cache line


class Part(NamedTuple):
    number: int
    parts: int
    jobs_taken: types.CPointer  # for each part, a count of its own jobs that have been taken


@inlined
def share_of(part: Part, items: int) -> tuple[int, int]:
    """Static scheduling: where this part's even share of the items starts and stops."""
    return items * part.number // part.parts, items * (part.number + 1) // part.parts


@compiled
def take_jobs(part: Part, jobs: int) -> Iterator[int]:
    """Work stealing: the jobs of this part's share, then what is left of the other parts' shares.

    Own jobs come first because their data tends to be in that core's caches, from the last call.
    """
    for turn in range(part.parts):
        owner = (part.number + turn) % part.parts
        first, stop = jobs * owner // part.parts, jobs * (owner + 1) // part.parts
        while True:
            job = first + simd.fetch_and_increment(part.jobs_taken, owner * COUNTER_PITCH)
            if job >= stop:
                break
            yield job
