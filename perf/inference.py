"""Time published networks on photographs, beside ONNX Runtime, OpenVINO and ncnn.

docs/performance.md says what to install.
"""

import json
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from statistics import geometric_mean, median
from typing import Annotated, Any
from unittest import mock

import numba
import numpy as np
import torch
import typer
from common.report import table
from common.timing import best_times, seconds
from inference_benchmark import engines, memory, networks
from inference_benchmark.engines import ENGINES, PEERS, Engine
from llvmlite.binding import get_host_cpu_name

from numbaconv.cpu import simd
from numbaconv.profiling.checking import relative_error

BATCHES = 1, 8
TOLERANCE = 1e-4  # rounding errors pass through over a hundred layers
PAUSE = 0.05  # seconds, for the last side's threads to stop spinning
PACKAGES = "numba", "torch", "onnxruntime", "openvino", "ncnn"
Row = dict[str, Any]


def backend(model: torch.nn.Module) -> Engine:
    options = {"freezing": True}
    compiled = torch.compile(model, backend="numbaconv", options=options, dynamic=False)
    return torch.no_grad()(lambda x: compiled(torch.from_numpy(x)).numpy())


def first_calls(ours: Engine, size: int) -> list[float]:
    """At new sizes, the first and the second call's time over a warm one's.

    The sizes are 32 apart, so that every layer's is new. The figures are medians, which leave out a
    size that needs another kernel to be compiled.
    """
    ratios = []
    for side in size - 64, size - 32, size + 32, size + 64, size + 96:
        call = partial(ours, networks.photographs(side)[:1])
        first, second = seconds(call), seconds(call)
        ratios.append(np.array([first, second]) / best_times(call)[0])
    return np.median(ratios, axis=0).tolist()


def peak_bytes(engine: str, folder: Path, x: np.ndarray) -> tuple[int, int]:
    usual = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    with (
        mock.patch.dict(os.environ, usual, clear=True),
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
    ):
        return pool.submit(memory.peak_bytes, engine, folder, x).result()


def measure(network: str, files: Path, is_quick: bool) -> list[Row]:
    size, folder = networks.size_for(network), files.resolve() / networks.NETWORKS[network]
    model, photos = networks.build(network), networks.photographs(size)
    if not (folder / "model.ncnn.bin").exists():
        networks.export(model, photos, folder)
    torch.compiler.reset()
    sides = {name: open_(folder) for name, open_ in ENGINES.items()}
    sides |= {} if is_quick else {"backend": backend(model)}
    rows = []
    for batch in BATCHES:
        x = photos[:batch]
        expected = sides["ONNX Runtime"](x)
        errors = {name: relative_error(run(x), expected) for name, run in sides.items()}
        if errors["numbaconv"] > TOLERANCE or max(errors.values()) > 10 * TOLERANCE:
            raise ArithmeticError(f"{network}: the results differ by {errors}")
        times = best_times(*(partial(run, x) for run in sides.values()), pause=PAUSE)
        row = {"network": network, "is_trained": networks.is_trained(network), "batch": batch}
        row |= {"error": errors["numbaconv"], "seconds": dict(zip(sides, times, strict=True))}
        if not is_quick:
            row["bytes"] = {
                name: peak_bytes(name, folder, x) for name in ("numbaconv", "ONNX Runtime")
            }
        rows.append(row)
    if not is_quick and network != "VGG-11":  # its file takes only sizes that end in 7x7
        rows[0]["first_calls"] = first_calls(sides["numbaconv"], size)
    return rows


def ratio(row: Row) -> float:
    return min(row["seconds"][peer] for peer in PEERS) / row["seconds"]["numbaconv"]


def time_cells(row: Row) -> list[str]:
    weights = "trained" if row["is_trained"] else "random"
    times = (f"{1e3 * each:.1f}" for each in row["seconds"].values())
    return [row["network"], weights, str(row["batch"]), *times, f"{ratio(row):.2f}"]


def cost_cells(row: Row) -> list[str]:
    (ours, packed), (theirs, _) = row["bytes"].values()
    megabytes = (f"{each / 1e6:.0f}" for each in (ours - packed, packed, theirs))
    calls = [f"{each:.1f}" for each in row.get("first_calls", ())] or ["", ""]
    return [row["network"], str(row["batch"]), *megabytes, *calls]


def as_markdown(rows: list[Row], machine: dict[str, Any]) -> str:
    ratios = [*map(ratio, rows)]
    lags = [row["seconds"]["backend"] / row["seconds"]["numbaconv"] for row in rows]
    times = [
        "Network",
        "Weights",
        "Batch",
        *(f"{side}, ms" for side in rows[0]["seconds"]),
        "Ratio",
    ]
    costs = ["Network", "Batch", "Peak, MB", "and packed weights", "ONNX Runtime's peak"]
    costs += "First call at a new size", "Second call"
    return "\n\n".join(
        [
            "# Inference of published networks",
            "Written by `perf/inference.py`. A ratio is the best peer's time over `load_onnx`'s.",
            ", ".join(f"{key}: {value}" for key, value in machine.items()),
            f"The ratios' geometric mean is {geometric_mean(ratios):.2f}, their median "
            f"{median(ratios):.2f}, and the worst {min(ratios):.2f}.\nThe backend, with freezing, "
            f"takes {geometric_mean(lags):.2f} times as long as `load_onnx`, and at most "
            f"{max(lags):.2f}.",
            table(times, map(time_cells, rows)),
            "Calls at a new size are in multiples of a warm call's time.",
            table(costs, map(cost_cells, rows)),
        ]
    )


def main(
    network: Annotated[list[str] | None, typer.Option(help=", ".join(networks.NETWORKS))] = None,
    files: Annotated[Path, typer.Option(help="Keep the exported models here.")] = Path(
        "build/models"
    ),
    quick: Annotated[bool, typer.Option(help="Only print the engines' times.")] = False,
    output: Annotated[Path | None, typer.Option(help="Write this .md and .json.")] = None,
) -> None:
    if unknown := set(network or ()) - networks.NETWORKS.keys():
        raise typer.BadParameter(f"no network {unknown}; see --help")
    machine = {"processor": get_host_cpu_name(), "vectors": simd.TARGET.name}
    # This starts Numba's threads, which would be TBB's once OpenVINO has loaded that.
    machine |= {"threads": numba.get_num_threads(), **{each: version(each) for each in PACKAGES}}
    torch.set_num_threads(engines.THREADS)
    rows = []
    for name in network or networks.NETWORKS:
        rows += (own := measure(name, files, quick))
        print(*(" | ".join(time_cells(row)) for row in own), sep="\n", flush=True)
    if quick:
        return
    print(report := as_markdown(rows, machine))
    if output is not None:
        output.with_suffix(".md").write_text(report, "utf-8")
        results = json.dumps({"machine": machine, "rows": rows}, indent=1)
        output.with_suffix(".json").write_text(results + "\n", "utf-8")


if __name__ == "__main__":
    typer.run(main)
