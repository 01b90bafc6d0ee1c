"""Time a PyTorch training step before and after `numbaconv.torch.accelerate`.

Run it with the environment of `make bench`, which docs/pytorch.md spells out.
"""

import copy
from functools import partial
from typing import Annotated

import numba
import torch
import typer
from common import machine, steps
from common.mirror import mirror
from common.timing import best_times

import numbaconv as nc
from numbaconv.profiling.checking import relative_error
from numbaconv.torch import accelerate

BATCHES = {"simple_cnn": 64, "vgg16": 4, "resnet18": 16}  # as in `common/cases.py`
ORDERS = {"C-contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
SGD = {"lr": 1e-3, "momentum": 0.9, "weight_decay": 1e-4, "fused": True}
# A gradient also changes where rounding tips a ReLU or a maximum the other way.
LOGITS_TOLERANCE, GRADIENT_TOLERANCE = 1e-4, 2e-2


def measure(name: str, order: torch.memory_format) -> list[float]:
    """The seconds of a step: accelerated, then unmodified."""
    entry = nc.models.CATALOGUE[name]
    plain = mirror(entry.build()).to(memory_format=order)
    models = accelerate(copy.deepcopy(plain)), plain
    torch.manual_seed(0)
    x = torch.randn(BATCHES[name], entry.channels, entry.size, entry.size).to(memory_format=order)
    labels = torch.arange(len(x)) % 10
    sides = [
        partial(steps.peer, model, torch.optim.SGD(model.parameters(), **SGD), x, labels)
        for model in models
    ]
    logits = []
    for step in sides:
        torch.manual_seed(0)  # for the same dropout
        logits.append(step())
    check(f"{name}'s logits", *logits, LOGITS_TOLERANCE)
    for (key, ours), theirs in zip(models[0].named_parameters(), plain.parameters(), strict=True):
        check(f"{name}'s gradients of {key}", ours.grad, theirs.grad, GRADIENT_TOLERANCE)
    return best_times(*sides)


def check(label: str, ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> None:
    error = relative_error(ours.numpy(), theirs.numpy())
    if not error <= tolerance:
        raise ArithmeticError(f"{label} differ by {error:.1e}")


def main(
    network: Annotated[list[str] | None, typer.Option(help=", ".join(BATCHES))] = None,
) -> None:
    if unknown := set(network or []) - set(BATCHES):
        raise typer.BadParameter(f"no network {unknown}; choose from {', '.join(BATCHES)}")
    print("| Network | Batch | Order | PyTorch, ms | Accelerated, ms | Ratio |")
    print("|---|---|---|---|---|---|")
    for name in network or BATCHES:
        for label, order in ORDERS.items():
            ours, peer = measure(name, order)
            times = f"{1e3 * peer:.1f} | {1e3 * ours:.1f} | {peer / ours:.2f}x"
            print(f"| {name} | {BATCHES[name]} | {label} | {times} |", flush=True)
    threads = {"torch_threads": torch.get_num_threads(), "layer": numba.threading_layer()}
    print(f"\n{machine.description() | threads}")


if __name__ == "__main__":
    typer.run(main)
