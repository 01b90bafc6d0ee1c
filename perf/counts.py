"""Count the CUDA kernels' instructions and bytes on the emulator. It needs no GPU.

These are counts, not speeds. They show only whether a kernel that should be bound by memory leaves
an H100 time to be: that issues about 10 thread-instructions for each byte that its memory moves.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import steps
from common.cases import Conv, Pool
from common.report import table
from common.trials import ORDERS, arranged, function_of, operands

import numbaconv as nc
from numbaconv.cuda.runtime import emulated
from numbaconv.cuda.runtime.launch import GpuLaunch, flatten
from numbaconv.emulator.counts import Tally
from numbaconv.emulator.lanes import WARP
from numbaconv.functional import losses
from numbaconv.tracing.launches import trace_librarys

OUTPUT = Path(__file__).parent / "results" / "cuda_counts.md"
BUDGET = 10
STEP_SHAPE = 2, 3, 64, 64
WINDOW = {"kernel_size": 3, "stride": 2, "padding": 1}
# Small enough to emulate, and ragged, so that no edge is hidden.
CASES = [
    Conv("3x3", (2, 64, 27, 29), 64),
    Conv("3x3, float16", (2, 64, 27, 29), 128, dtype="float16"),
    Conv("1x1", (2, 128, 27, 29), 64, 1),
    Conv("First layer", (2, 3, 59, 61), 32, 7, 2),
    *(Conv(f"Depthwise {k}x{k}", (2, 96, 53, 55), 96, k, groups=96) for k in (3, 5, 7)),
    Conv("Depthwise 3x3, stride 2", (2, 96, 53, 55), 96, 3, 2, groups=96),
    Conv("Few channels", (1, 3, 203, 250), 3, 5),
    Conv("Gray image, 15x15", (1, 1, 403, 450), 1, 15),
    Pool("Max pool 3x3, stride 2", (2, 64, 53, 55), "max_pool2d", WINDOW),
    Pool("Max pool 2x2", (2, 64, 54, 58), "max_pool2d", {"kernel_size": 2}),
    Pool("Average pool 2x2", (2, 64, 54, 58), "avg_pool2d", {"kernel_size": 2}),
    Pool("Adaptive max pool", (2, 64, 37, 59), "adaptive_max_pool2d", {"output_size": 7}),
    Pool("Global average pool", (8, 512, 7, 7), "adaptive_avg_pool2d", {"output_size": 1}),
]
COLUMNS = "Instructions a byte", "Moved bytes used", "Instructions a multiply-add"


class Launched(NamedTuple):
    name: str
    total: Tally
    array_bytes: int  # of the arrays that it is given, each once


def launches_of(call: Callable[[], object]) -> list[Launched]:
    launches = []

    def count(launch: GpuLaunch, arguments: tuple) -> None:
        given = [each for each in flatten(arguments) if isinstance(each, np.ndarray)]
        size = sum({each.ctypes.data: each.nbytes for each in given}.values())
        trace = trace_librarys(launch, arguments)
        launches.append(Launched(trace.name, trace.total, size))

    token = emulated.launcher.set(count)
    call()
    emulated.launcher.reset(token)
    return launches


def cells(launches: list[Launched], array_bytes: int) -> list[str]:
    total = sum((each.total for each in launches), Tally())
    instructions = WARP * total.instructions  # a warp's idle lanes take their turn too
    # Where arithmetic alone passes the budget, memory is not the limit.
    is_arithmetic = total.flops / 2 > BUDGET * array_bytes
    return [
        f"{instructions / array_bytes:.1f}",
        f"{total.used_bytes / total.moved_bytes:.0%}",
        f"{2 * instructions / total.flops:.2f}" if is_arithmetic else "",
    ]


def family_rows(case: Conv | Pool) -> Iterator[list[str]]:
    for order in ORDERS:
        dy, x, *weight_and_bias = arranged(operands(case, np.random.default_rng(0)), order)
        weight = weight_and_bias[:1]
        backward = partial(function_of(case, nc, "_backward"), dy, x, *weight, device="emulator")
        passes = {"forward": partial(function_of(case), x, *weight_and_bias, device="emulator")}
        size = sum(array.nbytes for array in (dy, x, *weight))
        if weight:
            passes |= {
                f"{name} gradient": partial(backward, needs=[name]) for name in ("input", "weight")
            }
        else:
            passes["input gradient"] = backward
        for name, call in passes.items():
            searches = "max" in case.function and name != "forward"  # so it reads x too
            yield [case.network, order, name, *cells(launches_of(call), size + searches * x.nbytes)]


def step_rows() -> Iterator[list[str]]:
    model = nc.models.resnet18().to("emulator")
    optimizer = nc.nn.SGD(model.parameters(), momentum=0.9)
    x = nc.channels_last(np.random.default_rng(0).standard_normal(STEP_SHAPE, np.float32))
    by_name = defaultdict(list)
    labels = np.arange(len(x))
    step = launches_of(partial(steps.ours, model, optimizer, x, labels))
    # The step's own loss ran on the CPU, since the emulator's arrays are NumPy's.
    loss = launches_of(partial(losses.cross_entropy, model(x), labels, "emulator"))
    for launch in step + loss:
        by_name[launch.name].append(launch)
    for name, launches in sorted(by_name.items()):
        size = sum(each.array_bytes for each in launches)
        yield [f"`{name}`", str(len(launches)), f"{size / 1e6:.2f}", *cells(launches, size)]


def main() -> None:
    families = table(
        ["Family", "Order", "Pass", *COLUMNS], [row for case in CASES for row in family_rows(case)]
    )
    step = table(["Kernel", "Launches", "Megabytes", *COLUMNS], step_rows())
    text = f"""# Counts of the CUDA kernels

This file is generated by `perf/counts.py`, on the emulator. **These are counts, not speeds.**

Instructions are those of the PTX, and a warp's counts {WARP} times. A kernel that should be bound
by memory has a budget of {BUDGET} for each byte of its operands and results. The last column is
given where arithmetic alone passes that budget.

## Each family

A row is a whole call, with any packing and adding up of partial sums.

{families}
## A training step of ResNet-18

The batch is {"x".join(map(str, STEP_SHAPE))}.
The bytes are those of each launch's own arrays, scratch included.

{step}"""
    OUTPUT.write_text(text, encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
