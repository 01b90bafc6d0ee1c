"""The CPU's algorithms, in the order in which `"auto"` considers them.

Only this file knows them all, so it is here that one is given another to fall back on.
"""

from collections.abc import Callable

from numbaconv.core.device import Algorithm, Device
from numbaconv.core.task import Pass, Plan, Planner, Task
from numbaconv.cpu import cross_entropy, elementwise, resize, softmax
from numbaconv.cpu.common import non_finite, padding
from numbaconv.cpu.conv import bias_gradient, depthwise, direct, fft, gemm, stencil, winograd
from numbaconv.cpu.pooling import direct as direct_pooling
from numbaconv.cpu.pooling import separable, vector
from numbaconv.cpu.runtime.threads import thread_count
from numbaconv.cpu.simd import TARGET

Rejects = Callable[[Task], str | None]


def _by_pass(forward: Planner, input_gradient: Planner, weights: Planner) -> dict[Pass, Planner]:
    return {Pass.CONV: forward, Pass.CONV_INPUT: input_gradient, Pass.CONV_WEIGHT: weights}


def _any_mode(planner: Planner) -> Planner:
    return padding.with_any_mode(planner, gemm.plan_margins)


def _any_weights(planner: Planner) -> Planner:
    return non_finite.with_any_weights(planner, gemm.plan)


def _or_padding(rejects: Rejects, passes: tuple[Pass, ...] = (Pass.CONV_INPUT,)) -> Rejects:
    """Also reject what `_any_mode` cannot serve, in the passes that go through it."""
    return lambda task: (
        rejects(task)
        or (padding.rejects(task) or gemm.rejects_margins(task) if task.pass_ in passes else None)
    )


_depthwise, _winograd = _any_mode(_any_weights(depthwise.plan)), winograd.planner(gemm.plan)
_stencil = Algorithm(
    "stencil",
    _by_pass(stencil.plan, _any_mode(_any_weights(stencil.plan)), stencil.plan),
    _or_padding(stencil.rejects),
    stencil.prefers,
)


def _plain_product(task: Task, threads: int) -> Plan:
    is_stencil = _stencil.rejection(task) is None and _stencil.prefers(task)
    return (_stencil.planners[task.pass_] if is_stencil else gemm.plan)(task, threads)


_fft = fft.planner(_plain_product)
ALGORITHMS = (
    Algorithm(
        "fft",
        _by_pass(_fft, _any_mode(_any_weights(_fft)), _fft),
        _or_padding(fft.rejects),
        fft.prefers,
    ),
    Algorithm(
        "depthwise",
        _by_pass(_depthwise, _depthwise, _any_mode(depthwise.plan)),
        _or_padding(depthwise.rejects, tuple(Pass)),
        depthwise.prefers,
    ),
    _stencil,
    Algorithm(
        "winograd",
        _by_pass(_winograd, _any_mode(_winograd), _winograd),
        _or_padding(winograd.rejects),
        winograd.prefers,
        winograd.stand_in,
    ),
    Algorithm("gemm", _by_pass(gemm.plan, gemm.plan, gemm.plan), prefers=gemm.prefers),
    Algorithm(
        "separable",
        dict.fromkeys(separable.PASSES, separable.plan)
        | {Pass.MAX_INPUT: direct_pooling.searching_again(separable.plan)},
        separable.rejects,
        separable.prefers,
    ),
    Algorithm("vector", dict.fromkeys(vector.PASSES, vector.plan), vector.rejects, vector.prefers),
    Algorithm(
        "direct",
        _by_pass(direct.plan, direct.plan, direct.plan)
        | direct_pooling.PLANNERS
        | elementwise.PLANNERS
        | {Pass.CHANNEL_SUM: bias_gradient.plan, Pass.CROSS_ENTROPY: cross_entropy.plan}
        | {Pass.RESIZE: resize.plan, Pass.SOFTMAX: softmax.plan},
    ),
)
CPU = Device("cpu", f"{TARGET.name} vectors", algorithms=ALGORITHMS, workers=thread_count)
