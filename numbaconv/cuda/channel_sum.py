"""The bias gradient: each channel of `dy`, summed slice by slice."""

from math import prod
from typing import Any

from numbaconv import arrays
from numbaconv.algorithm import Plan, Task
from numbaconv.cuda import limits
from numbaconv.cuda.intrinsics import like, read, write, zero_for
from numbaconv.cuda.launch import Launch, Runtime
from numbaconv.cuda.layout import Layout, element_at, offset_of
from numbaconv.cuda.sums import SliceSum, add, value_of
from numbaconv.cuda.toolchain import cuda, kernel


@kernel
def sum_channels(
    dy: Any, sums: Any, count: int, cells: int, dy_at: Layout, threads: Layout
) -> None:
    """Slices interleave, and threads are in the order of `dy`, so a warp reads side by side."""
    index = cuda.grid(1)
    if index >= count:
        return
    _, channel, piece = element_at(threads, index)
    zero = zero_for(sums)
    running = zero, zero
    for position in range(piece, cells, threads.cells):
        image, cell = divmod(position, dy_at.cells)
        running = add(running, like(zero, read(dy, offset_of(dy_at, image, channel, cell))))
    write(sums, piece * threads.channels + channel, value_of(running))


def plan(task: Task, multiprocessors: int) -> Plan:
    shape, channels, form = task.problem.input_shape, task.problem.channels, task.operands[0]
    dtype, cells = arrays.sum_dtype(task.results[0].dtype), prod(shape) // channels
    slices = limits.thread_slices(cells, channels, multiprocessors)
    layouts = Layout.of(shape, form), Layout.of((1, channels, slices), form)
    launch = Launch.for_each(slices * channels, sum_channels, cells, *layouts)
    total = SliceSum(slices, channels, dtype)

    def run(runtime: Runtime, dy: Any, dbias: Any) -> None:
        sums = runtime.empty(slices * channels, dtype)
        runtime.launch(launch, dy, sums)
        total.run(runtime, sums, dbias)

    return Plan(run, slices * channels * dtype.itemsize + total.workspace_bytes)
