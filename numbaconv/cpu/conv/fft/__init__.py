"""Long kernels by the fast Fourier transform: overlap-save, with `numpy.fft` in float64.

    for each block of outputs, shared out among the threads:
        sums = inverse FFT of (FFT of the pixels under the block * conjugate FFT of the filter)
        keep the sums that the circular shift did not wrap, if their error cannot matter
        add up the others by the definition

A transform spreads its rounding errors over a whole block, which would break the promises of
arithmetic. `guard.py` says how they are kept.

    blocks.py            chooses the transforms' size, and packs a block
    correlate.py         the forward pass and the input gradient
    weight_gradient.py
"""

import numpy as np

from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Pass, Plan, Planner, Task
from numbaconv.cpu.common.fallback import must_be_causal, with_fallback
from numbaconv.cpu.conv.fft import blocks, correlate, weight_gradient

SHORTEST = 256  # taps. Below that the definition always wins, and no estimate is needed.


def rejects(task: Task) -> str | None:
    problem: ConvProblem = task.problem
    if any(window.stride > 1 or window.dilation > 1 for window in problem.windows):
        return "it needs a stride and a dilation of 1"
    if _is_double(task) and must_be_causal(task):
        return "in float64, a later input would change the last bits of an earlier output"
    if blocks.best_size(task) is None:
        return "the filters' spectra would take too much memory"
    return None


def prefers(task: Task) -> bool:
    problem: ConvProblem = task.problem
    if np.prod(problem.weight_shape[2:]) < SHORTEST:
        return False
    return blocks.cost(task, blocks.best_size(task)) < problem.macs * (1 + _is_double(task))


def planner(plain: Planner) -> Planner:
    """`plain` takes the float64 calls that must be exact: those with integers, or masked taps."""

    def plan(task: Task, threads: int) -> Plan:
        own = (weight_gradient if task.pass_ is Pass.CONV_WEIGHT else correlate).plan(task, threads)
        return with_fallback(task, own, plain(task, threads)) if _is_double(task) else own

    return plan


def _is_double(task: Task) -> bool:
    return task.results[0].dtype == np.float64
