"""Depthwise convolution by register tiling. `common/patches.py` has the loops' geometry.

for image, channel, patch of y or dx:       # a thread each, with its filter in registers
    for pixel in the patch's halo, in x or dy:
        for each entry with a tap on the pixel:
            sums[entry] += source[pixel] * weight[tap]

for channel, worker:                        # the weight gradient, by split-K: a thread each
    for each of the worker's patches of dy:
        for pixel in the patch's halo, in x:
            for each entry with a tap on the pixel:
                sums[tap] += x[pixel] * dy[entry]
    partial_sums[split, :, channel] = sums
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda.common import limits
from numbaconv.cuda.common.coalescing import WARP
from numbaconv.cuda.common.epilogue import KernelEpilogue, apply_epilogue, bias_of
from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod
from numbaconv.cuda.common.intrinsics import advance, advance_by_steps, read, unrolled, write
from numbaconv.cuda.common.patches import (
    SMALL_BLOCK,
    PatchGrid,
    PatchShape,
    Region,
    in_small_blocks,
    is_inside,
    locate_patch,
    read_pixel,
    region_of,
    store_entry,
    window_rejection,
)
from numbaconv.cuda.common.reduction import add_across_warp
from numbaconv.cuda.common.vectors import round_up
from numbaconv.cuda.conv.geometry import three_windows
from numbaconv.cuda.conv.operands import ConvArrays
from numbaconv.cuda.conv.packing import PackedWeights
from numbaconv.cuda.conv.results import PlainArrays
from numbaconv.cuda.conv.split_k import GradientArrays, SplitLayout, plan_split_gradient
from numbaconv.cuda.runtime.aliases import KernelFunction, Pointer, Scalar
from numbaconv.cuda.runtime.compiler import cuda, device_function, int32, named_kernel, uint32
from numbaconv.cuda.runtime.launch import GpuLaunch, Runtime, as_int32

SIZES = {"float32": (3, 5, 7), "float64": (3,)}  # a larger filter would not stay in registers
# Storing a partial sum and adding it up costs more than a term, so each must have so many terms.
TERMS_FOR_EACH_TAP = 2


def accepts(task: Task) -> bool:
    are_floats = all(form.dtype.kind not in "biu" for form in task.operands[:2])
    return are_floats and not window_rejection(task.problem, SIZES[_sum_dtype(task).name])


def _sum_dtype(task: Task) -> np.dtype:
    return arrays.sum_dtype(task.results[0].dtype)


def _shape_of(task: Task) -> PatchShape:
    window = task.problem.windows[0]
    return PatchShape(window.size, window.stride, task.pass_ is Pass.CONV_INPUT)


@device_function
def load_tap(tap: int, weights: Pointer, packed: Pointer, channels: int) -> None:
    weights[tap] = read(advance_by_steps(packed, tap, channels), 0)


@device_function
def add_term(entry: int, tap: int, value: Scalar, sums: Pointer, weights: Pointer) -> None:
    sums[entry] += value * weights[tap]


@device_function
def finish_entry(
    entry: int, row: int, column: int, sums: Pointer, patch: Region, then: KernelEpilogue
) -> None:
    if is_inside(row, column, patch):
        offset = patch.offset + row * patch.images.steps[2] + column * patch.images.steps[3]
        sums[entry] = apply_epilogue(then, offset, sums[entry])


@cache
def forward_kernel(shape: PatchShape, dtype: np.dtype) -> KernelFunction:
    """It serves the input gradient too. The weights are packed as `[tap, channel]`."""
    entries, taps, sum_type = shape.entries, shape.size**2, dtype.type
    load_filter = unrolled([(tap,) for tap in range(taps)], load_tap)
    add_halo = shape.over_halo(read_pixel, add_term)
    finish_patch, store_patch = shape.over_entries(finish_entry), shape.over_entries(store_entry)

    @named_kernel(f"depthwise_{shape}_{dtype}")
    def depthwise(given: PlainArrays, count: int, grid: PatchGrid) -> None:
        thread, zero = cuda.grid(1), sum_type(0)
        if thread >= count:
            return
        channel, patch, halo = locate_patch(grid, thread)
        weights, sums = cuda.local.array(taps, sum_type), cuda.local.array(entries, sum_type)
        load_filter(weights, advance(given.weights, channel), grid.channels)
        bias = bias_of(given.epilogue, channel, zero)
        for entry in range(entries):
            sums[entry] = bias
        add_halo((given.source, halo, zero), (sums, weights))
        if given.epilogue.is_more_than_bias:
            finish_patch(sums, patch, given.epilogue)
        store_patch(given.result, patch, sums)

    return depthwise


def plan(task: Task, multiprocessors: int) -> Plan:
    shape, dtype = _shape_of(task), _sum_dtype(task)
    source, result = task.operands[0], task.results[0]
    x, y = (result, source) if shape.is_gradient else (source, result)
    grid = PatchGrid.of(task.problem, shape, x, y)
    windows = three_windows(task.problem) if shape.stride == 1 else ()
    if shape.is_gradient and shape.stride == 1:  # that is the forward pass with the filter flipped
        shape = shape._replace(is_gradient=False)
    launch = GpuLaunch.for_each(grid.threads, forward_kernel(shape, dtype), as_int32(grid))
    packing = PackedWeights(task, lambda axes: [*axes.taps, axes.group], dtype, windows)

    def run(runtime: Runtime, given: ConvArrays, extras: Extras) -> None:
        weights = packing.cached(runtime, given.factor, extras)
        epilogue = KernelEpilogue.of(given.result, given.bias, extras.epilogue)
        runtime.launch(launch, PlainArrays(given.source, weights, given.result, epilogue))

    return Plan(run, packing.nbytes, fuses_epilogue=True)


class Workers(NamedTuple):
    """The threads that share a channel's patches. They interleave: each takes every so many."""

    in_channel: FastDivmod
    in_split: int  # a warp, if its threads all have one channel; or else one


