"""The CPU device."""

from numbaconv.core.device import Algorithm, Device
from numbaconv.core.task import Pass
from numbaconv.cpu import channel_sum, direct, elementwise, pooling
from numbaconv.cpu.gemm import GEMM
from numbaconv.cpu.simd import TARGET
from numbaconv.cpu.stencil import STENCIL
from numbaconv.cpu.strips import DEPTHWISE, VECTOR
from numbaconv.cpu.threads import thread_count
from numbaconv.cpu.winograd import WINOGRAD

DIRECT = Algorithm(
    "direct",
    direct.PLANNERS
    | pooling.PLANNERS
    | elementwise.PLANNERS
    | {Pass.CHANNEL_SUM: channel_sum.plan},
)
CPU = Device(
    "cpu",
    f"{TARGET.name} vectors",
    algorithms=(DEPTHWISE, STENCIL, WINOGRAD, GEMM, VECTOR, DIRECT),
    workers=thread_count,
)
