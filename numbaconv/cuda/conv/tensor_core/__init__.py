"""The fourth rung: `gemm`'s implicit GEMM on the tensor cores, for float16, bfloat16 and TF32.

    instructions.py       the PTX instructions
    cursors.py            where the next stage of the im2col matrix lies in the source
    copies.py             from global to shared memory
    microkernel.py        the product of one tile
    forward.py            A, B and C of the forward pass and the input gradient
    weight_gradient.py    A, B and C of the weight gradient

The kernels copy 16 bytes of channels at a time, so they need channels innermost, in whole copies.
This file plans the passes, and first converts any other array to that form. That copy pads a
first layer's few channels with zeros.
"""

from functools import partial
from math import prod

import numpy as np

from numbaconv.core.device import Algorithm
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Pass, Plan, Task
from numbaconv.cuda.common import limits
from numbaconv.cuda.common.fast_divmod import FastDivmod
from numbaconv.cuda.common.layout import ArraySteps, Tensor, with_flat_pixels
from numbaconv.cuda.common.vectors import round_up
from numbaconv.cuda.conv import implicit_gemm
from numbaconv.cuda.conv.batch_chunks import most_images
from numbaconv.cuda.conv.implicit_gemm import SMALL_TILE, BlockTile
from numbaconv.cuda.conv.operands import ConvArrays, ConvTensors
from numbaconv.cuda.conv.packing import PackedAxis, PackedCopy, WeightAxes
from numbaconv.cuda.conv.padding import padded_lengths
from numbaconv.cuda.conv.phases import by_pass, forward_conv, plan_phases
from numbaconv.cuda.conv.plain_conv import PlainConv
from numbaconv.cuda.conv.tensor_core.copies import COPY_BYTES
from numbaconv.cuda.conv.tensor_core.forward import forward_kernel
from numbaconv.cuda.conv.tensor_core.weight_gradient import weight_gradient_kernel
from numbaconv.cuda.runtime.aliases import DeviceArray
from numbaconv.cuda.runtime.launch import GpuLaunch, Runtime

LEAST_CAPABILITY = 8, 0
LEAST_CHANNELS = 16  # in a group
# A source with fewer is worth padding under so many taps, if each element is in so many products.
LEAST_TAPS, LEAST_USES = 4, 256
TILES = BlockTile(128, 128, 256), BlockTile(128, 64, 128), SMALL_TILE


def choose_tile(m: int, n: int, products: int, multiprocessors: int) -> BlockTile:
    """The tile that should finish so many products of this size soonest."""

    def time(tile: BlockTile) -> int:
        # Fetching a row or a column takes about as long as multiplying 64 pairs of them.
        step = tile.rows * tile.columns + 64 * (tile.rows + tile.columns)
        return implicit_gemm.count_waves(tile, m, n, products, multiprocessors) * step

    return min(TILES, key=time)


