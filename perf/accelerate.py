"""Time PyTorch's networks as they are, after `accelerate`, and compiled by each backend.

Run it with the environment of `make bench`, which docs/performance.md spells out.
"""

import copy
import json
from collections.abc import Callable
from itertools import product
from pathlib import Path
from statistics import geometric_mean, median
from typing import Annotated, Any

import numba
import torch
import typer
from common import machine
from common.architectures import ARCHITECTURES
from common.report import table
from common.timing import best_times

from numbaconv.profiling.checking import relative_error
from numbaconv.torch import accelerate

CURRENT = ["inverted-residual", "ConvNeXt", "RegNet", "U-Net"]
ORDERS = {"C-contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
PASSES = ["inference", "training", "frozen"]  # the last is inference, with Inductor's freezing
# A gradient also changes where rounding tips a ReLU or a maximum the other way.
RESULT_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 5e-2
SIDES: dict[str, Callable[[torch.nn.Module], Callable]] = {
    "eager": lambda model: model,
    "Inductor": torch.compile,
    "accelerate": accelerate,
    "backend": lambda model: torch.compile(model, backend="numbaconv"),
}
Row = dict[str, Any]


def step_of(model: torch.nn.Module, run: Callable, x: torch.Tensor) -> Callable[[], torch.Tensor]:
    @torch.no_grad()
    def infer() -> torch.Tensor:
        return run(x)

    def train() -> torch.Tensor:
        model.zero_grad()
        y = run(x)
        y.square().mean().backward()
        return y.detach()

    return train if model.training else infer


def measure(network: str, batch: int, order: str, pass_: str) -> Row:
    torch.compiler.reset()
    torch.manual_seed(0)
    build, shape = ARCHITECTURES[network]
    original, x = build().train(pass_ == "training"), torch.randn(batch, *shape)
    if x.dim() == 4:
        original, x = (each.to(memory_format=ORDERS[order]) for each in (original, x))
    models = {side: copy.deepcopy(original) for side in SIDES}
    steps = {side: step_of(model, SIDES[side](model), x) for side, model in models.items()}
    with torch._inductor.config.patch(freezing=pass_ == "frozen"):  # Dynamo reads it too
        for step in steps.values():
            step()
    for side in "accelerate", "backend":
        for _ in range(3):  # the third call is the first that is replayed
            check(f"{network}'s results", steps[side](), steps["eager"](), RESULT_TOLERANCE)
        if original.training:
            gradients = (gradients_of(models[each]) for each in (side, "eager"))
            check(f"{network}'s gradients", *gradients, GRADIENT_TOLERANCE)
    seconds = dict(zip(steps, best_times(*steps.values()), strict=True))
    return {"network": network, "batch": batch, "order": order, "pass": pass_} | seconds


def gradients_of(model: torch.nn.Module) -> torch.Tensor:
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def check(label: str, ours: torch.Tensor, theirs: torch.Tensor, tolerance: float) -> None:
    error = relative_error(ours.numpy(), theirs.numpy())
    if not error <= tolerance:
        raise ArithmeticError(f"{label} differ by {error:.1e}")


def ratios(row: Row) -> tuple[float, float]:
    return row["eager"] / row["accelerate"], min(row["eager"], row["Inductor"]) / row["backend"]


def cells(row: Row) -> list[str]:
    times = (f"{1e3 * row[side]:.1f}" for side in SIDES)
    case = (str(row[key]) for key in ("network", "pass", "batch", "order"))
    return [*case, *times, *(f"{each:.2f}" for each in ratios(row))]


def summary(name: str, rows: list[Row]) -> list[str]:
    columns = zip(*map(ratios, rows), strict=True)
    figures = (
        f"{figure(each):.2f}" for each in columns for figure in (geometric_mean, median, min)
    )
    return [name, *figures]


def as_markdown(rows: list[Row], description: dict[str, Any]) -> str:
    current = [row for row in rows if row["network"] in CURRENT]
    groups = {"Current networks, by default": [row for row in current if row["pass"] != "frozen"]}
    for pass_ in PASSES:
        groups[f"Current networks, {pass_}"] = [row for row in current if row["pass"] == pass_]
    for row in rows:
        groups.setdefault(f"{row['network']}, {row['pass']}", []).append(row)
    figures = ["Cases", "`accelerate`: mean", "median", "worst", "Backend: mean", "median", "worst"]
    sides = [f"{side}, ms" for side in SIDES]
    cases = ["Network", "Pass", "Batch", "Order", *sides, "`accelerate`", "Backend"]
    return "\n\n".join(
        [
            "# PyTorch's networks",
            "Written by `perf/accelerate.py`. The ratio of `accelerate` is against eager PyTorch, "
            "and the backend's\nagainst the faster of that and Inductor. Both compilers have "
            "their default settings, except that\nboth freeze the weights in the frozen pass. "
            "Means are geometric.\n"
            f"Current networks are {', '.join(CURRENT)}.",
            ", ".join(f"{key}: {value}" for key, value in description.items()),
            table(figures, [summary(*group) for group in groups.items() if group[1]]),
            table(cases, [*map(cells, rows)]),
        ]
    )


def main(
    network: Annotated[list[str] | None, typer.Option(help=", ".join(ARCHITECTURES))] = None,
    batch: Annotated[list[int] | None, typer.Option(help="By default 1 and 8.")] = None,
    pass_: Annotated[list[str] | None, typer.Option("--pass", help=", ".join(PASSES))] = None,
    output: Annotated[Path | None, typer.Option(help="Write this .md and .json.")] = None,
) -> None:
    if unknown := {*(network or []), *(pass_ or [])} - {*ARCHITECTURES, *PASSES}:
        raise typer.BadParameter(f"no network or pass {unknown}; see --help")
    rows = []
    networks = network or [*CURRENT, "ResNet-18"]
    for name, each_pass, size, order in product(networks, pass_ or PASSES, batch or (1, 8), ORDERS):
        rows.append(measure(name, size, order, each_pass))
        print(*cells(rows[-1]), sep=" | ", flush=True)
    threads = {"torch_threads": torch.get_num_threads(), "layer": numba.threading_layer()}
    description = machine.description() | threads
    print(f"\n{as_markdown(rows, description)}")
    if output is not None:
        output.with_suffix(".md").write_text(as_markdown(rows, description) + "\n", "utf-8")
        results = json.dumps({"machine": description, "rows": rows}, indent=1)
        output.with_suffix(".json").write_text(results + "\n", "utf-8")


if __name__ == "__main__":
    typer.run(main)
