"""A benchmark's results as Markdown tables and a plot. Every ratio is PyTorch's time over ours."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
from matplotlib.figure import Figure

Row = dict[str, Any]
DENSE = "3x3", "other dense"
PASSES = "forward", "input gradient", "weight gradient"


def ratio(row: Row) -> float:
    return row["peer_seconds"] / row["seconds"]


def share_of_limit(row: Row, limits: dict[str, float]) -> float:
    """Against arithmetic or memory, whichever allows less."""
    arithmetic = row["flops"] / limits[f"{row['dtype']}_flops"]
    return max(arithmetic, row["bytes"] / limits["bytes_per_second"]) / row["seconds"]


def grouped(rows: Iterable[Row], *keys: str) -> dict[tuple, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[key] for key in keys)].append(row)
    return groups


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    cells = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in cells)


def summary(results: dict[str, Any]) -> str:
    rows, limits = results["rows"], results["limits"]
    dense = [row | {"family": "both dense"} for row in rows if row["family"] in DENSE]
    families = []
    for (family, order), own in grouped(dense + rows, "family", "order").items():
        by_pass = [[ratio(row) for row in own if row["pass"] == name] for name in PASSES]
        means = [f"{geometric_mean(ratios):.2f}" if ratios else "" for ratios in by_pass]
        overall = f"{geometric_mean(map(ratio, own)):.2f}", f"{min(map(ratio, own)):.2f}"
        share = median(share_of_limit(row, limits) for row in own)
        families.append([family, order, *overall, *means, f"{share:.0%}"])
    header = "Family", "Order", "Mean", "Worst", "Forward", "Input", "Weight", "Of limit"
    return (
        f"Machine: {', '.join(f'{key} {value}' for key, value in results['machine'].items())}.\n\n"
        f"Limits: {limits['float32_flops'] / 1e9:.0f} GFLOP/s in float32, "
        f"{limits['float64_flops'] / 1e9:.0f} in float64, "
        f"{limits['bytes_per_second'] / 1e9:.0f} GB/s from memory.\n\n"
        f"{table(header, families)}"
        + (_fixed_costs(results["startup"]) if "startup" in results else "")
        + "".join(f"\nNot measured: {case}\n" for case in results.get("not_measured", []))
    )


def _fixed_costs(startup: dict[str, float]) -> str:
    costs = [
        ("`import numbaconv`", f"{startup['import_seconds']:.2f} s"),
        ("First `conv2d`, empty cache", f"{startup['first_call_empty_cache_seconds']:.1f} s"),
        ("First `conv2d`, new process", f"{startup['first_call_new_process_seconds']:.2f} s"),
        ("Warm `conv2d` on 1x3x8x8", f"{startup['tiny_call_seconds'] * 1e6:.1f} microseconds"),
        ("Compilations for new sizes", str(startup["compilations_for_new_sizes"])),
    ]
    return "\n" + table(("Fixed cost", "Measured"), costs)


def write(results: dict[str, Any], output: Path) -> None:
    output.with_suffix(".json").write_text(json.dumps(results, indent=0) + "\n")
    output.with_suffix(".md").write_text(markdown(results), encoding="utf-8")
    plot(results, output.with_suffix(".png"))


def markdown(results: dict[str, Any]) -> str:
    text = "# Benchmark results\n\nThis file is generated. Ratios are PyTorch's time over ours.\n\n"
    text += summary(results)
    for (family,), rows in grouped(results["rows"], "family").items():
        lines = [
            [*key, *(_cell(row, results["limits"]) for row in own)]
            for key, own in grouped(rows, "network", "problem", "order").items()
        ]
        header = ["Source", "Problem", "Order", *map(str.capitalize, PASSES)][: len(lines[0])]
        text += f"\n## {family}\n\nRatio (our milliseconds, share of the limit).\n\n"
        text += table(header, lines)
    return text


def _cell(row: Row, limits: dict[str, float]) -> str:
    return f"{ratio(row):.2f} ({row['seconds'] * 1e3:.2f}, {share_of_limit(row, limits):.0%})"


def plot(results: dict[str, Any], path: Path) -> None:
    families = grouped(results["rows"], "family")
    figure = Figure(figsize=(8, 1.4 + 0.6 * len(families)), layout="constrained")
    axes, random = figure.subplots(), np.random.default_rng(0)
    for place, rows in enumerate(families.values()):
        for side, ((order,), own) in enumerate(grouped(rows, "order").items()):
            ratios, height = [*map(ratio, own)], place - 0.2 + 0.4 * side
            heights = height + random.uniform(-0.1, 0.1, len(ratios))
            label = order if place == 0 else None
            axes.scatter(ratios, heights, 12, f"C{side}", alpha=0.6, linewidths=0, label=label)
            mean = geometric_mean(ratios)
            axes.plot([mean, mean], [height - 0.17, height + 0.17], color="black")
            beside = axes.get_yaxis_transform()
            axes.text(1.01, height, f"{mean:.2f}x", transform=beside, va="center", color=f"C{side}")
    axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}x" if x >= 1 else f"1/{1 / x:g}")
    axes.set_yticks(range(len(families)), [family for (family,) in families])
    axes.invert_yaxis()
    axes.set_xlabel("PyTorch's time / ours (a dot per shape and pass; bars are geometric means)")
    machine = results["machine"]
    cores = f", {machine['threads']} threads, {machine['vectors']}" if "threads" in machine else ""
    axes.set_title(f"Speed against PyTorch {machine['torch']}: {machine['processor']}{cores}")
    axes.legend(loc="upper left")
    figure.savefig(path, dpi=110)
