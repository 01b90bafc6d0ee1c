"""Image filters and other layers with few channels, by register tiling.

A matrix product would be mostly padding here. Instead a thread holds a patch of outputs, one column
wide, for up to four filters. Only the window's height is compiled in: a patch's outputs share
pixels along that axis alone, so the window's columns and the channels can be ordinary loops.

    columns.py           the pixels under a patch, for one column of the window
    forward.py           the forward pass and the input gradient
    weight_gradient.py
"""

from numbaconv.core.device import Algorithm
from numbaconv.core.task import Task
from numbaconv.cuda.conv.operands import ConvTensors
from numbaconv.cuda.conv.padding import inner_task
from numbaconv.cuda.conv.phases import by_pass, list_phases, plain_conv
from numbaconv.cuda.conv.plain_conv import PlainConv
from numbaconv.cuda.conv.stencil import forward, weight_gradient
from numbaconv.cuda.conv.stencil.columns import ROWS, TALLEST_HALO, ColumnShape

FEW_CHANNELS = 8


def _plain_convs(task: Task) -> list[PlainConv]:
    task = inner_task(task)
    return [plain_conv(task, phase) for phase in list_phases(task)]


def rejects(task: Task) -> str | None:
    if len(task.problem.windows) != 2 or task.problem.output_shape[2] < ROWS:
        return f"it needs two spatial axes, and at least {ROWS} rows of outputs"
    for conv in _plain_convs(task):
        if conv.filters > FEW_CHANNELS:
            return f"it needs at most {FEW_CHANNELS} result channels in a group"
        if conv.height.dilation > 1 or ColumnShape.of(conv).halo > TALLEST_HALO:
            return (
                f"it needs no dilation along the height, and a halo of at most {TALLEST_HALO} rows"
            )
    return None


def prefers(task: Task) -> bool:
    """A warp's threads have neighbouring pixels, which many interleaved channels set far apart."""
    source = ConvTensors.of(task).source
    return source.shape[1] <= FEW_CHANNELS or not task.operands[0].channels_last


ALGORITHM = Algorithm("stencil", by_pass(forward.plan, weight_gradient.plan), rejects, prefers)
