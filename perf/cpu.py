"""Time numbaconv beside its peers on the CPU. `make bench` runs this with the right environment."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from common import machine, report
from common.cases import BFLOAT16, EDGE_FAMILIES, FAMILIES, IMAGE_FAMILIES, Conv, Network, Pool
from common.timing import best_times
from common.trials import ORDERS, arranged, checked_error, expected, facts, operands, trials
from cpu_benchmark import filters, networks, startup
from rich.console import Console
from rich.progress import track

ALL_FAMILIES = FAMILIES | EDGE_FAMILIES | {"bfloat16": BFLOAT16} | IMAGE_FAMILIES


def measure(case: Conv | Pool) -> Iterator[dict[str, Any]]:
    arrays = operands(case, np.random.default_rng(0))
    known, answers = facts(case, arrays), expected(case, arrays)
    for order in ORDERS:
        for trial, answer in zip(
            trials(case, arranged(arrays, order), "cpu"), answers, strict=True
        ):
            error = checked_error(trial.ours(), answer, f"{case}, {trial.pass_}, {order}")
            ours, peer = best_times(trial.ours, trial.peer)
            times = {"seconds": round(ours, 8), "peer_seconds": round(peer, 8)}
            row = trial.facts | {"order": order, "error": error}
            yield known | row | times


def main(
    family: Annotated[list[str] | None, typer.Option(help=", ".join(ALL_FAMILIES))] = None,
    output: Annotated[Path, typer.Option(help="Written as .json, .md and .png.")] = Path(
        "perf/results/cpu"
    ),
) -> None:
    if unknown := set(family or []) - set(ALL_FAMILIES):
        raise typer.BadParameter(f"no family {unknown}; choose from {', '.join(ALL_FAMILIES)}")
    output.parent.mkdir(parents=True, exist_ok=True)
    results = {"machine": machine.description(), "startup": startup.measure()}
    rows, limits = [], []
    for name in family or ALL_FAMILIES:
        limits.append(machine.limits())
        for case in track(
            ALL_FAMILIES[name], name, auto_refresh=False, console=Console(stderr=True)
        ):
            if name not in IMAGE_FAMILIES:
                measured = networks.measure(case) if isinstance(case, Network) else measure(case)
                rows += [{"family": name} | row for row in measured]
            if name in ("few channels", *IMAGE_FAMILIES):
                rows += [{"family": name} | row for row in filters.measure(case)]
    # The machine's speed drifts, so its limit is the best that it showed at any time.
    limits.append(machine.limits())
    results["limits"] = {key: max(each[key] for each in limits) for key in limits[0]}
    results["rows"] = rows
    report.write(results, output)
    print(report.summary(results))


if __name__ == "__main__":
    typer.run(main)
