"""The tracer's counts beside those of Nsight Compute, for the same launches on a GPU."""

import csv
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from common.report import table

import numbaconv as nc

SECTORS = [f"l1tex__t_sectors_pipe_lsu_mem_global_op_{kind}.sum" for kind in ("ld", "st")]
CONFLICTS = "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum"


def workload(calling: Callable[[Callable], Callable]) -> list:
    """NumPy arrays, so that every launch is ours. `calling` says where each function runs."""
    random = np.random.default_rng(0)
    x, weight = (random.random(shape, np.float32) for shape in [(2, 32, 19, 21), (32, 32, 3, 3)])
    results = []
    for given in (x, nc.channels_last(x)):
        results += [
            calling(nc.conv2d)(given, weight, padding=1, algorithm="gemm"),
            calling(nc.conv2d)(given, weight[:4], algorithm="tiled"),
            calling(nc.conv2d)(given, weight[:, :1], groups=32),
            calling(nc.max_pool2d)(given, 3, 2, 1),
        ]
    return results


def profiled() -> list[dict[str, str]]:
    """A row for each launch. The first row of Nsight's table has the units."""
    with TemporaryDirectory() as folder:
        log = Path(folder, "counts.csv")
        command = ["ncu", "--csv", "--page", "raw", "--print-units", "base", "--log-file", log]
        command += ["--clock-control", "none"]  # by default it locks the GPU's clocks
        command += ["--metrics", ",".join([*SECTORS, CONFLICTS])]
        subprocess.run([*command, sys.executable, "-m", __spec__.name], check=True, timeout=90)
        lines = [line for line in log.read_text().splitlines() if line.startswith('"')]
    return [*csv.DictReader(lines)][1:]


def comparison(rows: list[dict[str, str]] | None) -> str:
    """With no rows from `profiled`, the table has just the tracer's side."""
    traces = [trace for each in workload(nc.trace) for trace in each]

    def measured(row: dict[str, str] | None, *metrics: str) -> str:
        return f"{sum(float(row[name].replace(',', '')) for name in metrics):.0f}" if row else ""

    lines = []
    for trace, row in zip(traces, [None] * len(traces) if rows is None else rows, strict=True):
        sectors = str(trace.total.sectors), measured(row, *SECTORS)
        lines.append(
            [trace.name, *sectors, str(trace.total.bank_conflicts), measured(row, CONFLICTS)]
        )
    header = "Kernel", "Sectors, traced", "By Nsight", "Bank conflicts, traced", "By Nsight"
    return "The tracer plans for an H100, so on another GPU the tiles may differ.\n\n" + table(
        header, lines
    )


if __name__ == "__main__":
    workload(lambda function: partial(function, device="cuda"))