def rejects(task: Task, capability: tuple[int, int]) -> str | None:
    if capability < LEAST_CAPABILITY:
        return "it needs a GPU of sm_80 or later"
    dtypes = {form.dtype for form in (*task.operands[:2], *task.results)}
    is_short = len(dtypes) == 1 and task.results[0].dtype.itemsize == 2
    if not is_short and (dtypes != {np.dtype(np.float32)} or task.precision != "tf32"):
        return 'it needs float16 or bfloat16 throughout, or float32 with precision="tf32"'
    problem: ConvProblem = task.problem
    inputs = round_up(problem.in_channels // problem.groups, _per_copy(task))
    outputs = round_up(problem.out_channels // problem.groups, _per_copy(task))
    images = min(problem.batch, most_images(problem))
    sizes = (
        images * max(prod(problem.lengths), prod(padded_lengths(problem))) * inputs,
        images * prod(problem.output_shape[2:]) * outputs,
        inputs * outputs * prod(problem.weight_shape[2:]),
    )
    if problem.groups * max(sizes) > limits.MOST_ELEMENTS:
        return "with their channels padded to 16 bytes, the arrays are too large for 32-bit indices"
    return None


def prefers(task: Task) -> bool:
    problem: ConvProblem = task.problem
    channels, filters = problem.weight_shape[1], problem.out_channels // problem.groups
    taps, strides = prod(problem.weight_shape[2:]), prod(each.stride for each in problem.windows)
    if task.pass_ is Pass.CONV_INPUT:  # the source is `dy`, and every tap reads all of it
        channels, filters, strides = filters, channels, 1
    repays_copy = taps >= LEAST_TAPS and filters * taps >= LEAST_USES * strides
    return filters >= LEAST_CHANNELS and (channels >= LEAST_CHANNELS or repays_copy)


def _dtype(task: Task) -> np.dtype:
    """That of the factors. A padded copy or a partial sum may have widened the other arrays."""
    return task.operands[1].dtype


def _per_copy(task: Task) -> int:
    return COPY_BYTES // _dtype(task).itemsize


class AlignedOperand:
    """`x` or `dy` as the kernels need it: `[image, pixel, group, padded channel]`."""

    def __init__(self, task: Task, tensor: Tensor) -> None:
        images, channels, pixels = with_flat_pixels(tensor.shape)
        groups, steps = task.problem.groups, tensor.flat_steps
        channel = PackedAxis.of(channels // groups, steps.channel, _per_copy(task))
        group = PackedAxis.of(groups, channel.filled * steps.channel)
        image, pixel = PackedAxis.of(images, steps.image), PackedAxis.of(pixels, steps.pixel)
        self.copy = PackedCopy((image, pixel, group, channel), _dtype(task))
        self.channels = channel.length.value
        self.steps = ArraySteps(pixels * groups * self.channels, 1, groups * self.channels)
        is_aligned = steps.channel == 1 and channel.filled == self.channels
        self.is_ready = is_aligned and tensor.data.dtype == _dtype(task)
        self.nbytes = 0 if self.is_ready else self.copy.nbytes

    def as_source_of(self, conv: PlainConv) -> PlainConv:
        conv = conv._replace(source=self.steps, padded_channels=FastDivmod.of(self.channels))
        return conv._replace(window_size=conv.taps * self.channels)

    def of(self, runtime: Runtime, array: DeviceArray) -> DeviceArray:
        return array if self.is_ready else self.copy.of(runtime, array)


def plan(task: Task, multiprocessors: int) -> Plan:
    """The forward pass or the input gradient."""
    source, dtype = AlignedOperand(task, ConvTensors.of(task).source), _dtype(task)

    def launch_for(conv: PlainConv, splits: int) -> GpuLaunch:
        tile = choose_tile(conv.outputs, conv.filters, conv.groups * splits, multiprocessors)
        conv = source.as_source_of(conv)
        return implicit_gemm.forward_launch(forward_kernel(dtype, tile), tile, conv, splits)

    def channels_innermost(axes: WeightAxes) -> list[PackedAxis]:
        return [axes.group, axes.filter, *axes.taps, axes.channel.padded(_per_copy(task))]

    splits_for = partial(implicit_gemm.count_splits, multiprocessors=multiprocessors)
    inner = plan_phases(task, launch_for, channels_innermost, splits_for, dtype)

    def run(runtime: Runtime, given: ConvArrays, extras: Extras) -> None:
        inner.run(runtime, given._replace(source=source.of(runtime, given.source)), extras)

    return inner.wrapped(run, source.nbytes)


def plan_weight_gradient(task: Task, multiprocessors: int) -> Plan:
    tensors = ConvTensors.of(task)
    x, dy = AlignedOperand(task, tensors.source), AlignedOperand(task, tensors.factor)
    conv = x.as_source_of(forward_conv(task))._replace(padded_filters=dy.channels)
    kernel_for = partial(weight_gradient_kernel, _dtype(task))
    inner = implicit_gemm.plan_weight_gradient(task, conv, multiprocessors, choose_tile, kernel_for)

    def run(runtime: Runtime, given: ConvArrays, extras: Extras) -> None:
        aligned = x.of(runtime, given.source), dy.of(runtime, given.factor)
        inner.run(runtime, ConvArrays(*aligned, given.result), extras)

    return inner.wrapped(run, x.nbytes + dy.nbytes)


def algorithm(capability: tuple[int, int]) -> Algorithm:
    planners = by_pass(plan, plan_weight_gradient)
    return Algorithm("tensor_core", planners, partial(rejects, capability=capability), prefers)
