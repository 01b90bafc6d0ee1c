"""The CPU device."""

from numbaconv.algorithm import Algorithm, Pass
from numbaconv.cpu import cellwise, channel_sum, direct, pooling
from numbaconv.cpu.gemm import GEMM
from numbaconv.cpu.simd import TARGET
from numbaconv.cpu.stencil import STENCIL
from numbaconv.cpu.strips import DEPTHWISE, VECTOR
from numbaconv.cpu.threads import thread_count
from numbaconv.cpu.winograd import WINOGRAD
from numbaconv.device import Device

DIRECT = Algorithm(
    "direct",
    direct.PLANNERS | pooling.PLANNERS | cellwise.PLANNERS | {Pass.CHANNEL_SUM: channel_sum.plan},
)
CPU = Device(
    "cpu",
    f"{TARGET.name} vectors",
    algorithms=(DEPTHWISE, STENCIL, WINOGRAD, GEMM, VECTOR, DIRECT),
    workers=thread_count,
)
