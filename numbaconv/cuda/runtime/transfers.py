"""Bring a call's arrays to a runtime. NumPy's are copied there and back, and CuPy's stay put."""

from functools import partial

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

    def run(*given: Array, extras: Extras) -> None:
        operands, results, stays = given[:count], given[count:], arrays.on_gpu(given[0])

        def flat(array: Array) -> DeviceArray:
            return arrays.flat(array) if stays else runtime.upload(arrays.flat(array))

        with runtime.active():
            if extras.epilogue:
                extras = extras._replace(epilogue=map_arrays(flat, extras.epilogue))
            if stays:
                inner.run(runtime, *map(flat, given), extras=extras)
                return
            copies = [runtime.empty(result.size, result.dtype) for result in results]
            inner.run(runtime, *map(flat, operands), *copies, extras=extras)
            for copy, result in zip(copies, results, strict=True):
                runtime.download(copy, arrays.flat(result))

    return inner.wrapped(run)
