"""Best-of timing on a machine whose speed drifts."""

from collections.abc import Callable
from time import perf_counter, sleep

ROUNDS = 5
LEAST_RUNS, LEAST_SECONDS = 2, 0.01  # in each turn


def seconds(run: Callable[[], object]) -> float:
    start = perf_counter()
    run()
    return perf_counter() - start


def best_times(*sides: Callable[[], object], pause: float = 0) -> list[float]:
    """The sides take turns, and each turn starts with a warm-up: ten timed runs each, or more.

    A `pause` before each turn lets the caches go cold, so a turn then lasts twice as long as that.
    """
    least_seconds = max(LEAST_SECONDS, 2 * pause)
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(ROUNDS):
        for run, own in zip(sides, times, strict=True):
            sleep(pause)
            runs = max(LEAST_RUNS, int(least_seconds / seconds(run)))
            own += [seconds(run) for _ in range(runs)]
    return [min(own) for own in times]
