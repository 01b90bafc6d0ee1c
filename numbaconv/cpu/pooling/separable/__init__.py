"""Pools of images with few channels, of integers, and with wide windows: one axis at a time.

A maximum or a sum over a box is one down its columns, and then one along the resulting line. A lane
is an element of that line, so channels that are interleaved need no transposing.

    lines.py    the operations on a line, for each pass
    kernel.py   the loops
"""

from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.indexing import pool_axes
from numbaconv.core.problem import PoolProblem
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.core.window import Window, ceil_div
from numbaconv.cpu import simd
from numbaconv.cpu.common.blocking import BlockGrid
from numbaconv.cpu.pooling.separable.kernel import kernel_for
from numbaconv.cpu.pooling.separable.lines import Buffers, Geometry, Kind, Width
from numbaconv.cpu.runtime import limits
from numbaconv.cpu.runtime.launch import Launch, flat_operand, flat_result, table
from numbaconv.cpu.runtime.workspace import Buffer, Workspace

PASSES = Pass.MAX, Pass.AVERAGE, Pass.AVERAGE_INPUT
LINE_BYTES = 2**13  # a few such lines stay in the first-level cache
LARGEST_WINDOW = 2**20  # elements: its rows, times the channels of a line that holds it
LONGEST_SUM = 2**12  # of rows, which are added in turn. A longer one needs float64.
FEW_ROWS = 4  # for each stride. With more, windows share their rows' partial results.
NO_INDICES = np.empty(0, np.int64)


def rejects(task: Task) -> str | None:
    problem: PoolProblem = task.problem
    if len(windows := _sliding_windows(task)) < len(problem.windows):
        return "it needs a window that slides"
    if task.pass_ is Pass.AVERAGE_INPUT and any(each.dilation > 1 for each in windows):
        return "its gradient needs a dilation of 1"
    *outer, width = windows
    rows = prod(each.size for each in outer)
    if rows > LONGEST_SUM or rows * width.span * _interleaved(task) > LARGEST_WINDOW:
        return "the window is too large"
    dtype = task.operands[-1].dtype
    is_narrow = dtype.itemsize <= (4 if arrays.is_float(dtype) else 2)
    if _kind(task) is Kind.ARGMAX and not (is_narrow and prod(problem.lengths) <= simd.MOST_KEYS):
        return "a value and its index would not fit in 64 bits"
    return None


def prefers(task: Task) -> bool:
    problem: PoolProblem = task.problem
    line, lanes = problem.lengths[-1] * _interleaved(task), simd.lanes(4)
    channels = problem.channels * (1 if task.results[0].channels_last else problem.batch)
    overlap = prod(each.size / each.stride for each in _sliding_windows(task))
    if not task.results[0].dtype == task.operands[0].dtype in ("float32", "float64"):
        return line >= lanes  # `vector` takes no other type
    # That one fills two vectors with channels, and visits every tap of every window.
    if task.pass_ is Pass.MAX_INPUT:  # which must search again
        return line >= lanes and (channels < lanes or overlap > 16)
    if _kind(task) is Kind.ARGMAX:  # keys are twice as wide as values
        return line >= lanes and (channels < lanes // 2 or overlap > 36)
    is_long = line >= 4 * lanes and (channels < 2 * lanes or overlap > 4)
    return is_long or (line >= lanes and (channels < 4 or overlap > 16))


def plan(task: Task, threads: int) -> Plan:
    problem: PoolProblem = task.problem
    kind, channels, axes = _kind(task), _interleaved(task), pool_axes(problem)
    identity, window, height = _identity(task), _sliding_windows(task)[-1], axes[1]
    if kind is Kind.SPREAD:
        # Zeros go between the gradients, and a window of the same size adds them.
        lengths = tuple(axis.length for axis in axes)
        width = Width(
            axes[2].outputs, window.stride, window.size, 1, 1, window.size - 1 - window.before
        )
        shares_rows = height.span > FEW_ROWS * height.stride
    else:
        lengths = tuple(axis.outputs for axis in axes)
        width = Width(axes[2].length, 1, window.size, window.dilation, window.stride, window.before)
        shares_rows = height.dilation == 1 and height.span > FEW_ROWS * height.stride

    planes = problem.batch * problem.channels // channels
    elements = max(prod(problem.input_shape), prod(problem.output_shape))
    parts = limits.parts_for(elements * identity.itemsize * limits.MOVE_COST // 4, threads)
    room = max(LINE_BYTES // (identity.itemsize * channels), 3 * window.span)
    strips = ceil_div(lengths[2], max(room // width.stride, 1))
    bands = ceil_div(4 * parts if parts > 1 else 1, planes * lengths[0] * strips)
    # A band starts by reading a whole window, so it is at least two windows high.
    rows = max(ceil_div(lengths[1], bands), 2 * height.span // height.stride * shares_rows)
    grid = BlockGrid.over((planes, *lengths), (1, 1, rows, ceil_div(lengths[2], strips)))
    pitch = ((grid.box[3] - 1) * width.stride + window.span) * channels + 2 * simd.lanes(1)
    pitch = ceil_div(pitch, arrays.CACHE_LINE) * arrays.CACHE_LINE
    line = Buffer(pitch, identity.dtype, is_zeroed=True)  # junk could be subnormal, and so slow
    workspace = Workspace(
        Buffers,
        parts,
        **dict.fromkeys(("line", "windows", "compact", "prefix", "by_column"), line),
        suffixes=Buffer(pitch * min(height.span, height.length + 1) * shares_rows, identity.dtype),
    )
    row = width.columns * channels
    source_rows = height.outputs if kind is Kind.SPREAD else height.length
    geometry = Geometry(
        table(axes),
        width,
        grid.blocks,
        grid.total,
        channels,
        problem.divisor or 0,
        axes[0].dilation * source_rows * row,
        height.dilation * row,
        identity,
    )
    launch = Launch(kernel_for(kind), geometry, workspace)

    def run(
        source: np.ndarray, target: np.ndarray, indices: np.ndarray = NO_INDICES, *, extras: Extras
    ) -> None:
        launch(flat_operand(source), flat_result(target), flat_result(indices))

    return Plan(run, workspace.bytes)


def _sliding_windows(task: Task) -> list[Window]:
    return [each for each in task.problem.windows if isinstance(each, Window)]


def _kind(task: Task) -> Kind:
    if task.pass_ in (Pass.MAX, Pass.MAX_INPUT):
        return Kind.ARGMAX if len(task.operands + task.results) > 2 else Kind.MAXIMUM
    return Kind.AVERAGE if task.pass_ is Pass.AVERAGE else Kind.SPREAD


def _interleaved(task: Task) -> int:
    return task.problem.channels if task.results[0].channels_last else 1


def _identity(task: Task) -> np.ndarray:
    """What stands for the padding, in the type of the lines."""
    kind, dtype = _kind(task), task.results[0].dtype
    if kind is Kind.ARGMAX or not arrays.is_float(dtype):
        dtype = np.dtype(
            np.int64 if kind is Kind.ARGMAX else np.uint8 if dtype.kind == "b" else dtype
        )
        return np.array([np.iinfo(dtype).min], dtype)
    return np.array([-np.inf if kind is Kind.MAXIMUM else 0], arrays.sum_dtype(dtype))
