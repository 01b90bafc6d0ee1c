"""A report's dictionary as tables that fit 80 columns."""

from collections.abc import Callable
from io import StringIO
from typing import Any

from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

Row = dict[str, Any]
Columns = dict[str, Callable[[Row], str]]


def _count(key: str) -> Callable[[Row], str]:
    return lambda row: f"{row[key]:,}"


def _size(key: str) -> Callable[[Row], str]:
    return lambda row: decimal(row[key]).replace("bytes", "B")


def _milliseconds(key: str) -> Callable[[Row], str]:
    return lambda row: f"{row[key] * 1e3:.3f}"


def _rate(flops: str, seconds: str) -> Callable[[Row], str]:
    return lambda row: f"{row[flops] / row[seconds] / 1e9:.1f}"


def _extent(key: str, otherwise: str = "") -> Callable[[Row], str]:
    return lambda row: "x".join(map(str, row[key] or [otherwise])) if key in row else ""


COUNTS: Columns = {
    "output": _extent("output_shape"),
    "parameters": _count("parameters"),
    "multiply-\nadds": _count("macs"),
    "FLOPs": _count("flops"),
    "receptive\nfield": _extent("receptive_field", "all"),
}
MEMORY: Columns = {
    "parameters": _size("parameter_bytes"),
    "output": _size("output_bytes"),
    "saved for\nbackward": _size("saved_bytes"),
    "workspace": _size("workspace_bytes"),
    "algorithm": lambda row: row.get("algorithm") or "",
}
TIMES: Columns = {
    "forward\nms": _milliseconds("forward_seconds"),
    "forward\nGFLOP/s": _rate("flops", "forward_seconds"),
    "backward\nms": _milliseconds("backward_seconds"),
    "backward\nGFLOP/s": _rate("backward_flops", "backward_seconds"),
}
ERRORS: Columns = {"error against\nreference": lambda row: f"{row['error']:.1e}"}


def as_text(report: dict[str, Any]) -> str:
    layers, total = report["layers"], report["total"]
    is_timed, is_checked = layers[0]["forward_seconds"] is not None, "error" in layers[0]
    summed = [key for key in layers[0] if key.endswith(("flops", "bytes", "seconds"))]
    footer = {key: sum(layer[key] or 0 for layer in layers) for key in summed} | total
    footer["workspace_bytes"] = max(layer["workspace_bytes"] for layer in layers)
    footer["error"] = max(layer.get("error", 0) for layer in layers)

    text = StringIO()
    # Wide enough that no number is ever cut short; a table takes only the room that it needs.
    console = Console(file=text, width=1000, markup=False, color_system=None, force_jupyter=False)
    console.print(_table("Arithmetic", COUNTS, layers, footer), "")
    console.print(_table("Memory", MEMORY, layers, footer))
    console.print(
        f"Peak: {decimal(total['inference_peak_bytes'])} for inference, "
        f"{decimal(total['training_peak_bytes'])} for training"
    )
    if is_timed or is_checked:
        columns = (TIMES if is_timed else {}) | (ERRORS if is_checked else {})
        console.print("", _table("Measured", columns, layers, footer))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _table(title: str, columns: Columns, layers: list[Row], footer: Row) -> Table:
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(f"{title}\nlayer")
    for heading in columns:
        table.add_column(heading, justify="right")
    width = max(len(layer["name"]) for layer in layers)
    for layer in layers:
        label = f"{layer['name']:{width}} {layer['kind']}"
        table.add_row(label, *(cell(layer) for cell in columns.values()))
    table.add_section()
    table.add_row("whole model", *(cell(footer) for cell in columns.values()))
    return table
