"""Plans for the pooling kernels."""

from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.problem import STRAY_INDICES, PoolProblem
from numbaconv.core.task import NO_EXTRAS, Extras, Pass, Plan, Planner, Task
from numbaconv.cpu import limits
from numbaconv.cpu.blocks import Grid, largest_box
from numbaconv.cpu.pooling.backward import route, spread
from numbaconv.cpu.pooling.forward import average, maximum
from numbaconv.cpu.pooling.windows import axes_table
from numbaconv.cpu.threads import flat_operand, flat_result

GAP = arrays.CACHE_LINE  # values between two threads' scratch, so that they share no line


class Layout:
    """A task's axes and channels, and its split among threads."""

    def __init__(self, task: Task, threads: int) -> None:
        problem: PoolProblem = task.problem
        channels_last = task.results[0].channels_last
        self.axes = axes_table(problem, channels_last)
        self.channels = problem.channels if channels_last else 1
        self.divisor = problem.divisor or 0
        self.outputs = prod(problem.output_shape) // self.channels
        work = problem.reads + prod(problem.input_shape)
        scratch_bytes = max(16 * self.channels, limits.BLOCK_BYTES)
        self.parts = min(
            limits.parts_for(work * limits.MOVE_COST, threads), limits.affordable(scratch_bytes)
        )

    def split_outputs(self) -> np.ndarray:
        return np.array([self.outputs * part // self.parts for part in range(self.parts + 1)])

    def split_inputs(self) -> tuple[tuple[int, int], tuple]:
        """The shape of the sums, and the arguments that both gradient kernels end with."""
        lengths = tuple(self.axes["length"].tolist())
        most_cells = min(limits.BLOCK_BYTES // (16 * self.channels), prod(lengths) // self.parts)
        box = largest_box(lengths, lambda box: prod(box) <= most_cells)
        grid = Grid([range(length) for length in lengths], box)
        arguments = self.axes, grid.table, grid.split(self.parts), self.channels
        return (self.parts, prod(box) * self.channels + GAP), arguments


def plan_maximum(task: Task, threads: int) -> Plan:
    layout = Layout(task, threads)
    shape = layout.parts, layout.channels + GAP
    arguments = layout.axes, layout.split_outputs(), layout.channels

    def run(
        x: np.ndarray, y: np.ndarray, indices: np.ndarray | None = None, *, extras: Extras
    ) -> None:
        places = np.empty(0, np.int64) if indices is None else flat_result(indices)
        best = np.empty(
            shape, np.float32 if arrays.is_float(x.dtype) and x.itemsize == 2 else x.dtype
        )
        scratch = best, np.empty(shape, places.dtype)
        maximum(layout.parts, flat_operand(x), flat_result(y), places, *scratch, *arguments)

    return Plan(run, 16 * prod(shape))


def plan_average(task: Task, threads: int) -> Plan:
    layout = Layout(task, threads)
    shape = layout.parts, layout.channels + GAP
    arguments = layout.axes, layout.split_outputs(), layout.channels, layout.divisor

    def run(x: np.ndarray, y: np.ndarray, *, extras: Extras) -> None:
        average(layout.parts, flat_operand(x), flat_result(y), np.empty(shape), *arguments)

    return Plan(run, 8 * prod(shape))


def plan_spread(task: Task, threads: int) -> Plan:
    layout = Layout(task, threads)
    shape, arguments = layout.split_inputs()

    def run(dy: np.ndarray, dx: np.ndarray, *, extras: Extras) -> None:
        operands = flat_operand(dy), flat_result(dx), np.empty(shape)
        spread(layout.parts, *operands, *arguments, layout.divisor)

    return Plan(run, 8 * prod(shape))


def plan_route(task: Task, threads: int) -> Plan:
    layout = Layout(task, threads)
    shape, arguments = layout.split_inputs()

    def run(dy: np.ndarray, indices: np.ndarray, dx: np.ndarray, *, extras: Extras) -> None:
        delivered = np.empty(layout.parts, np.int64)
        operands = flat_operand(dy), flat_operand(indices), flat_result(dx)
        route(layout.parts, *operands, np.empty(shape), delivered, *arguments)
        if delivered.sum() != dy.size:
            raise ValueError(STRAY_INDICES)

    return Plan(run, 8 * prod(shape))


def plan_search_and_route(task: Task, threads: int) -> Plan:
    search, deliver = plan_maximum(task, threads), plan_route(task, threads)
    problem: PoolProblem = task.problem
    size, index_type = prod(problem.output_shape), problem.index_dtype

    def run(dy: np.ndarray, x: np.ndarray, dx: np.ndarray, *, extras: Extras) -> None:
        indices = np.empty(size, index_type)
        search.run(x, np.empty(0, x.dtype), indices, extras=NO_EXTRAS)
        deliver.run(dy, indices, dx, extras=NO_EXTRAS)

    scratch_bytes = max(search.workspace_bytes, deliver.workspace_bytes)
    return Plan(run, size * index_type.itemsize + scratch_bytes)


PLANNERS: dict[Pass, Planner] = {
    Pass.MAX: plan_maximum,
    Pass.MAX_INPUT: plan_search_and_route,
    Pass.MAX_ROUTE: plan_route,
    Pass.AVERAGE: plan_average,
    Pass.AVERAGE_INPUT: plan_spread,
}
