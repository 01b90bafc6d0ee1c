"""A benchmark's results as Markdown tables and a plot. A ratio is the peer's time over ours."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import numpy as np
from matplotlib.figure import Figure

Row = dict[str, Any]
PASSES = "forward", "input gradient", "weight gradient"
HOST_KEYS = "host_seconds", "peer_host_seconds"
SLOW = 0.9  # a lower ratio is a loss
COLORS = {"C-contiguous": "C0", "channels-last": "C1"}


def ratio(row: Row) -> float:
    return row["peer_seconds"] / row["seconds"]


def group_of(row: Row) -> str:
    """The rows that share a mean: a family or, for networks, a task; against one peer."""
    name = f"{row['network']} {row['pass']}" if row["family"] == "networks" else row["family"]
    return name if row["peer"] == "PyTorch" else f"{name} / {row['peer']}"


def at_bandwidth(row: Row, limits: dict[str, float]) -> bool:
    return row["bytes"] / row["seconds"] >= 0.8 * limits["bytes_per_second"]


def share_of_limit(row: Row, limits: dict[str, float]) -> float:
    """Against arithmetic, as executed, or memory: whichever allows less."""
    arithmetic = row["flops"] / limits.get(f"{row['dtype']}_flops", limits["float32_flops"])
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


def _with_groups(rows: list[Row]) -> list[Row]:
    return [row | {"group": group_of(row)} for row in rows]


def _mean_and_median(ratios: list[float]) -> str:
    mean = f"{geometric_mean(ratios):.2f}"
    return f"{mean} ({median(ratios):.2f})" if len(ratios) > 2 else mean


def summary(results: dict[str, Any]) -> str:
    rows, limits = results["rows"], results["limits"]
    families = []
    for (group, order), own in grouped(_with_groups(rows), "group", "order").items():
        by_pass = [[ratio(row) for row in own if row["pass"] == name] for name in PASSES]
        means = [_mean_and_median(ratios) if ratios else "" for ratios in by_pass]
        overall = _mean_and_median([*map(ratio, own)]), f"{min(map(ratio, own)):.2f}"
        slow = sum(ratio(row) < SLOW for row in own)
        bound = sum(at_bandwidth(row, limits) for row in own)
        families.append([group, order, *overall, *means, str(len(own)), str(slow), str(bound)])
    header = "Family", "Order", "Mean (median)", "Worst", "Forward", "Input", "Weight", "Cases"
    header += f"Under {SLOW}", "At 80% of bandwidth"
    return (
        f"Machine: {', '.join(f'{key} {value}' for key, value in results['machine'].items())}.\n\n"
        f"Limits: {limits['float32_flops'] / 1e9:.0f} GFLOP/s in float32, "
        f"{limits['float64_flops'] / 1e9:.0f} in float64, "
        f"{limits['bytes_per_second'] / 1e9:.0f} GB/s from memory.\n\n"
        f"{table(header, families)}"
        + (_fixed_costs(results["startup"]) if "startup" in results else "")
        + _host_times([row for row in rows if "host_seconds" in row])
        + "".join(f"\n{note}\n" for note in results.get("notes", []))
        + "".join(f"\nNot measured: {case}\n" for case in results.get("not_measured", []))
    )


def _host_times(rows: list[Row]) -> str:
    """On a GPU, the ratios are of its own time. These are the host's, for one call."""
    lines = [
        [name, *(f"{median(row[key] for row in own) * 1e6:.0f}" for key in HOST_KEYS)]
        for (name,), own in grouped(rows, "pass").items()
    ]
    return (
        "\n" + table(("Median on the host", "Our microseconds", "PyTorch's"), lines) if rows else ""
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


def write_text(results: dict[str, Any], output: Path) -> None:
    output.with_suffix(".json").write_text(json.dumps(results, indent=0) + "\n")
    output.with_suffix(".md").write_text(markdown(results), encoding="utf-8")


def write(results: dict[str, Any], output: Path) -> None:
    write_text(results, output)
    plot(results, output.with_suffix(".png"))


def markdown(results: dict[str, Any]) -> str:
    text = (
        "# Benchmark results\n\nThis file is generated. Ratios are the peer's time over ours.\n\n"
    )
    text += summary(results) + _losses(results["rows"])
    for (family, peer), rows in grouped(results["rows"], "family", "peer").items():
        keys: tuple[str, ...] = "network", "problem", "dtype", "order"
        if family == "networks":
            keys, header = ("network", "problem", "pass"), ["Network", "Batch", "Task", "Ratio"]
        else:
            header = ["Source", "Problem", "Dtype", "Order", *map(str.capitalize, PASSES)]
        lines = [
            [*key, *(_cell(row, results["limits"]) for row in own)]
            for key, own in grouped(rows, *keys).items()
        ]
        header = header[: len(lines[0])]
        text += (
            f"\n## {family}, against {peer}\n\nRatio (our milliseconds, share of the limit).\n\n"
        )
        text += table(header, lines)
    return text


def _losses(rows: list[Row]) -> str:
    lines = [
        [f"{ratio(row):.2f}", group_of(row), *(row[key] for key in ("problem", "order", "pass"))]
        for row in sorted(rows, key=ratio)
        if ratio(row) < SLOW
    ]
    header = "Ratio", "Family", "Problem", "Order", "Pass"
    return f"\n## Losses\n\nEvery case under {SLOW}, worst first.\n\n{table(header, lines)}"


def _cell(row: Row, limits: dict[str, float]) -> str:
    return f"{ratio(row):.2f} ({row['seconds'] * 1e3:.2f}, {share_of_limit(row, limits):.0%})"


def plot(results: dict[str, Any], path: Path) -> None:
    # Frozen inference is drawn against its faster peer only.
    rows = [
        row for row in results["rows"] if (row["pass"], row["peer"]) != ("inference", "PyTorch")
    ]
    groups = grouped(_with_groups(rows), "group")
    figure = Figure(figsize=(9, 1.4 + 0.42 * len(groups)), layout="constrained")
    axes, random = figure.subplots(), np.random.default_rng(0)
    for place, rows in enumerate(groups.values()):
        orders = grouped(rows, "order")
        for (order,), own in orders.items():
            ratios, color = [*map(ratio, own)], COLORS[order]
            height = place + 0.22 * (len(orders) - 1) * (1 if order == "channels-last" else -1)
            heights = height + random.uniform(-0.1, 0.1, len(ratios)) * (len(ratios) > 2)
            label = order if place == 0 else None
            axes.scatter(ratios, heights, 14, color, alpha=0.6, linewidths=0, label=label)
            mean, beside = geometric_mean(ratios), axes.get_yaxis_transform()
            axes.plot([mean, mean], [height - 0.18, height + 0.18], color="black")
            axes.text(1.01, height, f"{mean:.2f}x", transform=beside, va="center", color=color)
    axes.axvline(1, color="gray", linewidth=0.8, zorder=0)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}x" if x >= 1 else f"1/{1 / x:g}")
    axes.set_yticks(range(len(groups)), [group for (group,) in groups])
    axes.invert_yaxis()
    axes.set_xlabel("The peer's time / ours (a dot per case; bars are geometric means)")
    machine = results["machine"]
    cores = f", {machine['threads']} threads, {machine['vectors']}" if "threads" in machine else ""
    figure.suptitle(
        f"Speed against PyTorch, unless another is named: {machine['processor']}{cores}"
    )
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
