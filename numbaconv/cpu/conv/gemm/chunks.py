"""Run a convolution in chunks, where its tables or its wide sums would take too much memory.

A call's scratch may not exceed its arrays' size by more than a few tens of megabytes.

A chunk is a box of the weights, seen as `(groups, filters, channels, *taps)`. Together with a box
of the result it makes a smaller convolution, whose padding is shifted and may be negative:

    for each box of the result:
        totals = bias  (in float64, if there are several chunks)
        for each chunk of the weights that adds to the box:
            totals += the smaller convolution
        result[box] = totals

The smaller plans are made as they are needed, so that only one has its tables at a time.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.arrays import Format
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import NO_EXTRAS, Extras, Pass, Plan, Planner, Task
from numbaconv.core.window import Window, ceil_div
from numbaconv.cpu.common.blocking import largest_box
from numbaconv.cpu.conv.gemm import correlate_plan, weight_gradient_plan
from numbaconv.cpu.conv.gemm.folding import Run, fold, margin_dtype, runs_onto

Box = Sequence[range]

# The most for a plan's tables and one packed window. A chunk gets a quarter of it, which leaves
# room for the copy of its weights.
TABLE_BYTES = 24 * 2**20
# For a box of the result: its totals, and one chunk's share of them.
BUFFER_BYTES = 16 * 2**20


def are_needed(task: Task) -> bool:
    return _table_bytes(task, _weight_shape(task.problem)) > TABLE_BYTES


def plan_correlation(task: Task, threads: int) -> Plan:
    """The forward pass or the input gradient."""
    problem: ConvProblem = task.problem
    backward = task.pass_ is Pass.CONV_INPUT
    dtype = margin_dtype(task) or task.results[0].dtype
    form = task.results[0]._replace(dtype=arrays.sum_dtype(np.dtype(dtype)))
    wide = form._replace(dtype=np.dtype(np.float64)) if are_needed(task) else form
    chunk_size = _chunk_size(task)
    task = task._replace(operands=task.operands[:2], results=(form,))
    batch, _, *lengths = problem.input_shape if backward else problem.output_shape

    def by_role(axes: Sequence) -> tuple:
        """The weights' axes, with the two that the result keeps in front of those summed over."""
        return (axes[0], axes[2], axes[1], *axes[3:]) if backward else tuple(axes)

    whole, size = by_role(_weight_shape(problem)), by_role(chunk_size)
    kept, kept_size = whole[:2], size[:2]
    pixel_bytes = prod(kept_size) * (wide.dtype.itemsize + form.dtype.itemsize)
    box_size = largest_box((batch, *lengths), lambda box: prod(box) * pixel_bytes <= BUFFER_BYTES)

    def runs_along(pixels: range, window: Window, length: int) -> Iterator[Run]:
        """The kernel folds the padding of an axis itself, if it has the whole axis."""
        if backward and window.mode != "zeros" and len(pixels) < length:
            return runs_onto(pixels, window, length)
        return iter([Run(pixels, pixels)])

    def add_chunk(
        source: np.ndarray, weight: np.ndarray, chunk: Box, box: Box, totals: np.ndarray
    ) -> None:
        groups, _, summed, *_ = by_role(chunk)
        images, *pixels = box
        source = _take(source, 1, problem.groups, (images, groups, summed), task.operands[0])
        weight = _take(weight, 0, problem.groups, chunk, task.operands[1])
        for runs in product(*map(runs_along, pixels, problem.windows, lengths)):
            positions = [run.positions for run in runs]
            share = arrays.empty((len(images), prod(totals.shape[1:3]), *map(len, positions)), form)
            smaller = _smaller(task, chunk, (images, *positions))
            correlate_plan.plan(smaller, threads).run(source, weight, share, extras=NO_EXTRAS)
            fold(_by_group(share, 1, len(groups)), runs, totals, pixels)
            del share  # before the next is made

    @np.errstate(over="ignore", invalid="ignore")
    def run(
        source: np.ndarray, weight: np.ndarray, *bias_and_result: np.ndarray, extras: Extras
    ) -> None:
        *bias, result = bias_and_result
        result = _by_group(result, 1, problem.groups)
        starts = _by_group(bias[0], 0, problem.groups) if bias else np.broadcast_to(0, kept)
        buffer_shape = (box_size[0], prod(kept_size), *box_size[1:])
        buffer = _by_group(arrays.empty(buffer_shape, wide), 1, kept_size[0])
        for box, channels in product(_boxes((batch, *lengths), box_size), _boxes(kept, kept_size)):
            target = result[_index((box[0], *channels, *box[1:]))]
            totals = buffer[*map(slice, target.shape)]
            totals[...] = starts[*_index(channels), *[None] * len(lengths)]
            for terms in _boxes(whole[2:], size[2:]):
                add_chunk(source, weight, by_role((*channels, *terms)), box, totals)
            target[...] = totals

    first_box = [*map(range, box_size)]
    chunk_bytes = _chunk_bytes(correlate_plan.plan, task, threads, chunk_size, first_box)
    return Plan(run, chunk_bytes + prod(box_size) * pixel_bytes)


