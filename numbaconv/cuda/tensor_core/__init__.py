"""The fourth rung: `gemm`'s product on the tensor cores, for float16, bfloat16 and TF32.

Its copies need channels innermost, in whole chunks. Any other array is first copied into that form.
"""

from math import prod
from typing import Any

import numpy as np

from numbaconv.core.arrays import Format
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import NO_EXTRAS, Extras, Pass, Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda import gemm, limits, pieces
from numbaconv.cuda.launch import Launch, Runtime, as_int32
from numbaconv.cuda.layout import Layout
from numbaconv.cuda.padding import padded_lengths
from numbaconv.cuda.quads import Divisor
from numbaconv.cuda.rearrange import Span, rearrangement
from numbaconv.cuda.slices import forward_sweep
from numbaconv.cuda.sweep_plans import by_sweeps
from numbaconv.cuda.sweeps import Sweep
from numbaconv.cuda.tensor_core.correlate import correlation_kernel
from numbaconv.cuda.tensor_core.pipeline import CHUNK, choose_tile
from numbaconv.cuda.tensor_core.weight_gradient import weight_gradient_kernel

LEAST_CAPABILITY = 8, 0
LEAST_CHANNELS = 16  # in a group, on both sides


def rejects(task: Task) -> str | None:
    dtypes = {form.dtype for form in (*task.operands[:2], *task.results)}
    is_short = len(dtypes) == 1 and task.results[0].dtype.itemsize == 2
    if not is_short and (dtypes != {np.dtype(np.float32)} or task.precision != "tf32"):
        return 'it needs float16 or bfloat16 throughout, or float32 with precision="tf32"'
    problem: ConvProblem = task.problem
    inputs, outputs = (
        _whole_chunks(channels // problem.groups, task)
        for channels in (problem.in_channels, problem.out_channels)
    )
    images = min(problem.batch, pieces.most_images(problem))
    cells = max(prod(problem.lengths), prod(padded_lengths(problem)))
    sizes = (
        images * cells * inputs,
        images * prod(problem.output_shape[2:]) * outputs,
        inputs * outputs * prod(problem.weight_shape[2:]),
    )
    if problem.groups * max(sizes) > limits.MOST_ELEMENTS:
        return "with their channels in whole chunks, the arrays are too large for 32-bit indices"
    return None


def prefers(task: Task) -> bool:
    problem: ConvProblem = task.problem
    return min(problem.in_channels, problem.out_channels) >= LEAST_CHANNELS * problem.groups


def _dtype(task: Task) -> np.dtype:
    """That of the factors. A padded copy or a partial sum may have widened the other arrays."""
    return task.operands[1].dtype


def _whole_chunks(count: int, task: Task) -> int:
    per_chunk = CHUNK // _dtype(task).itemsize
    return ceil_div(count, per_chunk) * per_chunk


class Chunked:
    """An operand as the kernels need it: `[image, cell, group, channel]`."""

    def __init__(self, task: Task, number: int, shape: Shape) -> None:
        form, groups = task.operands[number], task.problem.groups
        given, channels = Layout.of(shape, form), shape[1] // groups
        self.dtype, self.channels = _dtype(task), _whole_chunks(channels, task)
        padded_shape = shape[0], groups * self.channels, *shape[2:]
        self.layout = Layout.of(padded_shape, Format(self.dtype, channels_last=True))
        is_ready = (
            form.dtype == self.dtype and given.channel_step == 1 and channels == self.channels
        )
        self.size = 0 if is_ready else prod(padded_shape)
        spans = [
            Span.of(shape[0], given.outer_step),
            Span.of(given.cells, given.cell_step),
            Span.of(groups, channels * given.channel_step),
            Span.of(channels, given.channel_step, lambda _: self.channels),
        ]
        self.copy = rearrangement(0, spans)

    def read_by(self, sweep: Sweep) -> Sweep:
        return sweep._replace(source=self.layout, padded_channels=Divisor.of(self.channels))

    def of(self, runtime: Runtime, array: Any) -> Any:
        if not self.size:
            return array
        copy = runtime.empty(self.size, self.dtype)
        runtime.launch(self.copy, array, copy)
        return copy


def plan_correlation(task: Task, multiprocessors: int) -> Plan:
    problem, dtype = task.problem, _dtype(task)
    source = Chunked(
        task, 0, problem.input_shape if task.pass_ is Pass.CONV else problem.output_shape
    )

    def launch_for(sweep: Sweep, task: Task, multiprocessors: int) -> Launch:
        sweep = source.read_by(sweep)
        tile = choose_tile(
            sweep.outputs, sweep.columns, sweep.groups * sweep.slices, multiprocessors
        )
        grid = gemm.Grid.of(
            tile, sweep.outputs, sweep, gemm.slice_length(sweep.entries, sweep.slices)
        )
        blocks = grid.blocks * sweep.slices
        return Launch(
            correlation_kernel(tile, dtype), blocks, tile.threads, as_int32((sweep, grid))
        )

    def by_column(groups: Span, taps: list[Span], channels: Span, columns: Span) -> list[Span]:
        chunked = channels._replace(length=Divisor.of(source.channels))
        return [groups, Span.of(columns.filled, columns.step), *taps, chunked]

    inner = by_sweeps(launch_for, by_column, gemm.count_slices, dtype)(task, multiprocessors)

    def run(runtime: Runtime, array: Any, *others: Any, extras: Extras) -> None:
        inner.run(runtime, source.of(runtime, array), *others, extras=extras)

    return inner._replace(
        run=run, workspace_bytes=inner.workspace_bytes + source.size * dtype.itemsize
    )


def plan_weight_gradient(task: Task, multiprocessors: int) -> Plan:
    problem, dtype = task.problem, _dtype(task)
    x, dy = Chunked(task, 0, problem.input_shape), Chunked(task, 1, problem.output_shape)
    sweep = x.read_by(forward_sweep(task))._replace(padded_columns=dy.channels)
    inner = gemm.in_slices(
        task,
        sweep,
        multiprocessors,
        lambda copies: choose_tile(sweep.entries, sweep.columns, copies, multiprocessors),
        lambda tile: weight_gradient_kernel(tile, dtype),
    )

    def run(runtime: Runtime, inputs: Any, gradients: Any, dweight: Any, *, extras: Extras) -> None:
        inner.run(
            runtime, x.of(runtime, inputs), dy.of(runtime, gradients), dweight, extras=NO_EXTRAS
        )

    return Plan(run, inner.workspace_bytes + (x.size + dy.size) * dtype.itemsize)
