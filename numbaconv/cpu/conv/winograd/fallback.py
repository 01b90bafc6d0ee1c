"""Leave to `gemm` the calls that Winograd cannot make exact, or causal, or fast.

Integer operands must give exact results, and a causal or masked filter must not let a later input
change a single bit. No guard can do that: each result has a rounding error from its whole tile.
A sample of the operands can prove that neither is the case. If it does not, `gemm` takes the call.
"""

from contextlib import suppress

import numpy as np

from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cpu.conv.winograd.early_exit import Abandoned

SAMPLED_VALUES, SAMPLED_CHANNELS = 256, 8


def must_be_causal(task: Task) -> bool:
    return task.pass_ is not Pass.CONV_WEIGHT and task.problem.is_causal


def with_fallback(task: Task, attempt: Plan, plain: Plan) -> Plan:
    def suits(first: np.ndarray, second: np.ndarray) -> bool:
        """These are `x` and `dy` for the weight gradient. Otherwise the second is the weight."""
        if task.pass_ is Pass.CONV_WEIGHT:
            return _has_fractions(first) or _has_fractions(second)
        return _has_fractions(second) and _uses_every_tap(second)

    def run(*given: np.ndarray, extras: Extras) -> object:
        if extras.cached("suits winograd", lambda: suits(*given[:2])):
            with suppress(Abandoned):
                return attempt.run(*given, extras=extras)
        return plain.run(*given, extras=extras)

    return attempt._replace(
        run=run,
        fuses_epilogue=attempt.fuses_epilogue and plain.fuses_epilogue,
        sums_bias=attempt.sums_bias and plain.sums_bias,
    )


def _has_fractions(array: np.ndarray) -> bool:
    """Whether a sample shows that it does not hold integers."""
    step = array.size // SAMPLED_VALUES | 1  # an odd one, or it might stay in one channel
    return any(float(value) % 1 > 0 for value in array.ravel("K")[::step])


def _uses_every_tap(weight: np.ndarray) -> bool:
    """Whether a sample shows that no tap is masked, by being zero in every filter."""
    steps = (slice(None, None, ceil_div(size, SAMPLED_CHANNELS)) for size in weight.shape[:2])
    return all(weight[0, 0].flat) or bool(weight[*steps].any(axis=(0, 1)).all())
