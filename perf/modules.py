"""Time single accelerated modules against PyTorch's: random layers, then the cost of a call.

This checks the rules by which a call is left to PyTorch. Use the environment of `make bench`.
"""

import copy
import random
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from math import prod
from statistics import median
from typing import Annotated

import torch
import typer
from common.report import table
from common.timing import best_times, seconds
from torch import nn

import numbaconv as nc
from numbaconv.torch import accelerate

SIZES = {1: [1, 30, 200, 1000, 5000], 2: [1, 3, 7, 12, 20, 32, 64, 100], 3: [4, 10, 24]}
CHANNELS = [1, 3, 8, 16, 32, 48, 72, 128, 192, 384]
MOST_ELEMENTS, MOST_MACS, LOSS = 5e6, 1e9, 0.9


def random_layer(choose: Callable) -> tuple[str, nn.Module, torch.Tensor] | None:
    kind = choose(
        ["dense"] * 5 + ["depthwise", "depthwise", "grouped", "transposed", "pool", "pool"]
    )
    rank, kernel, stride = (
        choose([1, 2, 2, 2, 2, 3]),
        choose([1, 1, 3, 3, 3, 5, 7]),
        choose([1, 1, 2]),
    )
    inputs, outputs, groups = choose(CHANNELS), choose(CHANNELS), 1
    if kind in ("depthwise", "grouped"):
        groups = choose(CHANNELS[2:] if kind == "depthwise" else [2, 8, 32])
        inputs = outputs = groups * (1 if kind == "depthwise" else choose([4, 8, 16, 24]))
    shape = choose([1, 1, 2, 8, 32]), inputs, *[choose(SIZES[rank])] * rank
    if kind == "pool":
        name = choose(["MaxPool", "MaxPool", "AvgPool", "AdaptiveAvgPool", "AdaptiveMaxPool"])
        options = (choose([1, 3]),) if "Adaptive" in name else (3, stride, 1)
    elif kind == "transposed":
        name, options = "ConvTranspose", (inputs, outputs, choose([2, 3, 4]), 2)
    else:
        name, options = "Conv", (inputs, outputs, kernel, stride, kernel // 2, 1, groups)
    layer, pixels = getattr(nn, f"{name}{rank}d")(*options), prod(shape) // inputs
    weights = sum(each.numel() for each in layer.parameters())
    crashes_pytorch = name == "Conv" and kernel == 1 < stride and inputs // groups < 16
    if (
        pixels * max(inputs, outputs) > MOST_ELEMENTS
        or pixels * weights > MOST_MACS
        or crashes_pytorch
    ):
        return None
    x = torch.randn(shape)
    if rank > 1 and choose([False, True]):
        order = torch.channels_last if rank == 2 else torch.channels_last_3d
        layer, x = layer.to(memory_format=order), x.to(memory_format=order)
    return kind, layer, x


def gains(layer: nn.Module, x: torch.Tensor) -> tuple[float, float, float]:
    """For inference and for training; then PyTorch's seconds for inference."""
    layers = layer, accelerate(copy.deepcopy(layer))
    with torch.no_grad():
        dy = torch.randn_like(layer(x))
        inference = best_times(*(partial(each, x) for each in layers))
    x.requires_grad_()

    def train(layer: nn.Module) -> None:
        torch.autograd.grad(layer(x), [x, *layer.parameters()], dy)

    training = best_times(*(partial(train, each) for each in layers))
    return inference[0] / inference[1], training[0] / training[1], inference[0]


def figures(ratios: list[float]) -> str:
    return f"{median(ratios):.2f}; {sum(each < LOSS for each in ratios)}; {min(ratios):.2f}"


@torch.no_grad()
def fixed_costs() -> list[list[str]]:
    layer, x = nn.Conv2d(4, 4, 3), torch.randn(2, 4, 6, 6)
    arrays = [each.detach().clone().numpy() for each in (x, layer.weight, layer.bias)]
    ours, pool, small = accelerate(copy.deepcopy(layer)), nn.MaxPool2d(2), x[:1, :1]
    calls = {
        "A tiny `nc.conv2d`": partial(nc.conv2d, *arrays),
        "The same as an accelerated module": partial(ours, x),
        "The same as PyTorch's module": partial(layer, x),
        "A tiny pool that is left to PyTorch": partial(accelerate(copy.deepcopy(pool)), small),
        "The same as PyTorch's own": partial(pool, small),
    }
    times = dict(zip(calls, best_times(*calls.values()), strict=True))
    wide = nn.Conv2d(64, 64, 3, padding=1)
    for name, each in ("accelerated", accelerate(copy.deepcopy(wide))), ("PyTorch's", wide):
        images = (torch.randn(1, 64, 20, width) for width in range(20, 60))
        firsts = [seconds(partial(each, image)) for image in images]
        times[f"A 3x3 layer's first call at a new size, {name}"] = median(firsts)
    return [[name, f"{1e6 * time:.1f}"] for name, time in times.items()]


def main(
    count: Annotated[int, typer.Option(help="How many random layers.")] = 400, seed: int = 0
) -> None:
    choose, found, done = random.Random(seed).choice, defaultdict(list), 0
    while done < count:
        if case := random_layer(choose):
            kind, layer, x = case
            *ratios, time = gains(layer, x)
            found["any, under 25 µs" if time < 25e-6 else kind].append(ratios)
            done += 1
            if min(ratios) < LOSS and time >= 25e-6:
                print(layer, tuple(x.shape), x.is_contiguous(), *(f"{r:.2f}" for r in ratios))
    rows = [
        [kind, str(len(ratios)), *(figures([*each]) for each in zip(*ratios, strict=True))]
        for kind, ratios in sorted(found.items())
    ]
    print(f"\nThe median ratio; the cases under {LOSS}; the worst\n")
    print(table(["Layers", "Cases", "Inference", "Training"], rows), end="\n\n")
    print(table(["Call", "Microseconds"], fixed_costs()))


if __name__ == "__main__":
    typer.run(main)
