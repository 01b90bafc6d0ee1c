"""Long kernels by the fast Fourier transform: overlap-save, in float64.

    for each block of outputs, shared out among the threads:
        sums = inverse FFT(FFT(the pixels under the block) * conjugate FFT(the filter))
        keep the sums whose windows did not wrap around

A transform spreads its rounding errors over a whole block, which would break the promises of
arithmetic. Sums that those could have changed are added up again, by the definition.

    transform.py         the FFT
    layout.py            chooses its length, and the blocks
    blocks.py            packs two real blocks as one complex signal
    correlate.py         the forward pass and the input gradient
    weight_gradient.py
    guard.py             decides which sums to keep
"""

from math import prod

import numpy as np

from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Pass, Plan, Planner, Task
from numbaconv.cpu.common.fallback import must_be_causal, with_fallback
from numbaconv.cpu.conv.fft import correlate, weight_gradient
from numbaconv.cpu.conv.fft.layout import best_layout, smallest_layout

LEAST_MACS = 2**23  # below this, the gain would never repay the seconds of compiling
SHORTEST = 128  # taps. Below that the definition always wins, and no estimate is needed.


def rejects(task: Task) -> str | None:
    problem: ConvProblem = task.problem
    if any(window.stride > 1 or window.dilation > 1 for window in problem.windows):
        return "it needs a stride and a dilation of 1"
    if _is_double(task) and must_be_causal(task):
        return "in float64, a later input would change the last bits of an earlier output"
    if smallest_layout(task) is None:
        return "the filters' spectra would take too much memory"
    return None


def prefers(task: Task) -> bool:
    problem: ConvProblem = task.problem
    if prod(problem.weight_shape[2:]) < SHORTEST or problem.macs < LEAST_MACS:
        return False
    return best_layout(task, 1).cost(1) < problem.macs * (1 + _is_double(task))


def planner(plain: Planner) -> Planner:
    """`plain` takes the float64 calls that must be exact: those with integers, or masked taps."""

    def plan(task: Task, threads: int) -> Plan:
        kernel = weight_gradient if task.pass_ is Pass.CONV_WEIGHT else correlate
        own = kernel.plan(task, best_layout(task, threads), threads)
        return with_fallback(task, own, plain(task, threads)) if _is_double(task) else own

    return plan


def _is_double(task: Task) -> bool:
    return task.results[0].dtype == np.float64
