"""Convolution as an implicit matrix product on a register tile. It accepts every problem."""

from numbaconv.algorithm import Algorithm, Pass, Plan, Task
from numbaconv.cpu.gemm import correlate_plan, few_channels, weight_gradient


def _plan_input_gradient(task: Task, threads: int) -> Plan:
    return (few_channels if few_channels.suits(task) else correlate_plan).plan(task, threads)


GEMM = Algorithm(
    "gemm",
    {
        Pass.CONV: correlate_plan.plan,
        Pass.CONV_INPUT: _plan_input_gradient,
        Pass.CONV_WEIGHT: weight_gradient.plan,
    },
)
