"""The second rung: shared-memory tiling. A block copies the halo of a tile of outputs, once.

    for n, group, o, tile of outputs, four filters:     # a block each
        for t, c:                                       # tap along the depth, and channel
            copy the pixels under the tile (its halo) from x[n, c, d] to shared memory
            for r, s:                                   # tap along the height and the width
                sums[output, filter] += halo[pixel under the tap] * weight[t, r, s, c, filter]

Neighbouring windows overlap, so every value that is fetched serves many taps. Each thread sums
four outputs by four filters. That suits layers with few filters.
"""

from functools import cache
from math import prod
from typing import NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.device import Algorithm
from numbaconv.core.problem import ConvProblem, Shape
from numbaconv.core.task import Pass, Plan, Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda.common.fast_divmod import FastDivmod, fast_divmod, is_below
from numbaconv.cuda.common.layout import Tensor
from numbaconv.cuda.conv.operands import ConvTensors
from numbaconv.cuda.conv.padding import inner_task
from numbaconv.cuda.conv.phases import list_phases, plain_conv, plan_phases
from numbaconv.cuda.conv.plain_conv import OutputPixel, PlainAxis, PlainConv, result_offset
from numbaconv.cuda.conv.results import PlainArrays, load_bias, store_result
from numbaconv.cuda.runtime.aliases import KernelFunction
from numbaconv.cuda.runtime.compiler import THREADS, cuda, device_function, int32, named_kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, as_int32

TILE_OUTPUTS = 4 * THREADS
HALO_PIXELS = 6000  # as float64, that is just under the 48 KiB that a block may declare
# `gemm` pads the filters to 32 at the least, and this fetches the source again for every four.
FEW_FILTERS = 8


class HaloTile(NamedTuple):
    """The size of a block's tile of outputs, and of the input under it."""

    rows: int
    columns: FastDivmod
    halo_rows: int
    halo_columns: FastDivmod


class TiledLaunch(NamedTuple):
    tile: HaloTile
    x_steps: Shape  # of [n, c, d, h, w]
    weight_steps: Shape  # of the packed weights, [group, t, r, s, c, k]
    # A block's number counts through these, fastest first, and then the layers and the images.
    tiles_across: FastDivmod
    tiles_down: FastDivmod
    filter_fours: FastDivmod
    groups: FastDivmod


@device_function
def locate_tile(conv: PlainConv, grid: TiledLaunch) -> tuple[OutputPixel, int, int]:
    """This block's first output, its group, and the first of its four filters."""
    rest, across = fast_divmod(cuda.blockIdx.x, grid.tiles_across)
    rest, down = fast_divmod(rest, grid.tiles_down)
    rest, four = fast_divmod(rest, grid.filter_fours)
    rest, group = fast_divmod(rest, grid.groups)
    image, layer = fast_divmod(rest, conv.depth.outputs)
    top, left = int32(down * grid.tile.rows), int32(across * grid.tile.columns.value)
    return OutputPixel(image, layer, top, left), group, int32(4 * four)


@device_function
def fetch_halo(
    halo: Tensor, x: Tensor, conv: PlainConv, tile: HaloTile, corner: OutputPixel, c: int, t: int
) -> None:
    """All threads together copy the pixels of channel `c` that lie under the tile."""
    depth, height, width = conv.depth, conv.height, conv.width
    d = corner.layer * depth.stride + depth.origin + t * depth.dilation
    slot = cuda.threadIdx.x
    while slot < int32(tile.halo_rows * tile.halo_columns.value):
        row, column = fast_divmod(slot, tile.halo_columns)
        h = int32(corner.row * height.stride + height.origin + row)
        w = int32(corner.column * width.stride + width.origin + column)
        inside = is_below(d, depth.length) & is_below(h, height.length) & is_below(w, width.length)
        halo[row, column] = x[corner.image, c, d, h, w] if inside else x.zero
        slot = int32(slot + THREADS)


