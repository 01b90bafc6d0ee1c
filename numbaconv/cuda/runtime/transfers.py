"""Bring a call's arrays to a runtime. NumPy's are copied there and back, and CuPy's stay put."""

from functools import partial

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Array
from numbaconv.core.device import Algorithm
from numbaconv.core.task import Extras, Plan, Planner, Task
from numbaconv.cuda.runtime.aliases import DeviceArray
from numbaconv.cuda.runtime.launch import Runtime, map_arrays


def on_runtime(runtime: Runtime, algorithm: Algorithm) -> Algorithm:
    """The plans of `algorithm` are run as `run(runtime, *flat_arrays, extras=...)`."""
    pairs = algorithm.planners.items()
    return algorithm._replace(planners={key: partial(_plan, runtime, each) for key, each in pairs})


def _plan(runtime: Runtime, planner: Planner, task: Task, multiprocessors: int) -> Plan:
    inner, count = planner(task, multiprocessors), len(task.operands)
    run_there = runtime.runner(inner)

    def upload(array: Array) -> DeviceArray:
        return runtime.upload(arrays.flat(array))

    def run(*given: Array, extras: Extras) -> None:
        if not isinstance(given[0], np.ndarray):
            # The step has made the arrays' GPU the current one.
            run_there(*given, extras=extras)
            return
        operands, results = given[:count], given[count:]
        with runtime.active():
            extras = extras._replace(epilogue=map_arrays(upload, extras.epilogue))
            copies = [runtime.empty(result.size, result.dtype) for result in results]
            run_there(*map(upload, operands), *copies, extras=extras)
            for copy, result in zip(copies, results, strict=True):
                runtime.download(copy, arrays.flat(result))

    return inner.wrapped(run)
