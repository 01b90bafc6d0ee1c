"""Run a formula on every element: to store its results, or to add them up by channel.

    lanes.py         a thread's accesses, of one element or of a vec4
    grid_stride.py   which elements a thread gets
    apply.py         stores a formula's results
    sums.py          adds them up by channel, in channels-last arrays
    plane_sums.py    the bias gradient of a channels-first array
    elementary.py    the exponential, and the other functions that formulas call
    cross_entropy.py the loss and its gradient

The formulas themselves are in `core/formulas/`.
"""

from numbaconv.core.task import Pass, Plan, Planner, Task
from numbaconv.cuda.common.layout import with_flat_pixels
from numbaconv.cuda.elementwise import apply, cross_entropy, elementary, plane_sums, sums  # noqa: F401


def plan_bias_gradient(task: Task, multiprocessors: int) -> Plan:
    """A formula's operands are made channels-last for it, but `dy` is summed as it lies."""
    _, channels, pixels = with_flat_pixels(task.problem.shape)
    has_planes = pixels > 1 and (channels == 1 or not task.operands[0].channels_last)
    return (plane_sums if has_planes else sums).plan(task, multiprocessors)


PLANNERS: dict[Pass, Planner] = {
    Pass.APPLY: apply.plan,
    Pass.FORMULA_SUM: sums.plan,
    Pass.CHANNEL_SUM: plan_bias_gradient,
    Pass.CROSS_ENTROPY: cross_entropy.plan,
}
