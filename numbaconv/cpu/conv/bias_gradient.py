"""The bias gradient: each channel of `dy`, summed in float64.

`dy` is read as `[row, channel, run]`: a run is a plane or, with channels innermost, one value.

    for each row of this thread's share, and each channel:
        totals[channel] += the sum of the run
"""

from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.task import Extras, Plan, Task
from numbaconv.cpu.common.totals import Terms, Totals
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.kernel import Flat, Part, compiled, parallel, share_of
from numbaconv.cpu.runtime.launch import Launch, flat_operand
from numbaconv.cpu.runtime.workspace import Buffer, Workspace
from numbaconv.cpu.simd import read


class Buffers(NamedTuple):
    totals: Flat  # [channel]


@compiled(fastmath={"reassoc"})
def sum_run(dy: Flat, start: int, length: int) -> float:
    total = 0.0
    for index in range(start, start + length):
        total += read(dy, index)
    return total


@parallel
def sum_channels(part: Part, dy: Flat, run: int, buffers: Buffers) -> None:
    totals, channels = buffers.totals, len(buffers.totals)
    for row in range(*share_of(part, len(dy) // (channels * run))):
        if run == 1:
            for channel in range(channels):
                totals[channel] += read(dy, row * channels + channel)
        else:
            for channel in range(channels):
                totals[channel] += sum_run(dy, (row * channels + channel) * run, run)


def plan(task: Task, threads: int) -> Plan:
    shape = task.problem.shape
    parts = limits.parts_for(prod(shape) * limits.MOVE_COST, threads)
    workspace = Workspace(Buffers, parts, totals=Buffer(shape[1], np.float64, is_zeroed=True))
    launch = Launch(
        sum_channels, arrays.dense_steps(shape, task.operands[0].channels_last)[1], workspace
    )
    totals = Totals(Terms(workspace.starts("totals"), shape[1]))

    def run(dy: np.ndarray, dbias: np.ndarray, *, extras: Extras) -> None:
        totals.store(launch(flat_operand(dy)), dbias)

    return Plan(run, workspace.bytes)