@device_function
def load_entry(
    entry: int, row: int, column: int, values: Pointer, dy: Pointer, patch: Region, zero: Scalar
) -> None:
    values[entry] = read_pixel(row, column, dy, patch, zero)


@device_function
def add_to_tap(entry: int, tap: int, x: Scalar, sums: Pointer, dy: Pointer, entries: int) -> None:
    """Only so many `entries` are outputs. Zeros for the rest would make NaN of an infinity."""
    is_output = entry == 0 or int32(entry) < entries
    sums[tap] = cuda.selp(is_output, sums[tap] + x * dy[entry], sums[tap])


@device_function
def add_up_tap(tap: int, sums: Pointer) -> None:
    sums[tap] = add_across_warp(sums[tap])


@device_function
def store_tap(tap: int, sums: Pointer, partial_sums: Pointer, channels: int) -> None:
    write(advance_by_steps(partial_sums, tap, channels), 0, sums[tap])


@cache
def weight_gradient_kernel(shape: PatchShape, dtype: np.dtype) -> KernelFunction:
    entries, taps, sum_type = shape.entries, shape.size**2, dtype.type
    load_patch, add_halo = shape.over_entries(load_entry), shape.over_halo(read_pixel, add_to_tap)
    each_tap = [(tap,) for tap in range(taps)]
    add_up_warp, store_filter = unrolled(each_tap, add_up_tap), unrolled(each_tap, store_tap)

    @named_kernel(f"depthwise_weight_{shape}_{dtype}", SMALL_BLOCK)
    def weight_gradient(
        given: GradientArrays, count: int, grid: PatchGrid, workers: Workers
    ) -> None:
        thread, zero = cuda.grid(1), sum_type(0)
        if thread >= count:
            return
        rest, lane = fast_divmod(thread, grid.lanes)
        bundle, worker = fast_divmod(rest, workers.in_channel)
        channel, number = int32(bundle * grid.lanes.value + lane), uint32(worker)
        sums, dy = cuda.local.array(taps, sum_type), cuda.local.array(entries, sum_type)
        for tap in range(taps):
            sums[tap] = 0
        while number < uint32(grid.channel_patches):
            rest, across = fast_divmod(number, grid.across)
            image, down = fast_divmod(rest, grid.down)
            patch = region_of(grid.patches, image, channel, down, across)
            halo = region_of(grid.halos, image, channel, down, across)
            load_patch(dy, given.dy, patch, zero)
            add_halo((given.source, halo, zero), (sums, dy, int32(patch.images.height - patch.top)))
            number = uint32(number + workers.in_channel.value)
        split, place = worker, int32(0)
        if workers.in_split == WARP:
            add_up_warp(sums)
            split, place = int32(worker // WARP), int32(worker % WARP)
        if place == 0:
            own = advance(given.partial_sums, split * taps * grid.channels + channel)
            store_filter(sums, own, grid.channels)

    return weight_gradient


def plan_weight_gradient(task: Task, multiprocessors: int) -> Plan:
    shape = _shape_of(task)
    grid, taps = PatchGrid.of(task.problem, shape, *task.operands[:2]), shape.size**2
    terms = grid.channel_patches * min(shape.rows, grid.patches.height)
    count = limits.thread_splits(terms, grid.channels, multiprocessors)
    count = min(count, terms // (TERMS_FOR_EACH_TAP * taps))
    in_split = WARP if grid.lanes.value == 1 else 1
    count = round_up(max(count, ceil_div(terms, limits.LONGEST_SUM)), in_split)
    constants = as_int32((grid, Workers(FastDivmod.of(count), in_split)))
    kernel = weight_gradient_kernel(shape, _sum_dtype(task))
    launch, size = in_small_blocks(count * grid.channels, kernel, *constants), taps * grid.channels
    parts = SplitLayout(count // in_split, size, group_step=1, tap_step=grid.channels)
    return plan_split_gradient(task, launch, parts)
