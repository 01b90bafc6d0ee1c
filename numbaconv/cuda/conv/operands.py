"""The arrays of a pass, by name. Every pass multiplies a source by a factor:

    pass                source    factor    result
    forward             x         weight    y
    input gradient      dy        weight    dx
    weight gradient     x         dy        dweight

Every plan in this folder is run as `run(runtime, ConvArrays(...), extras)`.
"""

from typing import NamedTuple

from numbaconv.core import arrays
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Pass, Plan, Planner, Task
from numbaconv.cuda.common.layout import Tensor, with_three_axes
from numbaconv.cuda.runtime.aliases import DeviceArray
from numbaconv.cuda.runtime.launch import Runtime


class ConvArrays(NamedTuple):
    source: DeviceArray
    factor: DeviceArray
    result: DeviceArray
    bias: DeviceArray | None = None  # [channel of the result]


class ConvTensors(NamedTuple):
    """Their shapes and memory orders, with five axes each. All are read in the type of the sums."""

    source: Tensor
    factor: Tensor
    result: Tensor

    @classmethod
    def of(cls, task: Task) -> "ConvTensors":
        problem: ConvProblem = task.problem
        x, weight, y = problem.input_shape, problem.weight_shape, problem.output_shape
        gradients = {Pass.CONV_INPUT: (y, weight, x), Pass.CONV_WEIGHT: (x, y, weight)}
        shapes = gradients.get(task.pass_, (x, weight, y))
        pairs = zip(shapes, (*task.operands[:2], *task.results), strict=True)
        dtype = arrays.sum_dtype(task.results[0].dtype)
        return cls(*(Tensor.of(with_three_axes(shape), form, dtype) for shape, form in pairs))

    def over(self, given: ConvArrays) -> "ConvTensors":
        return ConvTensors(*map(Tensor.over, self, (given.source, given.factor, given.result)))


def with_named_arrays(planner: Planner) -> Planner:
    """Let a plan of this folder take its arrays one by one, as the device passes them."""

    def plan(task: Task, multiprocessors: int) -> Plan:
        inner = planner(task, multiprocessors)

        def run(runtime: Runtime, *given: DeviceArray, extras: Extras) -> None:
            source, factor, *bias, result = given
            inner.run(runtime, ConvArrays(source, factor, result, *bias), extras)

        return inner.wrapped(run)

    return plan
