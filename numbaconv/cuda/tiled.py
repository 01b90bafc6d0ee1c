"""The second rung: a block copies the halo of a tile of outputs to shared memory, once.

Neighbouring windows overlap, so every value that is fetched then serves many taps. Each thread
sums four outputs by four channels. That suits filters with few output channels.
"""

from functools import cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from numbaconv.core import arrays
from numbaconv.core.task import Task
from numbaconv.core.window import ceil_div
from numbaconv.cuda.intrinsics import like, read, read_quad, zero_for
from numbaconv.cuda.launch import THREADS, Launch, as_int32, named
from numbaconv.cuda.quads import Divisor, Quad, add_outer, divide, four, int32, is_below, uint32
from numbaconv.cuda.sweeps import Sweep, bias_quad, store_output, target_offset
from numbaconv.cuda.toolchain import cuda, device_function, kernel

TILE_OUTPUTS = 4 * THREADS
HALO_CELLS = 6000  # as float64, that is just under the 48 KiB that a block may declare


class Tiling(NamedTuple):
    rows: int
    columns: Divisor
    halo_rows: int
    halo_columns: Divisor
    # A block's number counts through these, fastest first, and then the images.
    tiles_across: Divisor
    tiles_down: Divisor
    quads: Divisor
    groups: Divisor


