"""Convolution as an implicit matrix product on a register tile. It accepts every problem."""

from numbaconv.algorithm import Algorithm, Pass
from numbaconv.cpu.gemm import correlate_plan, weight_gradient

GEMM = Algorithm(
    "gemm",
    {
        Pass.CONV: correlate_plan.plan,
        Pass.CONV_INPUT: correlate_plan.plan,
        Pass.CONV_WEIGHT: weight_gradient.plan,
    },
)
