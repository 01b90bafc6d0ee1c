"""A report's dictionary as a figure."""

from collections import Counter

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from numbaconv.core.figures import Figure
from numbaconv.core.window import ceil_div
from numbaconv.profiling.tables import ReportDict, Row, label, shortened

MOST_LABELS = 45
# A panel's unit, and its bars: stacked, from the bottom up.
PANELS = {
    "FLOP": {"forward": "flops", "backward": "backward_flops"},
    "B": {
        "parameters": "parameter_bytes",
        "output": "output_bytes",
        "workspace": "workspace_bytes",
    },
    "s": {"forward": "forward_seconds", "backward": "backward_seconds"},
}
TITLES = "Arithmetic", "Memory", "Time"


def draw(report: ReportDict) -> Figure:
    layers, roof = report["layers"], report["roofline"]
    figure = Figure(figsize=(14, 8) if roof else (9, 6), layout="constrained")
    mosaic = [[title, "Roofline"] for title in TITLES] if roof else [["Arithmetic"], ["Memory"]]
    panels = figure.subplot_mosaic(mosaic, width_ratios=[1.7, 1] if roof else None)  # type: ignore
    bars = [panels[title] for title in TITLES if title in panels]
    for title, axes in panels.items():
        axes.set_title(title, loc="left")
    for axes, (unit, series) in zip(bars, PANELS.items(), strict=False):
        _bars(axes, layers, unit, series)
    places = range(0, len(layers), ceil_div(len(layers), MOST_LABELS) or 1)
    uses = Counter(layer["name"] for layer in layers)
    names = [shortened(label(layers[place], uses), 24) for place in places]
    bars[-1].set_xticks(places, names, rotation=90, fontsize=8, parse_math=False)
    if roof:
        _roofline(panels["Roofline"], layers, roof)
    return figure


def _bars(axes: Axes, layers: list[Row], unit: str, series: dict[str, str]) -> None:
    bottom = np.zeros(len(layers))
    for name, key in series.items():
        heights = np.array([layer[key] for layer in layers], float)
        axes.bar(range(len(layers)), heights, bottom=bottom, label=name)
        bottom += heights
    axes.set(xticks=[], xlim=(-0.7, len(layers) - 0.3), ylim=(0, 1.05 * bottom.max(initial=0) or 1))
    axes.yaxis.set_major_formatter(EngFormatter(unit))
    axes.legend(loc="lower right", bbox_to_anchor=(1, 0.97), ncols=len(series), frameon=False)


def _roofline(axes: Axes, layers: list[Row], roof: dict[str, float]) -> None:
    intensities = np.geomspace(0.05, 2000, 200)
    for source, style in (("memory", "-"), ("cache", "--")):
        rates = np.minimum(
            roof["flops_per_second"], intensities * roof[f"{source}_bytes_per_second"]
        )
        axes.plot(intensities, rates, style, color="black", label=f"roof, from {source}")
    working = [layer for layer in layers if layer["executed_flops"]]
    for kind in dict.fromkeys(layer["kind"] for layer in working):
        flops, moved, seconds = (
            np.array([layer[key] for layer in working if layer["kind"] == kind], float)
            for key in ("executed_flops", "moved_bytes", "forward_seconds")
        )
        axes.scatter(flops / moved, flops / seconds, alpha=0.7, label=kind)
    axes.set(xscale="log", yscale="log", xlabel="executed FLOPs for each byte moved, forward")
    axes.yaxis.set_major_formatter(EngFormatter("FLOP/s"))
    for text in axes.legend(loc="lower right").get_texts():
        text.set_parse_math(False)
