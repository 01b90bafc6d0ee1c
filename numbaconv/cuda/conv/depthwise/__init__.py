"""Depthwise convolution, in which each channel has a filter of its own.

With no sum over channels there is no matrix product, and memory is the limit. Read `plain.py`
first: it serves any window. `patches.py` has the usual windows compiled in.
"""

from numbaconv.core.device import Algorithm
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Pass, Plan, Task
from numbaconv.cuda.conv.depthwise import patches, plain
from numbaconv.cuda.conv.phases import by_pass


def plan(task: Task, multiprocessors: int) -> Plan:
    kernels = patches if patches.accepts(task) else plain
    planner = kernels.plan_weight_gradient if task.pass_ is Pass.CONV_WEIGHT else kernels.plan
    return planner(task, multiprocessors)


def rejects(task: Task) -> str | None:
    problem: ConvProblem = task.problem
    if problem.groups == problem.in_channels == problem.out_channels:
        return None
    return "it needs one input channel and one output channel in each group"


def is_compiled_in(task: Task) -> bool:
    """Whether the task gets patches, which nothing else beats."""
    return rejects(task) is None and patches.accepts(task)


def prefers(task: Task) -> bool:
    return is_compiled_in(task) or task.problem.groups >= 4 or task.pass_ is Pass.CONV_WEIGHT


ALGORITHM = Algorithm("depthwise", by_pass(plan, plan), rejects, prefers)