@cache
def tiled_kernel(dtype: np.dtype) -> KernelFunction:
    sum_type = dtype.type

    @named_kernel(f"tiled_{dtype}")
    def tiled(given: PlainArrays, conv: PlainConv, grid: TiledLaunch) -> None:
        height, width, tile, zero = conv.height, conv.width, grid.tile, sum_type(0)
        x = Tensor(given.source, zero, grid.x_steps, ())
        weight = Tensor(given.weights, zero, grid.weight_steps, ())
        corner, group, k = locate_tile(conv, grid)

        # Two views of shared memory: [row, column], and [start of a window, r, s].
        shared, pitch = cuda.shared.array(HALO_PIXELS, sum_type), tile.halo_columns.value
        halo, down = Tensor(shared, zero, (pitch, int32(1)), ()), int32(height.dilation * pitch)
        windows = Tensor(shared, zero, (int32(1), down, width.dilation), ())

        # This thread has four outputs: where each one's window starts, and its four filters' sums.
        start, sums = cuda.local.array(4, int32), cuda.local.array((4, 4), sum_type)
        bias = load_bias(given.epilogue, conv, group, k, zero)
        for i in range(4):
            row, column = fast_divmod(cuda.threadIdx.x + i * THREADS, tile.columns)
            is_spare = row >= tile.rows  # then it reads the first window, and is never stored
            start[i] = 0 if is_spare else row * height.stride * pitch + column * width.stride
            sums[i, 0], sums[i, 1], sums[i, 2], sums[i, 3] = bias

        for t in range(conv.depth.taps.value):
            for c in range(conv.channels):
                cuda.syncthreads()  # everyone has finished with the previous halo
                fetch_halo(halo, x, conv, tile, corner, group * conv.channels + c, t)
                cuda.syncthreads()  # and now all of this one has arrived
                for r in range(height.taps.value):
                    s = int32(0)  # Numba's `range` would add a tenth to so short a loop
                    while s < width.taps.value:
                        weights = weight[group, t, r, s, c, k : k + 4]
                        for i in range(4):
                            value = windows[start[i], r, s]
                            for j in range(4):
                                sums[i, j] += value * weights[j]
                        s = int32(s + 1)

        for i in range(4):
            row, column = fast_divmod(cuda.threadIdx.x + i * THREADS, tile.columns)
            p, q = int32(corner.row + row), int32(corner.column + column)
            if row < tile.rows and p < height.outputs.value and q < width.outputs.value:
                offset = result_offset(conv, OutputPixel(corner.image, corner.layer, p, q))
                own = sums[i, 0], sums[i, 1], sums[i, 2], sums[i, 3]
                store_result(given, conv, offset, group, k, own)

    return tiled


def _halo_length(axis: PlainAxis, outputs: int) -> int:
    return (outputs - 1) * axis.stride + (axis.taps.value - 1) * axis.dilation + 1


def fitting_tiles(conv: PlainConv) -> list[HaloTile]:
    """The tiles whose halos fit in shared memory. The one that fetches least comes first."""
    height, width, options = conv.height.outputs.value, conv.width.outputs.value, []
    for widest in (32, 64, 128, 256, 512, 1024):
        rows, columns = min(TILE_OUTPUTS // widest, height), min(widest, width)
        halo_rows, halo_columns = _halo_length(conv.height, rows), _halo_length(conv.width, columns)
        tile = HaloTile(rows, FastDivmod.of(columns), halo_rows, FastDivmod.of(halo_columns))
        if halo_rows * halo_columns <= HALO_PIXELS:
            tiles = ceil_div(height, rows) * ceil_div(width, columns)
            options.append((tiles * (halo_rows * halo_columns + TILE_OUTPUTS), tile))
    return [tile for _, tile in sorted(options)]


def plan(task: Task, multiprocessors: int) -> Plan:
    function = tiled_kernel(arrays.sum_dtype(task.results[0].dtype))
    x_steps = ConvTensors.of(task).source.steps

    def launch_for(conv: PlainConv, splits: int) -> GpuLaunch:
        depth, height, width, tile = conv.depth, conv.height, conv.width, fitting_tiles(conv)[0]
        taps = depth.taps.value, height.taps.value, width.taps.value
        weight_shape = conv.groups, *taps, conv.padded_channels.value, conv.padded_filters
        across = ceil_div(width.outputs.value, tile.columns.value)
        down = ceil_div(height.outputs.value, tile.rows)
        counts = across, down, conv.padded_filters // 4, conv.groups
        weight_steps = arrays.dense_steps(weight_shape, False)
        grid = TiledLaunch(tile, x_steps, weight_steps, *map(FastDivmod.of, counts))
        blocks = prod(counts) * depth.outputs.value * task.problem.batch
        return GpuLaunch(function, blocks, THREADS, as_int32((conv, grid)))

    return plan_phases(task, launch_for)


def rejects(task: Task) -> str | None:
    task = inner_task(task)
    if all(fitting_tiles(plain_conv(task, phase)) for phase in list_phases(task)):
        return None
    return "the halo of a tile would not fit in shared memory"


def prefers(task: Task) -> bool:
    problem: ConvProblem = task.problem
    filters = problem.out_channels if task.pass_ is Pass.CONV else problem.in_channels
    return filters // problem.groups <= FEW_FILTERS


ALGORITHM = Algorithm("tiled", {Pass.CONV: plan, Pass.CONV_INPUT: plan}, rejects, prefers)
