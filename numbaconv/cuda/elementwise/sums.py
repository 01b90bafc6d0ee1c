"""Add up a formula's results by channel, in channels-last arrays: a reduction in three stages.

    for first in 0, 4, ..., stride:                 # a thread each
        for offset in first, first + stride, ...:
            totals += formula(operands[offset : offset + 4], coefficients)
    for block, channel:                             # through shared memory
        partial_sums[block, channel] = the sum of the block's totals for that channel
    sums = partial_sums[0] + partial_sums[1] + ...  # in further launches

Every stage is a compensated sum in a fixed order.
"""

from functools import cache
from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.formulas import Formula
from numbaconv.core.problem import ElementwiseProblem
from numbaconv.core.task import Extras, Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda.common import limits
from numbaconv.cuda.common.intrinsics import read, write, zero_for
from numbaconv.cuda.common.reduction import CompensatedSum, SumTree, start_sum, value_of
from numbaconv.cuda.elementwise.grid_stride import FormulaArrays, GridStride, divide, first_element
from numbaconv.cuda.elementwise.lanes import Access
from numbaconv.cuda.runtime.aliases import DeviceArray, KernelFunction, Pointer, Scalar
from numbaconv.cuda.runtime.compiler import THREADS, cuda, device_function, int32, named_kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, Runtime

# A formula has one result or two, so its first and its last may be the same.
Totals = tuple[CompensatedSum, CompensatedSum]


def add_results(totals: Totals, results: tuple[Scalar, ...]) -> Totals:
    return totals[0] + results[0], totals[1] + results[-1]


@device_function
def store_block_sums(totals: Pointer, length: int, loop: GridStride, partial_sums: Pointer) -> None:
    """`totals` has the block's `length` totals, in the order of their first elements.

    With more channels than that there is nothing to add, and several blocks fill one part.
    """
    column, start = int32(cuda.threadIdx.x), cuda.blockIdx.x * length
    step = int32(min(loop.channels, length))
    while column < step:
        total, place = start_sum(zero_for(totals)), column
        while place < length:
            total += read(totals, place)
            place = int32(place + step)
        if loop.channels <= length:
            _, channel = divide(start + column, loop.channels)
            write(partial_sums, cuda.blockIdx.x * loop.channels + channel, value_of(total))
        elif start + column < loop.stride:
            write(partial_sums, start + column, value_of(total))
        column = int32(column + THREADS)


@cache
def sum_kernel(formula: Formula, count: int, access: Access, dtype: np.dtype) -> KernelFunction:
    """For a formula with `count` results."""
    evaluate, add = access.evaluator(formula), access.on_each_pair(add_results)
    values_of = access.on_each_lane(lambda pair: (value_of(pair[0]), value_of(pair[1]))[:count])
    _, width, read_lanes, write_lanes, splat = access
    length, sum_type = THREADS * width, dtype.type

    @named_kernel(f"sum_{formula.__name__}_{access.name}")
    def add_up(given: FormulaArrays, loop: GridStride) -> None:
        firsts = cuda.shared.array(length, sum_type, alignment=16)
        lasts = cuda.shared.array(length, sum_type, alignment=16)
        zero = zero_for(firsts)
        offset, channel = first_element(loop, width)
        coefficients = read_lanes(zero, given.coefficients, channel)
        totals = splat((start_sum(zero), start_sum(zero)))
        while offset < loop.size:
            totals = add(totals, evaluate(read_lanes(zero, given.operands, offset), coefficients))
            offset += loop.stride
        write_lanes((firsts, lasts)[:count], cuda.threadIdx.x * width, values_of(totals))
        cuda.syncthreads()
        store_block_sums(firsts, length, loop, given.results[0])
        if count > 1:
            store_block_sums(lasts, length, loop, given.results[-1])

    return add_up


def plan(task: Task, multiprocessors: int) -> Plan:
    problem: ElementwiseProblem = task.problem
    size, channels = prod(problem.shape), problem.shape[1]
    access, dtype = Access.widest_for(channels), arrays.sum_dtype(task.results[0].dtype)
    threads = limits.thread_splits(size, 1, multiprocessors)
    loop = GridStride.of(problem, channels, threads * access.width)
    function = sum_kernel(problem.formula, len(task.results), access, dtype)
    launch = GpuLaunch(function, loop.count_blocks(access), THREADS, (loop,))
    tree = SumTree(ceil_div(loop.stride, max(channels, THREADS * access.width)), channels, dtype)

    def run(runtime: Runtime, *flat: DeviceArray, extras: Extras) -> None:
        given = FormulaArrays.of(task, flat)
        partial_sums = tuple(tree.empty_parts(runtime) for _ in given.results)
        runtime.launch(launch, given._replace(results=partial_sums))
        for own_sums, result in zip(partial_sums, given.results, strict=True):
            tree.run(runtime, own_sums, result)

    return Plan(run, len(task.results) * tree.workspace_bytes)
