"""Time numbaconv beside PyTorch on the CPU. `make bench` runs this with the right environment."""

import json
from pathlib import Path
from typing import Annotated, Any

import machine
import report
import startup
import typer
from cases import FAMILIES
from rich.console import Console
from rich.progress import track
from timing import best_times
from trials import Trial, trials

from numbaconv.profiling.measuring import relative_error

TOLERANCES = {"float32": 1e-5, "float64": 1e-12}


def run(trial: Trial) -> dict[str, Any]:
    result = trial.ours()
    error = relative_error(result, trial.expected)
    if error > TOLERANCES[result.dtype.name]:
        raise SystemExit(f"{trial.problem}, {trial.pass_}, {trial.order}: the error is {error:.1e}")
    ours, peer = best_times(trial.ours, trial.peer)
    return {
        "problem": trial.problem,
        "dtype": result.dtype.name,
        "order": trial.order,
        "pass": trial.pass_,
        "seconds": round(ours, 8),
        "peer_seconds": round(peer, 8),
        "flops": trial.flops,
        "bytes": trial.bytes_moved,
        "error": float(f"{error:.1e}"),
    }


def main(
    family: Annotated[list[str] | None, typer.Option(help=", ".join(FAMILIES))] = None,
    output: Annotated[Path, typer.Option(help="Written as .json, .md and .png.")] = Path(
        "perf/results/cpu"
    ),
) -> None:
    if unknown := set(family or []) - set(FAMILIES):
        raise typer.BadParameter(f"no family {unknown}; choose from {', '.join(FAMILIES)}")
    output.parent.mkdir(parents=True, exist_ok=True)
    results = {"machine": machine.description(), "startup": startup.measure()}
    rows, limits = [], []
    for name in family or FAMILIES:
        limits.append(machine.limits())
        for case in track(FAMILIES[name], name, auto_refresh=False, console=Console(stderr=True)):
            rows += [{"family": name, "network": case.network} | run(each) for each in trials(case)]
    # The machine's speed drifts, so its limit is the best that it showed at any time.
    limits.append(machine.limits())
    results["limits"] = {key: max(each[key] for each in limits) for key in limits[0]}
    results["rows"] = rows
    output.with_suffix(".json").write_text(json.dumps(results, indent=0) + "\n")
    output.with_suffix(".md").write_text(report.markdown(results), encoding="utf-8")
    report.plot(results, output.with_suffix(".png"))
    print(report.summary(results))


if __name__ == "__main__":
    typer.run(main)
