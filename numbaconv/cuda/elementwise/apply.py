"""Store a formula's result for every element, by a grid-stride loop.

    for first in 0, 4, ..., stride:                 # a thread each
        load the coefficients of the four channels at `first`
        for offset in first, first + stride, ...:
            results[offset : offset + 4] = formula(operands[offset : offset + 4], coefficients)

If the size or the channels are no multiple of four, an access takes one element instead.
"""

from functools import cache
from math import prod

from numbaconv.core.formulas import Formula
from numbaconv.core.problem import ElementwiseProblem
from numbaconv.core.task import Extras, Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda.common import limits
from numbaconv.cuda.common.intrinsics import zero_for
from numbaconv.cuda.elementwise.grid_stride import FormulaArrays, GridStride, first_element
from numbaconv.cuda.elementwise.lanes import Access
from numbaconv.cuda.runtime.aliases import DeviceArray, KernelFunction
from numbaconv.cuda.runtime.compiler import THREADS, named_kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, Runtime

# The elements of one thread. It gets more than the least only if the GPU is full anyway.
LEAST_SHARE, MOST_SHARE = 4, 16


@cache
def apply_kernel(formula: Formula, access: Access) -> KernelFunction:
    evaluate, width, read, write = (
        access.evaluator(formula),
        access.width,
        access.read,
        access.write,
    )

    @named_kernel(f"{formula.__name__}_{access.name}")
    def apply(given: FormulaArrays, loop: GridStride) -> None:
        zero = zero_for(given.results[0])
        offset, channel = first_element(loop, width)
        coefficients = read(zero, given.coefficients, channel)
        while offset < loop.size:
            operands = read(zero, given.operands, offset)
            write(given.results, offset, evaluate(operands, coefficients))
            offset += loop.stride

    return apply


def plan(task: Task, multiprocessors: int) -> Plan:
    problem: ElementwiseProblem = task.problem
    size, resident = prod(problem.shape), multiprocessors * limits.RESIDENT_THREADS
    access = Access.widest_for(size, problem.period)
    each = min(max(size // resident, LEAST_SHARE), MOST_SHARE)
    loop = GridStride.of(problem, problem.period or 1, ceil_div(size, each) * access.width)
    function = apply_kernel(problem.formula, access)
    launch = GpuLaunch(function, loop.count_blocks(access), THREADS, (loop,))

    def run(runtime: Runtime, *given: DeviceArray, extras: Extras) -> None:
        runtime.launch(launch, FormulaArrays.of(task, given))

    return Plan(run, 0)
