"""Softmax cross-entropy and its gradient, in one launch.

for row:                                    # an image's or a pixel's logits: a team of threads each
    largest = max(logits[row])              # each member takes every so many classes,
    total = sum(exp(logits[row] - largest)) # and the team combines them by shuffles
    dlogits[row] = (exp(logits[row] - largest) / total - is_label) / rows
    losses[row] = log(total) - (logits[row, label] - largest)
"""

import math
from typing import NamedTuple

from numbaconv.core import arrays
from numbaconv.core.task import Extras, Plan, Task
from numbaconv.cuda.common.coalescing import WARP, WHOLE_WARP
from numbaconv.cuda.common.intrinsics import advance, like, read, write, zero_for
from numbaconv.cuda.common.layout import ArraySteps, with_flat_pixels
from numbaconv.cuda.common.reduction import start_sum, value_of
from numbaconv.cuda.elementwise.grid_stride import divide
from numbaconv.cuda.runtime.aliases import DeviceArray, Pointer
from numbaconv.cuda.runtime.compiler import cuda, int32, kernel, types
from numbaconv.cuda.runtime.launch import GpuLaunch, Runtime

CLASSES_FOR_MEMBER = 12  # at the least, so that they outweigh the shuffles


class LossArrays(NamedTuple):
    logits: Pointer  # [image, class, pixel]
    labels: Pointer  # [row]
    dlogits: Pointer  # laid out as the logits are
    losses: Pointer  # [row]


class Rows(NamedTuple):
    number: int  # images times pixels
    pixels: int
    classes: int
    team_size: int  # a power of two, up to a warp
    steps: ArraySteps


@kernel
def cross_entropy(given: LossArrays, count: int, rows: Rows) -> None:
    thread, zero, step = cuda.grid(1), zero_for(given.losses), rows.steps.channel
    row, member = divide(thread, rows.team_size)
    is_spare, row = thread >= count, min(row, rows.number - 1)  # it must still shuffle
    image, pixel = divide(row, rows.pixels)
    start = image * rows.steps.image + pixel * rows.steps.pixel
    logits, dlogits = advance(given.logits, start), advance(given.dlogits, start)
    first, end, stride = member * step, rows.classes * step, rows.team_size * step

    largest, offset = like(zero, -math.inf), first
    while offset < end:
        largest, offset = max(largest, like(zero, read(logits, offset))), offset + stride
    distance = int32(1)
    while distance < rows.team_size:
        largest = max(largest, cuda.shfl_xor_sync(WHOLE_WARP, largest, distance))
        distance = int32(2 * distance)

    own, offset = start_sum(zero), first
    while offset < end:
        own += math.exp(like(zero, read(logits, offset)) - largest)
        offset += stride
    total, distance = value_of(own), int32(1)
    while distance < rows.team_size:
        total += cuda.shfl_xor_sync(WHOLE_WARP, total, distance)
        distance = int32(2 * distance)
    if is_spare:
        return

    divisor, offset = total * like(zero, rows.number), first
    while offset < end:
        write(dlogits, offset, math.exp(like(zero, read(logits, offset)) - largest) / divisor)
        offset += stride

    label = types.int64(read(given.labels, row))
    if label & (rows.team_size - 1) != member:  # the member that wrote the label's class goes on
        return
    if not 0 <= label < rows.classes:  # labels on a GPU were not checked
        write(given.losses, row, like(zero, math.nan))
        return
    shifted = like(zero, read(logits, label * step)) - largest
    write(dlogits, label * step, (math.exp(shifted) - total) / divisor)
    write(given.losses, row, math.log(total) - shifted)


def plan(task: Task, multiprocessors: int) -> Plan:
    images, classes, pixels = shape = with_flat_pixels(task.problem.shape)
    steps = ArraySteps(*arrays.dense_steps(shape, task.results[0].channels_last))
    # Where the classes lie apart, neighbouring threads coalesce by taking neighbouring pixels.
    members = max(classes // CLASSES_FOR_MEMBER, 1) if steps.channel == 1 else 1
    team_size = min(2 ** (members.bit_length() - 1), WARP)
    rows = Rows(images * pixels, pixels, classes, team_size, steps)
    launch = GpuLaunch.for_each(rows.number * team_size, cross_entropy, rows)

    def run(runtime: Runtime, *given: DeviceArray, extras: Extras) -> None:
        runtime.launch(launch, LossArrays(*given))

    return Plan(run, 0)
