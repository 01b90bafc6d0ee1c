"""The end of a weight gradient: add up the slices' partial sums, in a fixed order."""

from typing import Any

from numbaconv.core import arrays
from numbaconv.core.problem import ConvProblem
from numbaconv.core.task import Extras, Plan, Task
from numbaconv.cuda.launch import Launch, Runtime
from numbaconv.cuda.layout import Layout
from numbaconv.cuda.rearrange import Span, rearrangement
from numbaconv.cuda.sums import SliceSum
from numbaconv.cuda.sweeps import Sweep, list_sweeps


def forward_sweep(task: Task) -> Sweep:
    """The sweep whose source is `x` and whose target is laid out like `dy`."""
    problem: ConvProblem = task.problem
    x, dy = map(Layout.of, (problem.input_shape, problem.output_shape), task.operands)
    ((sweep, _),) = list_sweeps(problem, False, x, dy)
    return sweep


def sum_and_unpack(
    task: Task, launch: Launch, slices: int, size: int, steps: tuple[int, int, int, int]
) -> Plan:
    """`launch` fills `slices` arrays of `size`; `steps` are for group, filter, channel and tap."""
    problem: ConvProblem = task.problem
    (form,) = task.results
    weight, dtype = Layout.of(problem.weight_shape, form), arrays.sum_dtype(form.dtype)
    counts = problem.groups, problem.out_channels // problem.groups, weight.channels, weight.cells
    groups, filters, channels, taps = map(Span.of, counts, steps)
    inner = (taps, channels) if form.channels_last else (channels, taps)
    unpack, total = rearrangement(0, [groups, filters, *inner]), SliceSum(slices, size, dtype)

    def run(runtime: Runtime, x: Any, dy: Any, dweight: Any, *, extras: Extras) -> None:
        sums = partial_sums = runtime.empty(slices * size, dtype)
        runtime.launch(launch, x, dy, partial_sums)
        if slices > 1:
            sums = runtime.empty(size, dtype)
            total.run(runtime, partial_sums, sums)
        runtime.launch(unpack, sums, dweight)

    return Plan(run, (slices + (slices > 1)) * size * dtype.itemsize + total.workspace_bytes)
