"""Time numbaconv beside cuDNN, through PyTorch. `gpu.py` runs this."""

import argparse
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from time import time
from typing import Any

import torch
from common import report
from common.cases import EDGE_FAMILIES, FAMILIES, IMAGE_FAMILIES, Conv, Network, Pool
from common.trials import ORDERS, arranged, checked_error, expected, facts, operands, trials

from gpu_benchmark import extras
from gpu_benchmark.hosts import Case, DryRun, Hardware, Host, Times
from numbaconv.core.arrays import Array

DENSE = "3x3", "other dense"
PRECISIONS = {
    "float16": {"dtype": "float16"},
    "TF32": {"precision": "tf32"},
    "bfloat16": {"dtype": "bfloat16"},
}
OTHER_PRECISIONS = {
    f"dense, {name}": [case._replace(**change) for family in DENSE for case in FAMILIES[family]]
    for name, change in PRECISIONS.items()
}
# The most important come first in each turn. Networks compile the most kernels, so they come last.
FIRST = "3x3", "depthwise", "pooling", "few channels", "dense, float16"
GPU_FAMILIES = dict.fromkeys(FIRST) | FAMILIES | OTHER_PRECISIONS | EDGE_FAMILIES
GPU_FAMILIES |= {name: cases[:2] for name, cases in IMAGE_FAMILIES.items()}
GPU_FAMILIES["networks"] = GPU_FAMILIES.pop("networks")
# What is measured once, after which turn.
EXTRAS = {0: extras.launch_cost, 1: extras.traced_counts, 3: extras.tile_sweep}
ROUNDS, RUNS = 3, 4
CACHE_BYTES = 2**27  # rotating through this much input keeps it out of the second-level cache


def errors(case: Conv | Pool, arrays: list[Array], host: Host) -> dict[str, list[float]]:
    """The full-size calls against the reference, which can afford only the last image."""
    dy = arrays[0].copy()
    dy[:-1] = 0  # so that the weight gradient too depends on that image alone
    last = [host.to_host(each) for each in (dy[-1:], arrays[1][-1:], *arrays[2:])]
    right, found = expected(case, last), {}
    for order in ORDERS:
        found[order] = []
        own = trials(case, arranged([dy, *arrays[1:]], order), host.device)
        for trial, answer in zip(own, right, strict=True):
            result = host.to_host(trial.ours()[-len(answer) :])
            found[order].append(
                checked_error(result, answer, f"{case}, {trial.pass_}, {order}", case.precision)
            )
    return found


def measure(case: Conv | Pool, host: Host) -> Iterator[dict[str, Any]]:
    torch.backends.cudnn.allow_tf32 = case.precision == "tf32"
    arrays = operands(case, host.random)
    known, checked = facts(case, arrays), errors(case, arrays, host)
    copies = min(CACHE_BYTES // known["bytes"] + 1, RUNS)
    for order in ORDERS:
        sets = [[*trials(case, arranged(arrays, order), host.device)] for _ in range(copies)]
        for same, error in zip(zip(*sets, strict=True), checked[order], strict=True):
            times: dict[str, list[Times]] = {"ours": [], "peer": []}
            for side in islice(cycle(times), 2 * (ROUNDS if host.device == "cuda" else 1)):
                _, *timed = (
                    host.seconds(getattr(each, side)) for each in islice(cycle(same), 1 + RUNS)
                )
                times[side] += timed
            best = {}
            for prefix, side in (("", "ours"), ("peer_", "peer")):
                best[f"{prefix}seconds"] = min(each.gpu for each in times[side])
                best[f"{prefix}host_seconds"] = min(each.host for each in times[side])
            row = {"order": order, "tf32": case.precision == "tf32", "error": error}
            yield known | same[0].facts | row | best


def limits(host: Host) -> dict[str, float]:
    """PyTorch's own matrix products and copy, to estimate the most that the GPU can do."""
    place, size = ("cuda", 8192) if host.device == "cuda" else ("cpu", 8)
    found = {}
    for name in ("tf32", "float16", "bfloat16", "float32", "float64"):
        torch.backends.cuda.matmul.allow_tf32 = name == "tf32"
        matrix = torch.randn(size, size, dtype=getattr(torch, name, torch.float32), device=place)
        found[f"{name}_flops"] = 2 * size**3 / extras.best(host, partial(torch.mm, matrix, matrix))
    found["bytes_per_second"] = 2 * matrix.nbytes / extras.best(host, matrix.clone)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("deadline", type=float, help="start no case after this Unix time")
    parser.add_argument("family", nargs="*")
    parser.add_argument("--dry-run", action="store_true")
    options = parser.parse_intermixed_args()
    failures, host = 0, DryRun() if options.dry_run else Hardware()
    torch.backends.cudnn.benchmark = True
    machine = host.description() | {"torch": torch.__version__, "TF32": "off unless named"}
    results = {
        "machine": machine,
        "limits": limits(host),
        "rows": [],
        "not_measured": [],
        "notes": [],
    }

    def attempt(label: str, key: str, work: Callable[[], Iterable]) -> None:
        """One failure must not cost the rest, and the machine may be taken away at any time."""
        nonlocal failures
        if time() > options.deadline:
            results["not_measured"].append(label)
            return
        try:
            results[key] += [*work()]
        except Exception as error:
            traceback.print_exc()
            results["not_measured"].append(f"{label} failed: {error}")
            failures += 1
        host.release()
        report.write_text(results, output)

    def rows(name: str, case: Case) -> Iterator[dict[str, Any]]:
        measuring = extras.network if isinstance(case, Network) else measure
        return ({"family": name} | row for row in measuring(host.resize(case), host))

    # The families take turns, so that if time runs out each has been sampled.
    families = {name: GPU_FAMILIES[name] for name in options.family or GPU_FAMILIES}
    with TemporaryDirectory() as scratch:
        # A dry run's placeholders must not be mistaken for results.
        output = Path(scratch, "gpu") if options.dry_run else options.output
        for turn in range(max(*map(len, families.values()), max(EXTRAS) + 1)):
            for name, cases in families.items():
                is_sampled = turn == 0 or (turn == len(cases) - 1 and name in FAMILIES)
                if turn < len(cases) and (is_sampled or not options.dry_run):
                    attempt(f"{name}: {cases[turn]}", "rows", partial(rows, name, cases[turn]))
            if turn in EXTRAS:
                attempt(EXTRAS[turn].__name__, "notes", partial(EXTRAS[turn], host))
        report.write(results, output)
    print(f"{len(results['rows'])} rows; {len(results['not_measured'])} cases left out")
    print("" if options.dry_run else report.summary(results))
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
