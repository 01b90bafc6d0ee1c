"""The bias gradient: each channel of `dy`, summed in float64."""

from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.task import Extras, Plan, Task
from numbaconv.cpu import limits, simd
from numbaconv.cpu.jit import compiled
from numbaconv.cpu.limits import BURST
from numbaconv.cpu.simd import read
from numbaconv.cpu.threads import flat_operand, parallel


@compiled(fastmath={"reassoc"})
def sum_run(dy: np.ndarray, start: int, length: int) -> float:
    total = 0.0
    for index in range(start, start + length):
        total += read(dy, index)
    return total


@compiled
def add_columns(totals: np.ndarray, buffer: np.ndarray, slots: np.ndarray) -> None:
    """Add the rows that start at `slots` to the float64 `totals`."""
    simd.keep_small()
    lanes = simd.lanes_of(buffer)
    for first in range(0, len(slots), BURST):
        for column in range(0, len(totals), lanes):
            width, total = min(lanes, len(totals) - column), simd.splat(buffer, 0)
            for row in range(first, min(first + BURST, len(slots))):
                total += simd.load(buffer, buffer, read(slots, row) + column, width)
            simd.add_to(total, totals, column, width)


def store_bias(sums: np.ndarray, dbias: np.ndarray | None) -> None:
    """Add up the rows of partial sums, if the bias gradient is wanted."""
    if dbias is not None:
        with np.errstate(invalid="ignore", over="ignore"):
            dbias[:] = sums[:, : len(dbias)].sum(axis=0)


@parallel
def sum_channels(part: int, dy: np.ndarray, sums: np.ndarray, channels: int, run: int) -> None:
    """`dy` is rows that hold a run of values for each channel. Add this part's rows to its sums."""
    totals, rows = sums[part], len(dy) // (channels * run)
    for row in range(rows * part // len(sums), rows * (part + 1) // len(sums)):
        if run == 1:
            for channel in range(channels):
                totals[channel] += read(dy, row * channels + channel)
        else:
            for channel in range(channels):
                totals[channel] += sum_run(dy, (row * channels + channel) * run, run)


def plan(task: Task, threads: int) -> Plan:
    shape, channels = task.problem.shape, task.problem.shape[1]
    run_length = arrays.dense_steps(shape, task.operands[0].channels_last)[1]
    row_size = channels + arrays.CACHE_LINE  # so that two threads share no line
    parts = min(
        limits.parts_for(prod(shape) * limits.MOVE_COST, threads), limits.affordable(8 * row_size)
    )

    def run(dy: np.ndarray, dbias: np.ndarray, *, extras: Extras) -> None:
        sums = np.zeros((parts, row_size))
        sum_channels(parts, flat_operand(dy), sums, channels, run_length)
        store_bias(sums, dbias)

    return Plan(run, 8 * parts * row_size)
