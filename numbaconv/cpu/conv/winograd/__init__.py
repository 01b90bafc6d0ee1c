"""Winograd's minimal filtering: a tile of outputs from fewer products than the definition has."""

from math import prod

from numbaconv.core.device import Algorithm
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Pass, Plan, Task
from numbaconv.cpu import limits, modes
from numbaconv.cpu.gemm import GEMM
from numbaconv.cpu.winograd import correlate_plan, weight_gradient_plan
from numbaconv.cpu.winograd.handover import must_be_causal, with_handover
from numbaconv.cpu.winograd.tiling import MOST_DILATION, Tiling, schemes

# What one transformed value costs, and the guard's work for each point and lane of a tile.
INPUT_COST, OUTPUT_COST, FILTER_COST, GUARD_COST = 18, 10, 10, 8
LEAST_MACS = 2**23  # below this, the gain would never repay the seconds of compiling


def _rejects(task: Task) -> str | None:
    problem: ConvProblem = task.problem
    if problem.groups > 1 or any(window.stride > 1 for window in problem.windows):
        return "it needs a stride of 1 and a single group"
    if not any(schemes(problem)):
        return f"it needs a height or width of 3 or 5 taps, dilated by at most {MOST_DILATION}"
    return modes.rejects(task) if task.pass_ is Pass.CONV_INPUT else None


def _cost(tiling: Tiling, task: Task) -> float:
    """In multiply-adds of the register tile. The weights of the terms were measured."""
    depth, columns = tiling.layers * tiling.channels, tiling.panels.total * tiling.panels.width
    inputs = tiling.layers * tiling.padded(tiling.channels)
    transforms = INPUT_COST * inputs + OUTPUT_COST * columns + GUARD_COST * tiling.lanes
    each_filter = _filter_cost(tiling.all_tiles, task)
    return tiling.scheme.points * (depth * columns * each_filter + tiling.all_tiles * transforms)


def _filter_cost(uses: float, task: Task) -> float:
    """A value of a panel is either made for this call, or fetched while the product runs."""
    return max(uses, limits.MOVE_COST) if task.is_frozen else max(uses, 4) + FILTER_COST


def _best_tiling(task: Task) -> Tiling:
    tilings = (Tiling(task, scheme) for scheme in schemes(task.problem))
    return min(tilings, key=lambda tiling: _cost(tiling, task))


def _prefers(task: Task) -> bool:
    problem: ConvProblem = task.problem
    if problem.macs < LEAST_MACS or must_be_causal(task):
        return False
    tiling = _best_tiling(task)
    columns, outputs = tiling.panels.total * tiling.panels.width, prod(tiling.outputs)
    filters = tiling.channels * prod(problem.weight_shape[2:]) * columns
    plain = filters * _filter_cost(outputs, task) + outputs * columns * OUTPUT_COST
    return tiling.panels.columns > tiling.lanes // 2 and _cost(tiling, task) < 0.9 * plain


def _plan(task: Task, threads: int) -> Plan:
    plain = GEMM.planners[task.pass_](task, threads)
    if must_be_causal(task):
        return plain
    planner = weight_gradient_plan if task.pass_ is Pass.CONV_WEIGHT else correlate_plan
    return with_handover(task, planner.plan(task, _best_tiling(task), threads), plain)


WINOGRAD = Algorithm(
    "winograd",
    {Pass.CONV: _plan, Pass.CONV_INPUT: modes.for_any(_plan), Pass.CONV_WEIGHT: _plan},
    _rejects,
    _prefers,
)
