"""The bias gradient of a channels-first array, whose planes each hold one channel of one image.

    for part, channel:                              # a warp each
        for each image of the thread's team:
            for each of the thread's pixels:        # a team reads along its plane side by side
                total += dy[image, channel, pixel]
        partial_sums[part, channel] = the sum of the warp's totals, by shuffles
    dbias = partial_sums[0] + partial_sums[1] + ... # in further launches

A channel's threads form teams of equal size: a few large ones if the images are few.
"""

from functools import cache
from typing import NamedTuple

from numbaconv.core import arrays
from numbaconv.core.task import Extras, Plan, Task
from numbaconv.cuda.common import limits
from numbaconv.cuda.common.coalescing import SECTOR, WARP
from numbaconv.cuda.common.intrinsics import write, zero_for
from numbaconv.cuda.common.layout import with_flat_pixels
from numbaconv.cuda.common.reduction import CompensatedSum, SumTree, start_sum, sum_over_warp
from numbaconv.cuda.elementwise.grid_stride import divide
from numbaconv.cuda.elementwise.lanes import Access
from numbaconv.cuda.runtime.aliases import DeviceArray, KernelFunction, Pointer, Scalar
from numbaconv.cuda.runtime.compiler import cuda, device_function, named_kernel
from numbaconv.cuda.runtime.launch import GpuLaunch, Runtime


class Planes(NamedTuple):
    """`dy` is `[image, channel, pixel]`."""

    size: int
    channels: int
    pixels: int
    teams: int  # of one channel
    team_size: int


@device_function
def add_element(total: CompensatedSum, lane: tuple[Scalar]) -> CompensatedSum:
    return total + lane[0]


@device_function
def add_vec4(total: CompensatedSum, lanes: tuple[tuple[Scalar], ...]) -> CompensatedSum:
    return total + lanes[0][0] + lanes[1][0] + lanes[2][0] + lanes[3][0]


@cache
def sum_kernel(access: Access) -> KernelFunction:
    width, read, add = access.width, access.read, add_element if access.width == 1 else add_vec4

    @named_kernel(f"sum_planes_{access.name}")
    def sum_planes(dy: Pointer, partial_sums: Pointer, count: int, planes: Planes) -> None:
        thread, zero = cuda.grid(1), zero_for(partial_sums)
        if thread >= count:
            return
        part, channel = divide(thread // WARP, planes.channels)
        team, member = divide(part * WARP + thread % WARP, planes.team_size)
        total, start = start_sum(zero), (team * planes.channels + channel) * planes.pixels
        while start < planes.size and team < planes.teams:
            # A team begins where the plane's first sector does, so that it loads whole sectors.
            offset = start - start % SECTOR + member * width
            while offset < start + planes.pixels:
                if offset >= start:
                    total = add(total, read(zero, (dy,), offset))
                offset += planes.team_size * width
            start += planes.teams * planes.channels * planes.pixels
        value = sum_over_warp(total)
        if thread % WARP == 0:
            write(partial_sums, thread // WARP, value)

    return sum_planes


def plan(task: Task, multiprocessors: int) -> Plan:
    images, channels, pixels = with_flat_pixels(task.problem.shape)
    if channels == 1:  # its planes follow each other with no gap
        images, pixels = 1, images * pixels
    parts = max(limits.thread_splits(images * pixels, channels, multiprocessors) // WARP, 1)
    team_size = max(parts * WARP // images // SECTOR, 1) * SECTOR
    planes = Planes(
        images * channels * pixels, channels, pixels, parts * WARP // team_size, team_size
    )
    function = sum_kernel(Access.widest_for(pixels))
    launch = GpuLaunch.for_each(parts * channels * WARP, function, planes)
    tree = SumTree(parts, channels, arrays.sum_dtype(task.results[0].dtype))

    def run(runtime: Runtime, dy: DeviceArray, dbias: DeviceArray, extras: Extras) -> None:
        partial_sums = tree.empty_parts(runtime)
        runtime.launch(launch, dy, partial_sums)
        tree.run(runtime, partial_sums, dbias)

    return Plan(run, tree.workspace_bytes)
