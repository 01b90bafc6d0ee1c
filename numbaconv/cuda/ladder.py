"""The CUDA algorithms, and when each is the one to use."""

from collections.abc import Callable
from math import gcd, prod

from numbaconv.core.device import Algorithm
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Pass, Planner, Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda import depthwise, direct, elementwise, gemm, limits, pooling, tensor_core, tiled
from numbaconv.cuda.layout import Layout
from numbaconv.cuda.non_finite import with_any_weights
from numbaconv.cuda.padding import with_any_mode, without_padding
from numbaconv.cuda.pieces import in_pieces, most_images, scratch_allowed
from numbaconv.cuda.sweep_plans import by_sweeps, by_tap
from numbaconv.cuda.sweeps import list_sweeps

CONVOLUTIONS = Pass.CONV, Pass.CONV_INPUT, Pass.CONV_WEIGHT
# `gemm` pads the columns to 32 at the least, and `tiled` fetches the source again for every four.
FEW_COLUMNS = 8
# Each sweep is two launches. With more, one launch of plain loops is quicker.
MOST_SWEEPS = 256


def _tuned(
    name: str,
    correlation: Planner,
    weight_gradient: Planner | None,
    rejects: Callable[[Task], str | None] = lambda task: None,
    prefers: Callable[[Task], bool] = lambda task: True,
) -> Algorithm:
    """The tuned kernels all pad with zeros, index in 32 bits, and sum in plain float32."""
    passes = zip(CONVOLUTIONS, (correlation, correlation, weight_gradient), strict=True)
    planners = {
        pass_: with_any_weights(in_pieces(with_any_mode(planner)))
        for pass_, planner in passes
        if planner
    }

    def rejection(task: Task) -> str | None:
        if not most_images(task.problem):
            return "a single image, with its padding, is too large for 32-bit indices"
        return rejects(task)

    def preference(task: Task) -> bool:
        if not task.problem.batch:
            return prefers(task)
        return (
            prefers(task)
            and _is_ordinary(task)
            and planners[task.pass_](task, 1).workspace_bytes <= scratch_allowed(task)
        )

    return Algorithm(name, planners, rejection, preference)


def _is_ordinary(task: Task) -> bool:
    problem: ConvProblem = task.problem
    if task.pass_ is Pass.CONV_WEIGHT:
        return True
    filters, channels, *taps = problem.weight_shape
    if task.pass_ is Pass.CONV:
        return channels * prod(taps) <= limits.LONGEST_SUM
    phases = [min(w.size, w.stride // gcd(w.stride, w.dilation)) for w in problem.windows]
    longest = filters // problem.groups * prod(map(ceil_div, taps, phases))
    return longest <= limits.LONGEST_SUM and prod(phases) <= MOST_SWEEPS


def _not_depthwise(task: Task) -> str | None:
    problem: ConvProblem = task.problem
    if problem.groups == problem.in_channels == problem.out_channels:
        return None
    return "it needs one input channel and one output channel in each group"


def _halo_too_large(task: Task) -> str | None:
    problem = task.problem if task.problem.pads_with_zeros else without_padding(task.problem)
    layout = Layout.of(problem.input_shape, task.operands[0])  # the halo does not depend on it
    sweeps = list_sweeps(problem, task.pass_ is Pass.CONV_INPUT, layout, layout)
    if all(tiled.tile_for(sweep) for sweep, _ in sweeps):
        return None
    return "the halo of a tile would not fit in shared memory"


def _has_few_columns(task: Task) -> bool:
    problem: ConvProblem = task.problem
    columns = problem.out_channels if task.pass_ is Pass.CONV else problem.in_channels
    return columns // problem.groups <= FEW_COLUMNS


ALGORITHMS = (
    _tuned(
        "depthwise",
        by_sweeps(depthwise.launch_for, by_tap),
        depthwise.plan_weight_gradient,
        _not_depthwise,
        prefers=lambda task: task.problem.groups >= 4 or task.pass_ is Pass.CONV_WEIGHT,
    ),
    _tuned(
        "tensor_core",
        tensor_core.plan_correlation,
        tensor_core.plan_weight_gradient,
        tensor_core.rejects,
        tensor_core.prefers,
    ),
    _tuned("tiled", by_sweeps(tiled.launch_for), None, _halo_too_large, _has_few_columns),
    _tuned(
        "gemm",
        by_sweeps(gemm.launch_for, count_slices=gemm.count_slices),
        gemm.plan_weight_gradient,
    ),
    Algorithm(
        "direct",
        dict.fromkeys(CONVOLUTIONS, direct.plan) | pooling.PLANNERS | elementwise.PLANNERS,
    ),
)
