"""A report's dictionary as tables: in 80 columns of text, or in HTML."""

from collections import Counter
from collections.abc import Callable, Iterator
from html import escape
from io import StringIO
from math import inf
from textwrap import fill
from typing import Any

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

Row = dict[str, Any]  # a layer's figures, or the total's
ReportDict = dict[str, Any]  # as `Report.to_dict` gives it
Columns = dict[str, Callable[[Row], str]]
WIDTH, SHORTEST_NAME = 80, 12


def _count(key: str) -> Callable[[Row], str]:
    return lambda row: f"{row[key]:,}"


def _size(key: str) -> Callable[[Row], str]:
    return lambda row: decimal(row[key]).replace("bytes", "B").replace("byte", "B")


def _milliseconds(key: str) -> Callable[[Row], str]:
    return lambda row: f"{row[key] * 1e3:.3f}"


def _share(key: str) -> Callable[[Row], str]:
    return lambda row: f"{row[key]:.0%}"


def _gain(pass_: str) -> Callable[[Row], str]:
    def cell(row: Row) -> str:
        theirs, ours = (row[f"{side}_{pass_}_seconds"] for side in ("pytorch", "numbaconv"))
        return f"{theirs / ours:.1f}x" if ours else ""

    return cell


def _extent(key: str, otherwise: str = "") -> Callable[[Row], str]:
    return lambda row: "x".join(map(str, row[key] or [otherwise])) if key in row else ""


SHAPES: Columns = {
    "kind": lambda row: row.get("kind", ""),
    "output": _extent("output_shape"),
    "parameters": _count("parameters"),
    "receptive\nfield": _extent("receptive_field", "all"),
}
ARITHMETIC: Columns = {
    "multiply-\nadds": _count("macs"),
    "forward\nFLOPs": _count("flops"),
    "backward\nFLOPs": _count("backward_flops"),
    "FLOPs\na byte": lambda row: f"{row['arithmetic_intensity']:.1f}",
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
    "\nGFLOP/s": lambda row: f"{row['flops'] / (row['forward_seconds'] or inf) / 1e9:.1f}",
    "of\nroof": _share("forward_roofline_share"),
    "backward\nms": _milliseconds("backward_seconds"),
    "of \nroof": _share("backward_roofline_share"),
}
ERRORS: Columns = {
    "error": lambda row: "not checked" if row["error"] is None else f"{row['error']:.1e}"
}
COMPARISON: Columns = {
    "forward:\nPyTorch": _milliseconds("pytorch_forward_seconds"),
    "\nnumbaconv": _milliseconds("numbaconv_forward_seconds"),
    "\ngain": _gain("forward"),
    "backward:\nPyTorch": _milliseconds("pytorch_backward_seconds"),
    " \nnumbaconv": _milliseconds("numbaconv_backward_seconds"),
    " \ngain": _gain("backward"),
}


def _sections(report: ReportDict) -> Iterator[tuple[list[str], list[list[str]], str]]:
    """Each table's headings, its rows with the total last, and a note to go below it."""
    total, roof = report["total"], report["roofline"]
    peaks = (
        f"Peak: {decimal(total['inference_peak_bytes'])} for inference, "
        f"{decimal(total['training_peak_bytes'])} for training"
    )
    limits = roof and (
        f"Roof: {roof['flops_per_second'] / 1e9:.0f} GFLOP/s; "
        f"{roof['memory_bytes_per_second'] / 1e9:.0f} GB/s from memory, "
        f"{roof['cache_bytes_per_second'] / 1e9:.0f} GB/s from cache"
    )
    measured = (TIMES if roof else {}) | (ERRORS if "error" in total else {})
    rows = [*report["layers"], total | {"name": "whole model"}]
    compared = [row for row in report["layers"] if row["pytorch_forward_seconds"] is not None]
    gains = _whole_gain(total, compared) if compared else ""
    uncounted = ", ".join(total["uncounted"])
    for title, columns, note in (
        ("Shapes", SHAPES, ""),
        ("Arithmetic", ARITHMETIC, uncounted and f"Not counted, for lack of a rule: {uncounted}"),
        ("Memory", MEMORY, peaks),
        ("Measured", measured, limits or ""),
        ("Convolutions, ms", COMPARISON if compared else {}, gains),
    ):
        if columns:
            rows = [*compared, total | {"name": "all of these"}] if columns is COMPARISON else rows
            # Only the first table has room for a column of kinds.
            uses = Counter(row["name"] for row in rows)
            names = [row["name"] if columns is SHAPES else label(row, uses) for row in rows]
            cells = [[cell(row) for cell in columns.values()] for row in rows]
            lines = [[name, *line] for name, line in zip(names, cells, strict=True)]
            yield [f"{title}\nlayer", *columns], lines, note


def _whole_gain(total: Row, convolutions: list[Row]) -> str:
    def gain(key: str) -> float:
        others = total[key] - sum(row[key] for row in convolutions)
        theirs, ours = (others + (total[f"{side}_{key}"] or 0) for side in ("pytorch", "numbaconv"))
        return theirs / ours if ours else 1

    forward, backward = map(gain, ("forward_seconds", "backward_seconds"))
    return f"The whole model gains {forward:.1f}x forward and {backward:.1f}x backward"


def label(row: Row, uses: Counter[str]) -> str:
    """A layer's name, with its kind where the name is just numbers, or has several rows."""
    is_telling = row["name"].strip("0123456789.") and uses[row["name"]] == 1
    return row["name"] if is_telling else f"{row['name']} {row.get('kind', '')}".strip()


def shortened(name: str, width: int) -> str:
    """Cut off the start of a long name, since its end says the most."""
    name = "".join(each if each.isprintable() else "?" for each in name)
    while cell_len(name) > width:
        name = "…" + name[2:]
    return name


def as_text(report: ReportDict) -> str:
    text = StringIO()
    # Wide enough that no number is ever cut short; a table takes only the room that it needs.
    plain: dict[str, Any] = {"markup": False, "emoji": False, "color_system": None}
    console = Console(file=text, width=1000, force_jupyter=False, **plain)
    for headings, lines, note in _sections(report):
        table = Table(box=box.HORIZONTALS, show_edge=False, padding=0)
        for number, heading in enumerate(headings):
            table.add_column(heading, justify="left" if number == 0 else "right")
        room = WIDTH
        for heading, *cells in list(zip(headings, *lines, strict=True))[1:]:
            room -= 2 + max(map(cell_len, [*heading.split("\n"), *cells]))
        for number, (name, *cells) in enumerate(lines, 1):
            name = shortened(name, max(room, SHORTEST_NAME))
            table.add_row(
                name, *(f" {cell}" for cell in cells), end_section=number == len(lines) - 1
            )
        console.print(table, f"{fill(note, WIDTH)}\n" if note else "", sep="")
    return "\n".join(line.rstrip() for line in text.getvalue().rstrip().splitlines())


def as_html(report: ReportDict) -> str:
    def row(tag: str, cells: list[str]) -> str:
        texts = (escape(cell).replace("\n", "<br>") for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

    return "\n".join(
        f"<table><thead>{row('th', headings)}</thead>"
        f"<tbody>{''.join(row('td', line) for line in lines[:-1])}</tbody>"
        f"<tfoot>{row('th', lines[-1])}</tfoot></table><p>{escape(note)}</p>"
        for headings, lines, note in _sections(report)
    )