def plan_weight_gradient(task: Task, threads: int) -> Plan:
    """Here the chunks are the result, so nothing is left to add up."""
    problem: ConvProblem = task.problem
    images, chunk_size = range(problem.batch), _chunk_size(task)
    everywhere = [images, *map(range, problem.output_shape[2:])]

    def fill_chunk(x: np.ndarray, dy: np.ndarray, dweight: np.ndarray, chunk: Box) -> None:
        groups, filters, channels, *_ = chunk
        x = _take(x, 1, problem.groups, (images, groups, channels), task.operands[0])
        dy = _take(dy, 1, problem.groups, (images, groups, filters), task.operands[1])
        smaller = _smaller(task, chunk, everywhere)
        share = arrays.empty(smaller.problem.weight_shape, task.results[0])
        weight_gradient_plan.plan(smaller, threads).run(x, dy, share, extras=NO_EXTRAS)
        _by_group(dweight, 0, problem.groups)[_index(chunk)] = _by_group(share, 0, len(groups))

    def run(x: np.ndarray, dy: np.ndarray, dweight: np.ndarray, *, extras: Extras) -> None:
        for chunk in _boxes(_weight_shape(problem), chunk_size):
            fill_chunk(x, dy, dweight, chunk)

    return Plan(run, _chunk_bytes(weight_gradient_plan.plan, task, threads, chunk_size, everywhere))


def _weight_shape(problem: ConvProblem) -> Shape:
    filters, *rest = problem.weight_shape
    return problem.groups, filters // problem.groups, *rest


def _table_bytes(task: Task, size: Shape) -> int:
    """A bound on what a plan for so many weights takes, beside their packed copy.

    The numbers are generous counts of bytes: a few int64 or float64 entries each.
    """
    groups, columns, summed, *taps = size
    offsets = 48  # for each tap and summed channel
    if task.pass_ is Pass.CONV_INPUT:
        columns, summed = summed, columns
        # Each margin has a table of its own, and its wide sums need weights that are as wide.
        offsets += 16 * sum(window.mode != "zeros" for window in task.problem.windows)
        offsets += 4 * groups * (columns + 16) if margin_dtype(task) is np.float64 else 0
    tap_group_and_lists, packed, bias = 400, 16 * groups * summed, 24 * groups * (columns + 16)
    return prod(taps) * (tap_group_and_lists + offsets * summed + packed) + bias


def _chunk_size(task: Task) -> Shape:
    """Halve whichever axis saves the most. That is usually one of taps, which copies no pixels."""
    size = _weight_shape(task.problem)
    while are_needed(task) and _table_bytes(task, size) > TABLE_BYTES // 4 and prod(size) > 1:
        halves = [
            (*size[:axis], ceil_div(length, 2), *size[axis + 1 :])
            for axis, length in enumerate(size)
        ]
        size = min(halves, key=lambda half: _table_bytes(task, half))
    return size


def _smaller(task: Task, chunk: Box, box: Box) -> Task:
    """The task of a chunk and a box. Along the spatial axes, it reads the whole of its operands."""
    problem: ConvProblem = task.problem
    (groups, filters, channels, *kernel), (images, *spans) = chunk, box
    lengths, windows = [], []
    axes = problem.windows, problem.lengths, problem.output_shape[2:], kernel, spans
    for window, length, outputs, taps, span in zip(*axes, strict=True):
        before = window.before - taps.start * window.dilation
        if task.pass_ is not Pass.CONV_INPUT:
            before, outputs = before - span.start * window.stride, len(span)
        elif len(span) < length:
            before, length, window = before + span.start, len(span), window._replace(mode="zeros")
        window = window._replace(size=len(taps), before=before, after=0)
        windows.append(window._replace(after=window.input_size(outputs) - length))
        lengths.append(length)
    sizes = len(images), len(groups) * len(channels), len(groups) * len(filters)
    return task._replace(problem=ConvProblem(*sizes, tuple(lengths), tuple(windows), len(groups)))


def _chunk_bytes(planner: Planner, task: Task, threads: int, size: Shape, box: Box) -> int:
    """The most that one chunk takes: its plan, its tables, and its copies of the operands."""
    smaller = _smaller(task, [*map(range, size)], box)
    # Count the worst case, in which the operands are packed. A dtype of uint8 forces that.
    packed = tuple(form._replace(dtype=np.dtype(np.uint8)) for form in task.operands)
    total = planner(smaller._replace(operands=packed), threads).workspace_bytes
    part, whole = smaller.problem, task.problem
    x, y = (part.input_shape, whole.input_shape), (part.output_shape, whole.output_shape)
    sources = {Pass.CONV: [x], Pass.CONV_INPUT: [y], Pass.CONV_WEIGHT: [x, y]}[task.pass_]
    for (shape, whole_shape), form in zip(sources, task.operands, strict=False):
        total += prod(shape) * form.dtype.itemsize if shape[1] < whole_shape[1] else 0
    weights = task.results[0] if task.pass_ is Pass.CONV_WEIGHT else task.operands[1]
    total += prod(size) * weights.dtype.itemsize if size != _weight_shape(whole) else 0
    return total + _table_bytes(task, size)


def _boxes(shape: Shape, size: Shape) -> Iterator[Box]:
    cuts = (
        [range(length)[start : start + step] for start in range(0, length, step)]
        for length, step in zip(shape, size, strict=True)
    )
    return product(*cuts)


def _index(box: Box) -> tuple[slice, ...]:
    return tuple(slice(span.start, span.stop) for span in box)


def _by_group(array: np.ndarray, axis: int, groups: int) -> np.ndarray:
    """A view with this axis cut in two: the groups, then the channels of each."""
    return array.reshape(*array.shape[:axis], groups, -1, *array.shape[axis + 1 :])


def _take(array: np.ndarray, axis: int, groups: int, box: Box, form: Format) -> np.ndarray:
    """A box of `_by_group(array, axis, groups)`, dense and with the groups joined again."""
    part = _by_group(array, axis, groups)[_index(box)]
    shape = (*part.shape[:axis], prod(part.shape[axis : axis + 2]), *part.shape[axis + 2 :])
    if shape[1:] == array.shape[1:] and (axis == 1 or shape == array.shape):
        return part.reshape(shape)  # whole images, or all of the weights: no copy is needed
    copy = arrays.empty(shape, form)
    _by_group(copy, axis, part.shape[axis])[...] = part
    return copy
