"""Softmax cross-entropy and its gradient. NumPy's vectorised `exp` does most of the work."""

from math import prod

import numpy as np

from numbaconv.core.task import Extras, Plan, Task


@np.errstate(invalid="ignore", over="ignore")
def _run(
    logits: np.ndarray, labels: np.ndarray, dlogits: np.ndarray, losses: np.ndarray, extras: Extras
) -> None:
    shifted, labels = logits.astype(losses.dtype), labels.astype(np.intp, copy=False)
    shifted -= shifted.max(axis=1, keepdims=True)
    chosen = np.take_along_axis(shifted, labels, axis=1)
    gradient = np.exp(shifted, out=shifted)
    total = gradient.sum(axis=1, keepdims=True)
    losses[...] = np.log(total) - chosen
    gradient /= total
    np.put_along_axis(gradient, labels, np.exp(chosen) / total - 1, axis=1)
    dlogits[...] = gradient / labels.size


def plan(task: Task, threads: int) -> Plan:
    return Plan(_run, 2 * prod(task.problem.shape) * task.results[1].dtype.itemsize)
