"""Find indices outside their windows, from a kernel's count of the gradients that arrived."""

from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arguments import check_range
from numbaconv.core.arrays import Format
from numbaconv.core.problem import STRAY_INDICES, PoolProblem
from numbaconv.cpu.common.totals import Terms, Totals
from numbaconv.cpu.runtime.launch import unless
from numbaconv.cpu.runtime.workspace import Workspace


class StrayCheck:
    """For a workspace that has the counts in its float64 buffer `arrivals`."""

    def __init__(self, problem: PoolProblem, workspace: Workspace) -> None:
        counts = np.add.outer(workspace.starts("arrivals"), range(workspace.buffers.arrivals.size))
        self._problem = problem
        self._totals = Totals(Terms(counts.ravel(), 1, initial=-float(prod(problem.output_shape))))

    def run(self, memory: np.ndarray, indices: np.ndarray) -> None:
        missing = arrays.empty_beside(memory, (1,), Format(np.dtype(np.float64)))
        self._totals.store(memory, missing)
        unless(missing, lambda: None, self._complain, indices)

    def _complain(self, indices: np.ndarray) -> None:
        check_range(indices, self._problem)
        raise ValueError(STRAY_INDICES)
