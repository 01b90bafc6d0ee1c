"""Winograd's minimal filtering: a tile of outputs from fewer products than the definition has."""

from numbaconv.algorithm import Algorithm, Pass, Plan, Task
from numbaconv.cpu.winograd import correlate_plan, weight_gradient
from numbaconv.cpu.winograd.tiling import MOST_DILATION, Tiling, schemes
from numbaconv.problem import ConvProblem


def _rejects(task: Task) -> str | None:
    problem: ConvProblem = task.problem
    if problem.groups > 1 or any(window.stride > 1 for window in problem.windows):
        return "it needs a stride of 1 and a single group"
    if not any(schemes(problem)):
        return f"it needs a height or width of 3 or 5 taps, dilated by at most {MOST_DILATION}"
    if task.pass_ is Pass.CONV_INPUT and not problem.pads_with_zeros:
        return "its input gradient needs zero padding"
    return None


def _best_tiling(task: Task) -> Tiling:
    return [Tiling(task, scheme) for scheme in schemes(task.problem)][PICK]


PICK = 0


def _plan(task: Task, threads: int) -> Plan:
    planner = weight_gradient if task.pass_ is Pass.CONV_WEIGHT else correlate_plan
    return planner.plan(task, _best_tiling(task), threads)


WINOGRAD = Algorithm(
    "winograd",
    dict.fromkeys((Pass.CONV, Pass.CONV_INPUT, Pass.CONV_WEIGHT), _plan),
    _rejects,
    lambda task: min(task.problem.in_channels, task.problem.out_channels) >= 16,
)
