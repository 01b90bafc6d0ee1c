"""The CUDA algorithms, in the order in which `"auto"` tries them."""

from math import prod

from numbaconv.core.device import Algorithm
from numbaconv.core.phases import count_phases
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Pass, Planner, Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda import elementwise, pooling
from numbaconv.cuda.common import limits
from numbaconv.cuda.conv import depthwise, direct, gemm, stencil, tensor_core, tiled
from numbaconv.cuda.conv.batch_chunks import in_batch_chunks, most_images, scratch_allowed
from numbaconv.cuda.conv.non_finite import with_any_weights
from numbaconv.cuda.conv.operands import with_named_arrays
from numbaconv.cuda.conv.padding import with_any_mode
from numbaconv.cuda.pooling.tuned import ALGORITHMS as TUNED_POOLS
from numbaconv.cuda.runtime.launch import Runtime
from numbaconv.cuda.runtime.transfers import on_runtime

# Each stride phase is a launch. With more, one launch of plain loops is quicker.
MOST_PHASES = 256


def algorithms_on(runtime: Runtime) -> tuple[Algorithm, ...]:
    on_tensor_cores = tensor_core.algorithm(runtime.capability)
    for_windows = stencil.ALGORITHM._replace(prefers=_prefers_stencil), depthwise.ALGORITHM
    tuned = map(_completed, (*for_windows, on_tensor_cores, tiled.ALGORITHM, gemm.ALGORITHM))
    by_definition = dict.fromkeys(direct.KERNELS, with_named_arrays(direct.plan))
    last = Algorithm("direct", by_definition | pooling.PLANNERS | elementwise.PLANNERS)
    return tuple(on_runtime(runtime, each) for each in (*tuned, *TUNED_POOLS, last))


def _prefers_stencil(task: Task) -> bool:
    return stencil.prefers(task) and not depthwise.is_compiled_in(task)


def _completed(tuned: Algorithm) -> Algorithm:
    """A tuned algorithm pads with zeros, indexes in 32 bits, and sums in plain float32."""
    planners = {pass_: _for_any_task(planner) for pass_, planner in tuned.planners.items()}

    def rejects(task: Task) -> str | None:
        if not most_images(task.problem):
            return "a single image, with its padding, is too large for 32-bit indices"
        return tuned.rejects(task)

    def prefers(task: Task) -> bool:
        if not task.problem.batch:
            return tuned.prefers(task)
        if not (tuned.prefers(task) and _is_ordinary(task)):
            return False
        return planners[task.pass_](task, 1).workspace_bytes <= scratch_allowed(task)

    return Algorithm(tuned.name, planners, rejects, prefers)


def _for_any_task(planner: Planner) -> Planner:
    """Add the padding modes, batches of any size, and weights that are not finite."""
    planner = in_batch_chunks(with_any_mode(planner))
    return with_named_arrays(with_any_weights(planner, direct.input_gradient_at))


def _is_ordinary(task: Task) -> bool:
    """Whether its sums are short enough for plain float32, and its stride phases few."""
    problem: ConvProblem = task.problem
    if task.pass_ is Pass.CONV_WEIGHT:
        return True
    filters, channels, *taps = problem.weight_shape
    if task.pass_ is Pass.CONV:
        return channels * prod(taps) <= limits.LONGEST_SUM
    phases = [*map(count_phases, problem.windows)]
    longest = filters // problem.groups * prod(map(ceil_div, taps, phases))
    return longest <= limits.LONGEST_SUM and prod(phases) <= MOST_PHASES