def choose_tile(outputs: tuple[int, int], strides: tuple[int, int], spans: tuple[int, int]) -> Any:
    """The rows and columns of the tile that fetches least, and of its halo; `None` if none fits."""
    options = []
    for columns in (32, 64, 128, 256, 512, 1024):
        tile = min(TILE_OUTPUTS // columns, outputs[0]), min(columns, outputs[1])
        halo = [
            (size - 1) * stride + span
            for size, stride, span in zip(tile, strides, spans, strict=True)
        ]
        tiles = ceil_div(outputs[0], tile[0]) * ceil_div(outputs[1], tile[1])
        if halo[0] * halo[1] <= HALO_CELLS:
            options.append((tiles * (halo[0] * halo[1] + TILE_OUTPUTS), *tile, *halo))
    return min(options)[1:] if options else None


@device_function
def fetch_halo(
    halo: Any, source: Any, sweep: Sweep, tiling: Tiling, plane: int, top: int, left: int
) -> None:
    """All threads together copy one channel of one layer. A negative `plane` is all padding."""
    _, height, width = sweep.axes
    zero = zero_for(halo)
    for slot in range(
        cuda.threadIdx.x, int32(tiling.halo_rows * tiling.halo_columns.value), THREADS
    ):
        row, column = divide(slot, tiling.halo_columns)
        y = int32(top * height.stride + height.origin + row)
        x = int32(left * width.stride + width.origin + column)
        offset = uint32(plane + int32(y * width.length + x) * sweep.source.cell_step)
        is_inside = (plane >= 0) & is_below(y, height.length) & is_below(x, width.length)
        halo[uint32(slot)] = like(zero, read(source, offset)) if is_inside else zero


@device_function
def window_in_halo(sweep: Sweep, tiling: Tiling, number: int) -> int:
    """Where the window of a thread's output starts. Spare outputs get the first window."""
    row, column = divide(cuda.threadIdx.x + number * THREADS, tiling.columns)
    start = row * sweep.axes[1].stride * tiling.halo_columns.value + column * sweep.axes[2].stride
    return int32(start) if row < tiling.rows else int32(0)


@device_function
def store_own(
    target: tuple, sweep: Sweep, tiling: Tiling, corner: tuple, number: int, sums: Quad
) -> None:
    image, layer, top, left, group, first_column = corner
    row, column = divide(cuda.threadIdx.x + number * THREADS, tiling.columns)
    y, x = int32(top + row), int32(left + column)
    if row < tiling.rows and y < sweep.axes[1].outputs.value and x < sweep.axes[2].outputs.value:
        store_output(
            target, sweep, target_offset(sweep, (image, layer, y, x)), group, first_column, sums
        )


@cache
def tiled_kernel(dtype: np.dtype) -> Any:
    sum_type = dtype.type

    @kernel
    @named(f"tiled_{dtype}")
    def tiled(
        source: Any, packed: Any, bias: Any, target: tuple, sweep: Sweep, tiling: Tiling
    ) -> None:
        halo = cuda.shared.array(HALO_CELLS, sum_type)
        depth, height, width = sweep.axes
        rest, across = divide(cuda.blockIdx.x, tiling.tiles_across)
        rest, down = divide(rest, tiling.tiles_down)
        rest, quad = divide(rest, tiling.quads)
        rest, group = divide(rest, tiling.groups)
        image, layer = divide(rest, depth.outputs)
        top, left = int32(down * tiling.rows), int32(across * tiling.columns.value)
        first, second = window_in_halo(sweep, tiling, 0), window_in_halo(sweep, tiling, 1)
        third, fourth = window_in_halo(sweep, tiling, 2), window_in_halo(sweep, tiling, 3)
        tap_size = int32(sweep.padded_channels.value * sweep.padded_columns)
        sums = four(bias_quad(bias, sweep, group, 4 * quad, zero_for(halo)))

        for tap_layer in range(depth.taps.value):
            z = int32(layer * depth.stride + tap_layer * depth.dilation + depth.origin)
            start = (
                image * sweep.source.outer_step
                + z * height.length * width.length * sweep.source.cell_step
            )
            first_tap = (
                (group * depth.taps.value + tap_layer) * height.taps.value * width.taps.value
            )
            for channel in range(sweep.channels):
                plane = int32(
                    start + (group * sweep.channels + channel) * sweep.source.channel_step
                )
                cuda.syncthreads()  # everyone has finished with the previous halo
                fetch_halo(
                    halo,
                    source,
                    sweep,
                    tiling,
                    plane if is_below(z, depth.length) else int32(-1),
                    top,
                    left,
                )
                cuda.syncthreads()  # and now all of this one has arrived
                weights = uint32(first_tap * tap_size + channel * sweep.padded_columns + 4 * quad)
                for tap_row in range(height.taps.value):
                    tap = int32(tap_row * height.dilation * tiling.halo_columns.value)
                    for _ in range(width.taps.value):
                        values = (
                            halo[uint32(first + tap)],
                            halo[uint32(second + tap)],
                            halo[uint32(third + tap)],
                            halo[uint32(fourth + tap)],
                        )
                        sums = add_outer(sums, values, read_quad(packed, weights))
                        tap, weights = int32(tap + width.dilation), uint32(weights + tap_size)

        corner = image, layer, top, left, group, int32(4 * quad)
        store_own(target, sweep, tiling, corner, 0, sums[0])
        store_own(target, sweep, tiling, corner, 1, sums[1])
        store_own(target, sweep, tiling, corner, 2, sums[2])
        store_own(target, sweep, tiling, corner, 3, sums[3])

    return tiled


def tile_for(sweep: Sweep) -> Any:
    _, *axes = sweep.axes
    height, width = (
        (axis.outputs.value, axis.stride, (axis.taps.value - 1) * axis.dilation + 1)
        for axis in axes
    )
    return choose_tile(*zip(height, width, strict=True))


def launch_for(sweep: Sweep, task: Task, multiprocessors: int) -> Launch:
    _, height, width = (axis.outputs.value for axis in sweep.axes)
    rows, columns, halo_rows, halo_columns = tile_for(sweep)
    counts = (
        ceil_div(width, columns),
        ceil_div(height, rows),
        sweep.padded_columns // 4,
        sweep.groups,
    )
    tiling = Tiling(
        rows, Divisor.of(columns), halo_rows, Divisor.of(halo_columns), *map(Divisor.of, counts)
    )
    blocks = prod(counts) * (sweep.outputs // (height * width))
    function = tiled_kernel(arrays.sum_dtype(task.results[0].dtype))
    return Launch(function, blocks, THREADS, as_int32((sweep, tiling)))
