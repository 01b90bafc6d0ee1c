"""Winograd's minimal filtering (Lavin and Gray, "Fast Algorithms for Convolutional Neural
Networks", 2016): a tile of outputs from fewer products than the definition has.

F(4x4, 3x3) turns a 6x6 patch of inputs `d` and a 3x3 filter `g` into 4x4 outputs:

    outputs = A.T @ (sum over channels of (G @ g @ G.T) * (B.T @ d @ B)) @ A

That takes 36 products for each pair of channels, where the definition takes 144. The 36 positions
in a transformed patch are its *points*. At each point, the sum over channels for all tiles and all
filters is one matrix product, which runs on the same microkernel as `gemm`.

The input gradient is the same computation on `dy`, with the filter mirrored, its two channel axes
exchanged, and a padding of `kernel span - 1 - padding`.

    panel, NR   NR neighbouring target channels, a few vectors wide: the *columns* of a product
    block       up to 64 tiles, whose buffers fit the cache
    item, job   one panel of one block; a run of items that one thread takes
    part        one thread's call of a kernel
    epilogue    what a layer does to a result as it is stored: a norm, a sum, an activation
    frozen      weights that never change, so that their transform is made only once

Read in this order:

    matrices.py, transforms.py   A, B and G, and the code that applies them
    tiling.py, blocks.py         how outputs are cut into tiles, and tiles grouped into blocks
    correlate/kernel.py          the forward pass and the input gradient
    weight_gradient/kernel.py    the weight gradient

The transforms add rounding errors that the definition does not have. `guard.py` finds the results
that those could spoil, and each kernel's `mending.py` computes them again. `early_exit.py` and
`common/fallback.py` give up a whole call. A first reading can skip them all.

This file estimates which tile is fastest, and whether that beats `gemm`.
"""

from math import prod

from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Pass, Plan, Planner, Task
from numbaconv.cpu.common.fallback import must_be_causal, with_fallback
from numbaconv.cpu.common.microkernel import can_take_pairs
from numbaconv.cpu.conv.winograd import correlate, weight_gradient
from numbaconv.cpu.conv.winograd.tiling import MOST_DILATION, Tiling, schemes
from numbaconv.cpu.runtime import limits

# What one transformed value costs, and the guard's work for each point and lane of a tile. These
# were measured, in multiply-adds of the microkernel.
INPUT_COST, OUTPUT_COST, FILTER_COST, GUARD_COST = 18, 10, 10, 8
LEAST_MACS = 2**23  # below this, the gain would never repay the seconds of compiling


def rejects(task: Task) -> str | None:
    problem: ConvProblem = task.problem
    if problem.groups > 1 or any(window.stride > 1 for window in problem.windows):
        return "it needs a stride of 1 and a single group"
    if not any(schemes(problem)):
        return f"it needs a height or width of 3 or 5 taps, dilated by at most {MOST_DILATION}"
    return None


def prefers(task: Task) -> bool:
    problem: ConvProblem = task.problem
    if problem.macs < LEAST_MACS or must_be_causal(task):
        return False
    tiling = _best_tiling(task)
    columns, outputs = tiling.panels.total * tiling.panels.width, prod(tiling.outputs)
    weights = tiling.channels * prod(problem.weight_shape[2:]) * columns
    gemm_cost = (
        weights * _weight_cost(outputs, task) / (1 + can_take_pairs(task))
        + outputs * columns * OUTPUT_COST
    )
    return tiling.panels.columns > tiling.lanes // 2 and _cost(tiling, task) < 0.9 * gemm_cost


def stand_in(task: Task) -> str | None:
    """A tile's later inputs change the last bits of its earlier outputs."""
    return "gemm" if must_be_causal(task) else None


def planner(fallback: Planner) -> Planner:
    """`fallback` takes the calls whose values Winograd cannot make exact, or causal, or fast."""

    def plan(task: Task, threads: int) -> Plan:
        plain = fallback(task, threads)
        kernel = weight_gradient if task.pass_ is Pass.CONV_WEIGHT else correlate
        return with_fallback(task, kernel.plan(task, _best_tiling(task), threads, plain), plain)

    return plan


def _best_tiling(task: Task) -> Tiling:
    tilings = (Tiling(task, scheme) for scheme in schemes(task.problem))
    return min(tilings, key=lambda tiling: _cost(tiling, task))


def _cost(tiling: Tiling, task: Task) -> float:
    columns = tiling.panels.total * tiling.panels.width
    inputs = tiling.outer_taps * tiling.padded(tiling.channels)
    transforms = INPUT_COST * inputs + OUTPUT_COST * columns + GUARD_COST * tiling.lanes
    products = tiling.k_size * columns * _weight_cost(tiling.all_tiles, task)
    return tiling.scheme.points * (products + tiling.all_tiles * transforms)


def _weight_cost(uses: float, task: Task) -> float:
    """A value of a panel is either made for this call, or fetched while the microkernel runs."""
    return max(uses, limits.MOVE_COST) if task.is_frozen else max(uses, 4) + FILTER_COST
